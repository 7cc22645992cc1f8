//! A PEFT LoRA folder. The merge is `merge_and_unload`'s.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use super::base::{Base, EMBEDDING, bare, misfit, refused};
use super::config::{PeftConfig, Scaling, is_named};
use super::merge::{Merged, RoundedCopy, Update};
use crate::Error;
use crate::checkpoint::files::read_json;
use crate::checkpoint::layout::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};
use crate::checkpoint::raw::Raw;
use crate::checkpoint::wrappers::unwrapped;
use crate::checkpoint::{Checkpoint, Files, Tensor, read_shard};

const HEAD: &str = "lm_head.weight";
const REMEDY: &str = "Merge it with PEFT's `merge_and_unload`, and convert the result";

/// One module's matrices, under PEFT's names for them.
#[derive(Default)]
struct PeftMatrices {
    a: Option<Raw>,
    b: Option<Raw>,
    magnitude: Option<Raw>,
    is_embedding: bool,
}

pub struct PeftAdapter {
    folder: PathBuf,
    path: PathBuf,
    config: PeftConfig,
    scaling: Scaling,
    /// By module.
    updates: BTreeMap<String, PeftMatrices>,
    /// Tensors that were saved whole.
    copies: BTreeMap<String, Raw>,
}

impl PeftAdapter {
    pub(super) fn open(files: &dyn Files) -> Result<PeftAdapter, Error> {
        let folder = files.path();
        let lacks = |name: &str| refused(folder, format!("it has no {name}. Download it into that folder"));
        let config: PeftConfig = read_json(files, ADAPTER_CONFIG)?.ok_or_else(|| lacks(ADAPTER_CONFIG))?;
        if let Some(setting) = config.unsupported() {
            return Err(refused(folder, format!("it uses `{setting}`. {REMEDY}")));
        }
        let scaling = config.scaling().map_err(|reason| refused(folder, format!("{reason}. {REMEDY}")))?;
        let found = ADAPTER_WEIGHTS.iter().find_map(|name| Some((name, files.open(name).transpose()?)));
        let (file_name, file) = found.ok_or_else(|| lacks(ADAPTER_WEIGHTS[0]))?;
        let file = file?;
        let folder = folder.to_owned();
        let path = file.path().to_owned();
        let mut adapter =
            PeftAdapter { folder, path, config, scaling, updates: BTreeMap::new(), copies: BTreeMap::new() };
        for (name, raw) in read_shard(&file, file_name)?.tensors {
            adapter.add(&unwrapped(&name), raw)?;
        }
        if adapter.updates.is_empty() && adapter.copies.is_empty() {
            return Err(refused(&adapter.folder, "it has no tensors. Save it again".into()));
        }
        Ok(adapter)
    }

    fn add(&mut self, name: &str, raw: Raw) -> Result<(), Error> {
        // A dictionary saved by hand keeps the adapter's name, and the wrappers of the modules.
        let wrappers = ["default", "modules_to_save"];
        let name = name.split('.').filter(|part| !wrappers.contains(part)).collect::<Vec<_>>().join(".");
        if !raw.element.is_float() {
            return Err(refused(&self.folder, format!("`{name}` has type {}. {REMEDY}", raw.element)));
        }
        let Some((module, part)) = name.split_once(".lora_") else {
            if !name.contains(".original_module.") {
                self.copies.insert(name, raw);
            }
            return Ok(());
        };
        let update = self.updates.entry(module.to_owned()).or_default();
        update.is_embedding |= part.starts_with("embedding_");
        match part.trim_start_matches("embedding_").trim_end_matches(".weight") {
            "A" => update.a = Some(raw),
            "B" => update.b = Some(raw),
            "magnitude_vector" => update.magnitude = Some(raw),
            _ => return Err(refused(&self.folder, format!("it has a tensor `{name}`. {REMEDY}"))),
        }
        Ok(())
    }

    pub(super) fn base(&self) -> Option<&str> {
        self.config.base_model_name_or_path.as_deref().filter(|name| !name.is_empty())
    }

    pub(super) fn revision(&self) -> Option<&str> {
        self.config.revision.as_deref().filter(|name| !name.is_empty())
    }

    pub(super) fn vocab_size(&self) -> Option<usize> {
        self.copies.iter().find(|(name, _)| bare(name) == EMBEDDING).map(|(_, raw)| raw.height())
    }

