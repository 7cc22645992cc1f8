//! Where a conversion's files go, and which old ones they may replace.

use std::path::{Path, PathBuf};

use hf2q_formats::folders::names_a_folder;
use hf2q_formats::gguf::{GgufLayout, Metadata};

use crate::error::kept;
use crate::gguf::{Companion, GgufPlan, Replaced};
use crate::options::{ConvertOptions, ImatrixSource, Overwrite};
use crate::{Error, Result};

pub struct Destination<'a> {
    pub options: &'a ConvertOptions,
    /// The files that no output may replace.
    pub inputs: Vec<PathBuf>,
    /// Whether there are several presets, and so a folder.
    pub is_set: bool,
}

/// A file that goes beside the model, with its place and what is there now.
pub struct PlacedCompanion<'m> {
    pub companion: Companion<'m>,
    pub path: PathBuf,
    pub layout: GgufLayout,
    pub replaced: Replaced,
}

impl Destination<'_> {
    /// The file that `-o` names, unless it names a folder.
    fn named_file(&self) -> Option<&Path> {
        self.options.output.as_deref().filter(|path| !self.is_set && !names_a_folder(path))
    }

    /// Whether hf2q has chosen the model's name, and so may not replace another model.
    fn is_guarded(&self) -> bool {
        self.named_file().is_none() && self.options.overwrite != Overwrite::Always
    }

    pub fn path(&self, plan: &GgufPlan) -> PathBuf {
        if let Some(path) = self.named_file() {
            return path.to_owned();
        }
        let name = self.options.edits.file_stem().unwrap_or_else(|| plan.model.name.clone());
        let folder = match &self.options.output {
            Some(folder) => folder.clone(),
            None if self.is_set => format!("{name}-GGUF").into(),
            None => PathBuf::new(),
        };
        folder.join(format!("{name}-{}.gguf", plan.recipe.name()))
    }

    /// Checks the paths of a file's parts, and that of `--imatrix-out`.
    pub fn check_paths(&self, layout: &GgufLayout) -> Result<()> {
        let imatrix = self.options.imatrix.as_ref().and_then(ImatrixSource::output);
        if let Some(imatrix) = imatrix
            && layout.parts().iter().any(|part| is_same_place(&part.path, imatrix))
        {
            return Err(Error::Usage("`--imatrix-out` and the model need different paths"));
        }
        for path in layout.displaced() {
            self.check_displaced(&path)?;
        }
        imatrix.map_or(Ok(()), |path| self.check_displaced(path))
    }

    /// Refuses to replace what is at `path`, if anything is and it must stay.
    pub fn check_displaced(&self, path: &Path) -> Result<()> {
        if path.symlink_metadata().is_err() {
            return Ok(());
        }
        if self.inputs.iter().any(|input| is_same_place(input, path)) {
            return Err(Error::OutputIsSource { path: path.to_owned() });
        }
        if self.options.overwrite == Overwrite::Never {
            return Err(Error::OutputExists { path: path.to_owned() });
        }
        if path.is_dir() {
            return Err(Error::Usage("an output's path is a folder. Name a file"));
        }
        Ok(())
    }

    pub fn refuse_earlier_recipe(&self, path: &Path) -> Result<()> {
        if self.is_guarded() && path.exists() {
            return Err(kept(path, "is an earlier recipe"));
        }
        Ok(())
    }

    /// The models that a name of hf2q's choosing would replace, unless they are known to be others.
    /// The keys are not `is_final` while the counts of an importance matrix are stand-ins.
    pub fn replaced(
        &self,
        plan: &GgufPlan,
        layout: &GgufLayout,
        keys: &Metadata,
        is_final: bool,
    ) -> Result<Replaced> {
        if !self.is_guarded() {
            return Ok(Replaced::default());
        }
        // Its size is not recorded, and measuring takes too long to find out.
        if self.options.tuning.fit.is_some()
            && let Some(path) = layout.displaced().first()
        {
            return Err(kept(path, "may have been fitted to another size"));
        }
        let replaced = Replaced::open(layout, keys)?;
        if is_final {
            replaced.check_header(keys, &plan.specs())?;
        }
        Ok(replaced)
    }

    /// `model` is the layout of the model that it goes with.
    pub fn place<'m>(
        &self,
        companion: Companion<'m>,
        path: PathBuf,
        model: &GgufLayout,
    ) -> Result<PlacedCompanion<'m>> {
        let layout = companion.lay_out(&path)?;
        self.check_paths(&layout)?;
        // Whoever names a model that is there means to replace it, and the files that go with it.
        let replaces_model = self.named_file().is_some() && !model.displaced().is_empty();
        let replaced = if replaces_model || self.options.overwrite == Overwrite::Always {
            Replaced::default()
        } else {
            self.options.excuse_in_dry_run(companion.replaced(&layout))?
        };
        Ok(PlacedCompanion { companion, path, layout, replaced })
    }
}

/// Neither file need exist.
fn is_same_place(a: &Path, b: &Path) -> bool {
    let real = |path: &Path| {
        let whole = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        let in_real_folder = || Some(whole.parent()?.canonicalize().ok()?.join(whole.file_name()?));
        whole.canonicalize().ok().or_else(in_real_folder).unwrap_or_else(|| whole.clone())
    };
    real(a) == real(b)
}
