//! A PEFT LoRA folder, and its merge into a base checkpoint.
//!
//! Invariant: every tensor of the adapter changes the base, or the merge is refused.

mod config;
mod merge;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::files::read_json;
use super::layout::{ADAPTER_CONFIG, ADAPTER_WEIGHTS};
use super::raw::Raw;
use super::{Checkpoint, Files, LocalFolder, Tensor, read_shard};
use crate::Error;
use config::{Config, Scaling, is_named};
use merge::{Merged, Rounded, Update};

const EMBEDDING: &str = "embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const REMEDY: &str = "Merge it with PEFT's `merge_and_unload`, and convert the result";

/// One module's matrices, under PEFT's names for them.
#[derive(Default)]
struct LowRank {
    a: Option<Raw>,
    b: Option<Raw>,
    magnitude: Option<Raw>,
    is_embedding: bool,
}

pub struct Adapter {
    folder: PathBuf,
    path: PathBuf,
    config: Config,
    scaling: Scaling,
    /// By module.
    updates: BTreeMap<String, LowRank>,
    /// Tensors that were saved whole.
    copies: BTreeMap<String, Raw>,
}

fn refused(folder: &Path, reason: String) -> Error {
    Error::wrong_format(folder, "an adapter that hf2q can merge", reason)
}

/// A name without the wrappers that transformers adds and drops around a language model.
fn bare(name: &str) -> String {
    name.split('.').filter(|part| !["model", "language_model"].contains(part)).collect::<Vec<_>>().join(".")
}

impl Adapter {
    pub fn open(folder: &Path) -> Result<Adapter, Error> {
        Adapter::open_from(&LocalFolder(folder.to_owned()))
    }

    pub fn open_from(files: &dyn Files) -> Result<Adapter, Error> {
        let folder = files.path();
        let lacks = |name: &str| refused(folder, format!("it has no {name}. Download it into that folder"));
        let config: Config = read_json(files, ADAPTER_CONFIG)?.ok_or_else(|| lacks(ADAPTER_CONFIG))?;
        if let Some(setting) = config.unsupported() {
            return Err(refused(folder, format!("it uses `{setting}`. {REMEDY}")));
        }
        let scaling = config.scaling().map_err(|reason| refused(folder, format!("{reason}. {REMEDY}")))?;
        let found = ADAPTER_WEIGHTS.iter().find_map(|name| Some((name, files.open(name).transpose()?)));
        let (file_name, file) = found.ok_or_else(|| lacks(ADAPTER_WEIGHTS[0]))?;
        let file = file?;
        let (folder, path) = (folder.to_owned(), file.path().to_owned());
        let mut adapter =
            Adapter { folder, path, config, scaling, updates: BTreeMap::new(), copies: BTreeMap::new() };
        for (name, raw) in read_shard(&file, file_name)?.0 {
            adapter.add(name.strip_prefix("base_model.model.").unwrap_or(&name), raw)?;
        }
        if adapter.updates.is_empty() && adapter.copies.is_empty() {
            return Err(refused(&adapter.folder, "it has no tensors. Save it again".into()));
        }
        Ok(adapter)
    }

