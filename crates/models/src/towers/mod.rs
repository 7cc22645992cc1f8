//! The vision towers, which turn an image's patches into rows for a text model. A tower has a GGUF file of
//! its own, the projector, in llama.cpp's layout.

mod block;
mod gemma3;
mod gemma4;
mod gemma4_unified;
mod layers;
mod matrices;
mod pixtral;
mod positions;
mod qwen3;
mod reading;
mod settings;

use std::path::Path;
use std::sync::Arc;

use hf2q_formats::checkpoint::Checkpoint;
use hf2q_formats::gguf;
use hf2q_graph::Graph;
use hf2q_vision::Patching;
use serde_json::{Value as Json, json};

pub use self::layers::{LayerRun, TowerLayer};
pub use self::positions::PatchPositions;
pub use self::reading::ImageTokens;
pub use self::settings::PROCESSOR_FILES;
use crate::class::Class;
use crate::keys::{self, Keys};
use crate::stores::{ConfigAlone, GgufStore, TensorStore};
use crate::tensors::Tensors;
use crate::{ARCHITECTURE, Description, Error};

const PROJECTOR: Class = Class { name: "", model_type: "", architecture: "clip" };

/// Every kind of tower.
const KINDS: [&TowerKind; 5] =
    [&qwen3::KIND, &gemma4::KIND, &gemma4_unified::KIND, &gemma3::KIND, &pixtral::KIND];

type DescribeTower = fn(&mut Keys, &mut Tensors<()>) -> Result<(), Error>;
type LoadTower = fn(&mut Keys, &mut Tensors<hf2q_graph::Weight>) -> Result<Tower, Error>;

struct TowerKind {
    /// The `projector_type` in its file.
    name: &'static str,
    /// The architectures of the text models that it serves.
    architectures: &'static [&'static str],
    /// The `model_type` of a checkpoint that has it, and of its `vision_config`. Without them it is the tower of any
    /// other checkpoint of those architectures.
    types: Option<[&'static str; 2]>,
    /// How the name of its first matrix ends in a checkpoint.
    first_matrix: &'static str,
    /// What is in the names of all its tensors there.
    modules: &'static [&'static str],
    describe: DescribeTower,
    load: LoadTower,
}

pub struct Tower {
    pub patching: Patching,
    /// The most cells along an image's side that it has positions for.
    pub longest_side: usize,
    /// From a patch's values to its row, less its position.
    pub embed: Graph,
    pub positions: Option<PatchPositions>,
    pub runs: Vec<LayerRun>,
    /// Applied on the host to each cell before `merge`, in place of joining its patches.
    pub pooling: Option<CellPooling>,
    /// From a cell to the start of its row in the text model.
    pub merge: Graph,
    pub reading: ImageTokens,
    /// What a text model must be for this tower, beside its architecture and its width.
    wants_per_layer_input: bool,
}

/// `(Σ patches · share - centre) ⊙ scale`. The sum can be past the range of f16, which a device may multiply in.
pub struct CellPooling {
    share: f32,
    centre: Vec<f32>,
    scale: Vec<f32>,
}

impl CellPooling {
    pub fn apply(&self, patches: &[f32], pooled: &mut [f32]) {
        for (channel, pooled) in pooled.iter_mut().enumerate() {
            let sum: f32 = patches[channel..].iter().step_by(self.scale.len()).sum();
            *pooled = (sum * self.share - self.centre[channel]) * self.scale[channel];
        }
    }
}

impl Tower {
    /// The width of a patch's row.
    pub fn width(&self) -> usize {
        output_width(&self.embed)
    }

    /// The graphs whose results, side by side, are a row for the text model.
    pub fn mergers(&self) -> impl Iterator<Item = &Graph> {
        [&self.merge].into_iter().chain(self.runs.iter().flat_map(|run| &run.feature))
    }

    /// The width of such a row.
    pub fn row_width(&self) -> usize {
        self.mergers().map(output_width).sum()
    }

    /// A graph that has the KV cache, if the tower has one, and takes every patch in one step.
    pub fn widest_step(&self) -> &Graph {
        self.runs.first().map_or(&self.embed, |run| &run.whole)
    }

    /// Those that take it through in small steps. They have each weight once.
    pub fn graphs(&self) -> impl Iterator<Item = &Graph> {
        let layers =
            self.runs.iter().flat_map(|run| &run.layers).flat_map(|layer| [&layer.remember, &layer.attend]);
        [&self.embed].into_iter().chain(layers).chain(self.mergers())
    }
}

fn output_width(graph: &Graph) -> usize {
    graph.node(graph.output()).width
}

/// A projector's keys and tensors, apart from their types.
pub struct ProjectorDescription {
    pub description: Description,
    /// The shape under which the file lists the first matrix, where that is not its spec's.
    pub patch_shape: (&'static str, Vec<usize>),
}

fn kind_of_config(config: &Json) -> Option<&'static TowerKind> {
    let tower = config["vision_config"].as_object()?;
    let (_, class) = crate::class_of(config).ok()?;
    for kind in KINDS {
        if let Some([model_type, tower_type]) = kind.types
            && model_type == class.model_type
        {
            return tower.get("model_type").is_none_or(|given| given == tower_type).then_some(kind);
        }
    }
    KINDS.into_iter().find(|kind| kind.types.is_none() && kind.architectures.contains(&class.architecture))
}

/// Whether a checkpoint's config declares a tower of a known kind.
pub fn is_declared(config: &Json) -> bool {
    kind_of_config(config).is_some()
}