    fn trains_whole(&self, tensor: &str) -> bool {
        let saved = self.config.modules_to_save.iter().flatten();
        saved.into_iter().any(|module| is_named(module, tensor.trim_end_matches(".weight")))
    }

    fn updates(&self, tensor: &str) -> bool {
        self.updates.keys().any(|module| bare(module) == tensor.trim_end_matches(".weight"))
    }

    /// Whether training treated a tied embedding and head as two matrices.
    fn unties(&self) -> bool {
        let touches = |tensor: &str| self.trains_whole(tensor) || self.updates(tensor);
        if self.config.is_set("ensure_weight_tying") {
            touches(HEAD) && !touches(EMBEDDING)
        } else {
            touches(HEAD) || touches(EMBEDDING)
        }
    }

    fn misfit(&self, cause: String) -> Error {
        misfit(&self.folder, self.base(), cause)
    }

    fn copy(&self, name: &str, raw: &Raw, base: &Tensor) -> Result<Tensor, Error> {
        let may_grow = [EMBEDDING, HEAD].contains(&bare(name).as_str()) && raw.shape.len() == 2;
        if raw.shape != base.shape && !(may_grow && raw.shape.get(1..) == base.shape.get(1..)) {
            return Err(self.misfit(format!("`{name}` is {:?}, but {:?} in the base", raw.shape, base.shape)));
        }
        let copy = Tensor::of(raw.clone(), base.shard, base.order);
        Ok(match base.float_type() {
            Some(ty) if base.storage != copy.storage => {
                Tensor { storage: base.storage, decoder: Arc::new(RoundedCopy(raw.clone(), ty)), ..copy }
            }
            _ => copy,
        })
    }

    fn merge(&self, module: &str, parts: &PeftMatrices, base: &Tensor) -> Result<Tensor, Error> {
        let (Some(a), Some(b)) = (&parts.a, &parts.b) else {
            return Err(refused(
                &self.folder,
                format!("`{module}` lacks `lora_A` or `lora_B`. Save it again"),
            ));
        };
        let is_transposed = parts.is_embedding || self.config.is_set("fan_in_fan_out");
        if is_transposed && parts.magnitude.is_some() {
            return Err(refused(
                &self.folder,
                format!("it uses DoRA on `{module}`, which is no linear layer. {REMEDY}"),
            ));
        }
        let (left, right) =
            if is_transposed { (a.transposed(), b.transposed()) } else { (b.clone(), a.clone()) };
        let scale = self.scaling.of(module, left.width());
        let lengths = parts.magnitude.clone();
        let update = Update { left, right, scale, lengths, is_rounded_first: parts.is_embedding };
        if !update.fits(base) {
            let shapes = format!("{:?} and {:?}, but the base's is {:?}", a.shape, b.shape, base.shape);
            return Err(self.misfit(format!("the matrices of `{module}` are {shapes}")));
        }
        Ok(Tensor { decoder: Arc::new(Merged::new(base.clone(), update)), ..base.clone() })
    }

    pub(super) fn merged_into(&self, base: Checkpoint) -> Result<Checkpoint, Error> {
        let mut base = Base::new(base);
        let shared = if base.find(HEAD).is_none() { base.find(EMBEDDING).cloned() } else { None };
        let is_tied = shared.is_some();
        if let Some(mut head) = shared
            && self.unties()
        {
            // Unless it was trained, a saved embedding is the shared matrix after a resize.
            let saved = self.copies.iter().find(|(name, _)| bare(name) == EMBEDDING);
            if let Some((name, raw)) = saved
                && !self.trains_whole(EMBEDDING)
            {
                head = self.copy(name, raw, &head)?;
            }
            base.insert(HEAD, head);
        }

        let mut change = |name: &str, make: &dyn Fn(&Tensor) -> Result<Tensor, Error>| match base.find(name) {
            Some(tensor) => make(tensor).map(|made| *tensor = made),
            // The head stays tied, and follows the embedding.
            None if is_tied && bare(name) == HEAD => Ok(()),
            None => Err(self.misfit(format!("the base has no tensor `{name}`"))),
        };
        for (name, raw) in &self.copies {
            change(name, &|tensor| self.copy(name, raw, tensor))?;
        }
        for (module, parts) in &self.updates {
            change(&format!("{module}.weight"), &|tensor| self.merge(module, parts, tensor))?;
        }
        Ok(base.finish(&self.path))
    }
}
