//! A further file that goes beside a model, such as its projector.

use std::path::Path;

use hf2q_formats::atomic::Existing;
use hf2q_formats::gguf::{GgufLayout, Metadata, Output, TensorSpec};

use super::plan::GgufPlan;
use super::replacing::Replaced;
use super::write::GgufWrite;
use crate::Result;
use crate::options::Workers;
use crate::progress::Reporter;
use crate::recipe::{Preset, Recipe};
use crate::source::SourceModel;

pub struct Companion<'a> {
    /// Its description has all the file's keys but the recipe's.
    pub model: SourceModel<'a>,
    pub preset: Preset,
    /// A tensor that the file lists under another shape than its spec's.
    pub reshaped: Option<(&'static str, Vec<usize>)>,
}

impl Companion<'_> {
    fn plan(&self) -> Result<GgufPlan<'_>> {
        GgufPlan::new(&self.model, Recipe::plain(self.preset))
    }

    fn header(&self) -> Result<(Metadata, Vec<TensorSpec>)> {
        let plan = self.plan()?;
        let mut specs = plan.specs();
        if let Some((name, shape)) = &self.reshaped
            && let Some(spec) = specs.iter_mut().find(|spec| spec.name == *name)
        {
            spec.shape.clone_from(shape);
        }
        Ok((plan.metadata(self.model.description.metadata.clone(), None), specs))
    }

    pub fn lay_out(&self, path: &Path) -> Result<GgufLayout> {
        let (keys, specs) = self.header()?;
        Ok(GgufLayout::new(path, &keys, &specs, None)?)
    }

    /// What it would replace, unless that is known to be another file.
    pub fn replaced(&self, layout: &GgufLayout) -> Result<Replaced> {
        let (keys, specs) = self.header()?;
        let replaced = Replaced::open(layout, &keys)?;
        replaced.check_header(&keys, &specs)?;
        Ok(replaced)
    }

    /// The result is not yet committed.
    pub fn write(
        &self,
        layout: GgufLayout,
        existing: Existing,
        replaced: &Replaced,
        workers: Workers,
        report: Reporter,
    ) -> Result<Output> {
        let (output, _) =
            GgufWrite::plain(&self.plan()?, workers, report).to_file(layout, existing, replaced)?;
        Ok(output)
    }
}