/// Whether a text model is of an architecture that has a tower.
pub fn may_see(model: &gguf::Metadata) -> bool {
    match architecture_of(model) {
        "llama" => pixtral::is_in_vocabulary(model),
        architecture => KINDS.iter().any(|kind| kind.architectures.contains(&architecture)),
    }
}

fn architecture_of(metadata: &gguf::Metadata) -> &str {
    metadata.get(ARCHITECTURE).and_then(gguf::Value::as_str).unwrap_or_default()
}

/// Describes a checkpoint's tower, as [`describe_checkpoint`](crate::describe_checkpoint) does its text model.
/// `None` if it has none: many fine-tunes drop the tensors and keep the settings.
pub fn describe(
    config: &Json,
    folder: Option<&Path>,
    weights: Option<&Checkpoint>,
) -> Result<Option<ProjectorDescription>, Error> {
    let store: &dyn TensorStore<Weight = ()> = weights.map_or(&ConfigAlone, |weights| weights);
    if weights.is_some() && config["vision_config"].is_object() && !is_declared(config) {
        tracing::warn!(
            "hf2q does not run this model's image tower, and leaves it out: the model will read only text"
        );
    }
    let is_there = |kind: &&TowerKind| {
        weights.is_none() || store.names().iter().any(|name| name.ends_with(kind.first_matrix))
    };
    let Some(kind) = kind_of_config(config).filter(is_there) else { return Ok(None) };
    let mut config = config.clone();
    config[settings::PROCESSOR] = settings::processor(folder)?.unwrap_or_else(|| json!({}));
    let mut keys = Keys::of_config(&PROJECTOR, &config, folder, Vec::new());
    let mut tensors = Tensors::new(store);
    keys.record_key("general.type", "mmproj");
    keys.record("has_vision_encoder", true);
    let is_own = |name: &&str| kind.modules.iter().any(|module| name.contains(module));
    (kind.describe)(&mut keys, &mut tensors)?;
    let specs = tensors.finish_among(is_own)?;
    let metadata = keys.into_metadata();
    let size = |key: &str| metadata.get(key).and_then(gguf::Value::as_u64).unwrap_or(1) as usize;
    let width = size("clip.vision.embedding_length");
    let patch = size("clip.vision.patch_size");
    // Without layers it is an ordinary matrix, and otherwise a convolution.
    let shape = match specs.iter().find(|spec| spec.name == settings::PATCH_MATRIX) {
        Some(spec) if size("clip.vision.block_count") == 0 => spec.shape.clone(),
        _ => vec![width, 3, patch, patch],
    };
    let description =
        Description { metadata, specs, vocab_size: 0, favours_values: false, keeps_stored_types: false };
    Ok(Some(ProjectorDescription { description, patch_shape: (settings::PATCH_MATRIX, shape) }))
}

/// Builds the graphs of a projector's file. The weights stay in the file's mapping.
pub fn load(file: &Arc<gguf::File>) -> Result<Tower, Error> {
    load_with_settings(file).map(|(tower, _)| tower)
}

/// As [`load`], with the keys as the tower took them.
pub fn load_with_settings(file: &Arc<gguf::File>) -> Result<(Tower, gguf::Metadata), Error> {
    keys::refuse_foreign_keys(file.metadata())?;
    let mut keys = Keys::of_gguf(PROJECTOR.architecture, file);
    let store = GgufStore::new(file)?;
    let mut tensors = Tensors::new(&store);
    let tower = (kind_of_file(file.metadata())?.load)(&mut keys, &mut tensors)?;
    let settings = keys.finish()?;
    // The same file may hold a tower for sound.
    tensors.finish_among(|name| !name.starts_with("a.") && !name.starts_with("mm.a."))?;
    Ok((tower, settings))
}

fn kind_of_file(projector: &gguf::Metadata) -> Result<&'static TowerKind, Error> {
    let keys = ["clip.vision.projector_type", "clip.projector_type"];
    let name = keys.iter().find_map(|key| projector.get(key)?.as_str());
    let name = name.ok_or_else(|| Error::MissingKey { file: "the projector", key: keys[1].into() })?;
    let unknown = || Error::unsupported(format!("an image tower of the kind {name:?}"));
    KINDS.into_iter().find(|kind| kind.name == name).ok_or_else(unknown)
}

/// Whether a file is a projector, of whatever kind.
pub fn is_projector(metadata: &gguf::Metadata) -> bool {
    architecture_of(metadata) == PROJECTOR.architecture
}

/// Why the tower from a file with the keys `projector` cannot serve a text model, if it cannot.
pub fn misfit(tower: &Tower, projector: &gguf::Metadata, model: &gguf::Metadata) -> Option<String> {
    let kind = kind_of_file(projector).ok()?;
    let architecture = architecture_of(model);
    let count = |key: &str| {
        model.get(&format!("{architecture}.{key}")).and_then(gguf::Value::as_u64).unwrap_or(0) as usize
    };
    let width = output_width(&tower.merge);
    let features = tower.mergers().count() - 1;
    let hidden = count("embedding_length");
    let taken = count("n_deepstack_layers");
    if !kind.architectures.contains(&architecture) {
        Some(format!("it is for {}, and the model is {architecture}", kind.architectures.join(" or ")))
    } else if width != hidden {
        Some(format!("its rows have {width} channels, and the model's have {hidden}"))
    } else if features != taken {
        Some(format!("it has {features} deep-stack features, and the model takes {taken}"))
    } else if tower.wants_per_layer_input != (count("embedding_length_per_layer_input") > 0) {
        Some("only one of the two is of the E series".to_owned())
    } else {
        None
    }
}
