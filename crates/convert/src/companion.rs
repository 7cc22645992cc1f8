//! A further file that goes beside a model, such as its projector.

use std::path::Path;

use hf2q_formats::atomic::Existing;
use hf2q_formats::gguf::{Layout, Metadata, Output, TensorSpec};

use crate::model::Model;
use crate::pipeline::Job;
use crate::plan::Plan;
use crate::recipe::Recipe;
use crate::replacing::Replaced;
use crate::{Preset, Report, Result, Workers};

pub struct Companion<'a> {
    /// Its description has all the file's keys but the recipe's.
    pub model: Model<'a>,
    pub preset: Preset,
    /// A tensor that the file lists under another shape than its spec's.
    pub reshaped: Option<(&'static str, Vec<usize>)>,
}

impl Companion<'_> {
    fn plan(&self) -> Result<Plan<'_>> {
        Plan::new(&self.model, Recipe::plain(self.preset))
    }

    fn header(&self) -> Result<(Metadata, Vec<TensorSpec>)> {
        let plan = self.plan()?;
        let mut specs = plan.specs();
        if let Some((name, shape)) = &self.reshaped {
            specs.iter_mut().filter(|spec| spec.name == *name).for_each(|spec| spec.shape.clone_from(shape));
        }
        Ok((plan.metadata(self.model.description.metadata.clone(), None), specs))
    }

    pub fn lay_out(&self, path: &Path) -> Result<Layout> {
        let (keys, specs) = self.header()?;
        Ok(Layout::new(path, &keys, &specs, None)?)
    }

    /// What it would replace, unless that is known to be another file.
    pub fn replaced(&self, layout: &Layout) -> Result<Replaced> {
        let (keys, specs) = self.header()?;
        let replaced = Replaced::open(layout, &keys)?;
        replaced.check_header(&keys, &specs)?;
        Ok(replaced)
    }

    /// The result is not yet committed.
    pub fn write(
        &self,
        layout: Layout,
        existing: Existing,
        replaced: &Replaced,
        workers: Workers,
        report: Report,
    ) -> Result<Output> {
        let output = Output::create(layout, existing)?;
        let plan = self.plan()?;
        let job = Job { plan: &plan, imatrix: None, metadata: None, workers, report };
        job.run(&|tensor, offset, bytes| {
            replaced.check_bytes(&plan.tensors[tensor].spec.name, offset, bytes)?;
            output.write_at(tensor, offset, bytes)
        })?;
        Ok(output)
    }
}