    fn add(&mut self, name: &str, raw: Raw) -> Result<(), Error> {
        // A dictionary saved by hand keeps the adapter's name, and the wrappers of the modules.
        let wrappers = ["default", "base_layer", "modules_to_save", "_orig_mod"];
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

    /// The repository or the folder that the adapter was trained on.
    pub fn base(&self) -> Option<&str> {
        self.config.base_model_name_or_path.as_deref().filter(|name| !name.is_empty())
    }

    /// The base's revision.
    pub fn revision(&self) -> Option<&str> {
        self.config.revision.as_deref().filter(|name| !name.is_empty())
    }

    /// The rows of the adapter's own embedding, if it has one. They may be more than the base's config says.
    pub fn vocab_size(&self) -> Option<usize> {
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
        match self.config.is_set("ensure_weight_tying") {
            true => touches(HEAD) && !touches(EMBEDDING),
            false => touches(HEAD) || touches(EMBEDDING),
        }
    }

    fn misfit(&self, cause: String) -> Error {
        let base = self.base().map_or(String::new(), |base| format!(", {base}"));
        refused(&self.folder, format!("{cause}. Use the base that it was trained on{base}"))
    }

    fn copy(&self, name: &str, raw: &Raw, base: &Tensor) -> Result<Tensor, Error> {
        let may_grow = [EMBEDDING, HEAD].contains(&bare(name).as_str()) && raw.shape.len() == 2;
        if raw.shape != base.shape && !(may_grow && raw.shape.get(1..) == base.shape.get(1..)) {
            return Err(self.misfit(format!("`{name}` is {:?}, but {:?} in the base", raw.shape, base.shape)));
        }
        let copy = Tensor::of(raw.clone(), base.shard, base.order);
        Ok(match base.float_type().filter(|_| base.storage != copy.storage) {
            Some(ty) => Tensor { storage: base.storage, decoder: Arc::new(Rounded(raw.clone(), ty)), ..copy },
            None => copy,
        })
    }

    fn merge(&self, module: &str, parts: &LowRank, base: &Tensor) -> Result<Tensor, Error> {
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
        let (rows, rank, columns) = (left.height(), left.width(), right.width());
        let fits =
            left.shape == [rows, rank] && right.shape == [rank, columns] && base.shape == [rows, columns];
        let has_lengths = parts.magnitude.as_ref().is_none_or(|lengths| lengths.len() == rows);
        if !fits || !has_lengths || rank == 0 || base.values() == 0 {
            let shapes = format!("{:?} and {:?}, but the base's is {:?}", a.shape, b.shape, base.shape);
            return Err(self.misfit(format!("the matrices of `{module}` are {shapes}")));
        }
        let (scale, lengths) = (self.scaling.of(module, rank), parts.magnitude.clone());
        let update = Update { left, right, scale, lengths, is_rounded_first: parts.is_embedding };
        Ok(Tensor { decoder: Arc::new(Merged::new(base.clone(), update)), ..base.clone() })
    }
}

impl Checkpoint {
    /// This checkpoint with the adapter merged into it. Nothing is computed until it is read.
    pub fn with_adapter(mut self, adapter: &Adapter) -> Result<Checkpoint, Error> {
        let mut names: HashMap<_, _> = self.tensors.keys().map(|name| (bare(name), name.clone())).collect();
        let is_tied = !names.contains_key(HEAD) && names.contains_key(EMBEDDING);
        if is_tied && adapter.unties() {
            let mut head = self.tensors[&names[EMBEDDING]].clone();
            // Unless it was trained, a saved embedding is the shared matrix after a resize.
            let saved = adapter.copies.iter().find(|(name, _)| bare(name) == EMBEDDING);
            if let Some((name, raw)) = saved.filter(|_| !adapter.trains_whole(EMBEDDING)) {
                head = adapter.copy(name, raw, &head)?;
            }
            self.tensors.insert(HEAD.into(), head);
            names.insert(HEAD.into(), HEAD.into());
        }

        let mut change = |name: &str, make: &dyn Fn(&Tensor) -> Result<Tensor, Error>| {
            let found = if self.tensors.contains_key(name) {
                Some(name)
            } else {
                names.get(&bare(name)).map(String::as_str)
            };
            match found.and_then(|name| self.tensors.get_mut(name)) {
                Some(tensor) => make(tensor).map(|made| *tensor = made),
                // The head stays tied, and follows the embedding.
                None if is_tied && bare(name) == HEAD => Ok(()),
                None => Err(adapter.misfit(format!("the base has no tensor `{name}`"))),
            }
        };
        for (name, raw) in &adapter.copies {
            change(name, &|base| adapter.copy(name, raw, base))?;
        }
        for (module, parts) in &adapter.updates {
            change(&format!("{module}.weight"), &|base| adapter.merge(module, parts, base))?;
        }
        self.paths.push(adapter.path.clone());
        Ok(self)
    }
}
