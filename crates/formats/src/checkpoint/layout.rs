//! Which of a folder's files hold the weights.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::files::{Files, read_json};
use crate::Error;
use crate::safetensors::{INDEX, Index, SINGLE};

pub const PICKLE: &str = "pytorch_model.bin";
pub const PICKLE_INDEX: &str = "pytorch_model.bin.index.json";
/// ModelOpt describes its quantization here, not in `config.json`.
pub const MODELOPT_CONFIG: &str = "hf_quant_config.json";
/// The file that marks a folder as an adapter.
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub(super) const ADAPTER_WEIGHTS: [&str; 3] =
    ["adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors"];

/// The files that hold a model's weights, in the order in which they are read.
#[derive(Default)]
pub(super) struct ShardLayout {
    pub index: Option<&'static str>,
    pub shards: Vec<String>,
    /// The shard in which the index puts each tensor.
    pub homes: BTreeMap<String, String>,
    /// The tensors that the index puts in a shard which is not there, each with that shard. The others must have them.
    pub homeless: BTreeMap<String, String>,
}

impl ShardLayout {
    /// There are no shards if the folder has no weights. Safetensors win over PyTorch's files.
    pub fn find(files: &dyn Files) -> Result<ShardLayout, Error> {
        let names: BTreeSet<_> = files.names().into_iter().collect();
        for (single, index) in [(SINGLE, INDEX), (PICKLE, PICKLE_INDEX)] {
            if names.contains(single) {
                return Ok(ShardLayout { shards: vec![single.into()], ..ShardLayout::default() });
            }
            if names.contains(index)
                && let Some(listed) = read_json::<Index>(files, index)?
            {
                let listed = listed.checked(&files.path().join(index))?;
                return Ok(ShardLayout::of_index(index, listed, &names, single));
            }
            let shards = unindexed_shards(&names, single);
            if !shards.is_empty() {
                return Ok(ShardLayout { shards, ..ShardLayout::default() });
            }
        }
        Ok(ShardLayout::default())
    }

    /// Some publishers upload an index that is out of date. Where it names shards that are not there, a whole
    /// numbered series that is there takes their place.
    fn of_index(index: &'static str, listed: Index, names: &BTreeSet<String>, single: &str) -> ShardLayout {
        let indexed: BTreeSet<String> = listed.shards().into_iter().map(str::to_owned).collect();
        // A listing need not have the files of subfolders.
        let is_there = |name: &String| names.contains(name) || name.contains('/');
        let mut series = unindexed_shards(names, single);
        series.retain(|name| name.contains("-of-"));
        if indexed.iter().all(is_there) || series.is_empty() || !series.iter().all(is_there) {
            let shards = listed.shards().into_iter().map(str::to_owned).collect();
            return ShardLayout {
                index: Some(index),
                shards,
                homes: listed.weight_map,
                ..ShardLayout::default()
            };
        }
        if !indexed.iter().any(is_there) {
            return ShardLayout { shards: series, ..ShardLayout::default() };
        }
        let (homes, homeless) = listed.weight_map.into_iter().partition(|(_, shard)| is_there(shard));
        let shards: BTreeSet<String> = indexed.into_iter().filter(is_there).chain(series).collect();
        ShardLayout { index: Some(index), shards: shards.into_iter().collect(), homes, homeless }
    }

    /// Fails unless the shards that are there have the tensors of those that are not.
    pub fn check_homeless(&self, folder: &Path, has: impl Fn(&str) -> bool) -> Result<(), Error> {
        match self.homeless.iter().find(|(tensor, _)| !has(tensor)) {
            Some((_, shard)) => Err(Error::MissingPart {
                path: folder.join(shard),
                listed_in: folder.join(self.index.unwrap_or(INDEX)),
            }),
            None => Ok(()),
        }
    }
}

/// The files named like `single`, and the first gap in a series such as `model-00001-of-00003`.
fn unindexed_shards(names: &BTreeSet<String>, single: &str) -> Vec<String> {
    let (stem, extension) = single.split_once('.').unwrap_or_default();
    let mut shards = BTreeSet::new();
    for name in names.iter().filter(|name| !name.contains('/')) {
        let Some(middle) = name.strip_prefix(stem).and_then(|rest| rest.strip_suffix(extension)) else {
            continue;
        };
        shards.insert(name.clone());
        if let Some((before, after)) = middle.rsplit_once("-of-")
            && let Some((start, number)) = before.rsplit_once('-')
            && let (Ok(own), Ok(count)) = (number.parse::<u32>(), after.trim_end_matches('.').parse::<u32>())
        {
            let digits = number.len();
            let sibling = |number: u32| format!("{stem}{start}-{number:0digits$}-of-{after}{extension}");
            // Some series count from zero.
            let last = count.saturating_sub(names.contains(&sibling(0)).into());
            let neighbours = [own.saturating_sub(1), own.saturating_add(1)];
            shards.extend(neighbours.into_iter().filter(|number| (1..=last).contains(number)).map(sibling));
        }
    }
    shards.into_iter().collect()
}

/// The weights of sentence-transformers' `Dense` modules, each after its folder and a slash. Safetensors win.
pub(super) fn dense_modules(files: &dyn Files) -> Vec<(String, String)> {
    let mut names = files.names();
    // A listing need not have the files of subfolders.
    for folder in names.clone().iter().filter(|name| name.ends_with("_Dense")) {
        let inside = [SINGLE, PICKLE].map(|file| format!("{folder}/{file}"));
        names.extend(inside.into_iter().filter(|name| files.path().join(name).is_file()));
    }
    let mut modules = BTreeMap::new();
    for file in [PICKLE, SINGLE] {
        for name in &names {
            if let Some(start) = name.strip_suffix(file).filter(|start| start.ends_with("_Dense/")) {
                modules.insert(start.to_owned(), name.clone());
            }
        }
    }
    modules.into_iter().collect()
}

/// The files of a folder that opening its weights reads, besides `config.json`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Needed {
    /// The index, and the settings of a quantization or an adapter.
    pub small: Vec<String>,
    /// Empty if there are no weights. A name may be absent from the folder, which is then incomplete.
    pub shards: Vec<String>,
    /// Whether the shards are an adapter's, to be merged into another checkpoint.
    pub is_adapter: bool,
}

impl Needed {
    /// Opens nothing but the index. A whole model wins over an adapter in the same folder.
    pub fn of(files: &dyn Files) -> Result<Needed, Error> {
        let layout = ShardLayout::find(files)?;
        let names = files.names();
        let listed = |name: &&str| names.iter().any(|found| found == name);
        if layout.shards.is_empty() && listed(&ADAPTER_CONFIG) {
            let shards = ADAPTER_WEIGHTS.into_iter().find(listed).map(str::to_owned).into_iter().collect();
            return Ok(Needed { small: vec![ADAPTER_CONFIG.into()], shards, is_adapter: true });
        }
        let settings = [MODELOPT_CONFIG, GPTQ_CONFIG, AWQ_CONFIG].into_iter().filter(listed);
        let small = layout.index.into_iter().chain(settings).map(str::to_owned).collect();
        let mut shards = layout.shards;
        if !shards.is_empty() {
            shards.extend(dense_modules(files).into_iter().map(|(_, file)| file));
        }
        Ok(Needed { small, shards, is_adapter: false })
    }
}

/// Where AutoGPTQ and AutoAWQ kept their settings before transformers had a key for them.
pub(super) const GPTQ_CONFIG: &str = "quantize_config.json";
pub(super) const AWQ_CONFIG: &str = "quant_config.json";
