//! How mlx-lm names and lays out a family's tensors, where that differs from the publisher's checkpoint.
//!
//! Invariant: [`MlxLayout::undo`] gives back what [`MlxLayout::tensors`] was given, but for what mlx-lm drops.

use std::collections::{BTreeMap, HashSet};
use std::iter::zip;
use std::ops::Range;

use hf2q_formats::checkpoint::{Checkpoint, MlxAdapter, View};
use hf2q_formats::gguf::{Metadata, Value};
use serde_json::Value as Json;

use crate::{ARCHITECTURE, Description, Error};

/// mlx-lm keeps the language model of a multimodal one under this name.
const WRAPPER: &str = "language_model.";
const MLX_EXPERTS: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

/// A family's differences. The lists of tensors hold the endings of their names.
#[derive(Clone, Copy, Debug)]
pub struct MlxLayout {
    /// Each `model_type` whose tensors are wrapped, and the one under which mlx-lm knows it.
    pub(crate) wrapped: &'static [(&'static str, &'static str)],
    /// Fragments of the names that mlx-lm has no use for.
    pub(crate) dropped: &'static [&'static str],
    pub(crate) experts: Option<MlxExperts>,
    /// A model type for which mlx-lm renames some tensors, with fragments of their names and what those become.
    pub(crate) renamed: Option<(&'static str, [&'static [&'static str]; 2])>,
    /// These are `[channels, 1, taps]` in a checkpoint, and `[channels, taps, 1]` in MLX.
    pub(crate) convolutions: &'static [&'static str],
    /// The checkpoint has these gains less 1. The convolutions' shape tells which form a folder has.
    pub(crate) centred_gains: &'static [&'static str],
    /// These matrices are not in a layer that MLX can quantize.
    pub(crate) unquantized: &'static [&'static str],
    /// These get 8 bits.
    pub(crate) routers: &'static [&'static str],
    /// The model types whose routers get no more bits than the rest.
    pub(crate) plain_routers: &'static [&'static str],
    /// These keep their stored float type.
    pub(crate) precise: &'static [&'static str],
    /// What mlx-lm has no arithmetic for: the GGUF keys that together show it, and its name.
    pub(crate) uncomputed: &'static [(&'static [&'static str], &'static str)],
}

/// MLX has one stack for each of the experts' three matrices.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MlxExperts {
    /// The module that holds them in a checkpoint, one by one or packed, and the one that does in MLX.
    pub source: &'static str,
    pub stack: &'static str,
    /// A checkpoint's names for one expert's gate, up and down matrices.
    pub matrices: [&'static str; 3],
    /// MLX's names for their stacks.
    pub stacks: [&'static str; 3],
}

/// A tensor of an MLX folder, before it is quantized.
#[derive(Clone, Debug)]
pub struct MlxTensor {
    pub view: View,
    /// Whether it is a matrix of a layer that MLX can quantize.
    pub is_matrix: bool,
    pub is_router: bool,
    pub is_precise: bool,
}

fn ends_with_any(name: &str, endings: &[&str]) -> bool {
    endings.iter().any(|ending| name.ends_with(ending))
}

pub(crate) fn whole(source: &str, name: String, shape: &[usize]) -> View {
    View {
        name,
        shape: shape.to_vec(),
        parts: vec![(source.to_owned(), 0..shape.iter().product())],
        add: 0.0,
    }
}

impl MlxExperts {
    pub const USUAL: MlxExperts = MlxExperts {
        source: "mlp.experts",
        stack: "mlp.switch_mlp",
        matrices: MLX_EXPERTS,
        stacks: MLX_EXPERTS,
    };
    pub const MIXTRAL: MlxExperts = MlxExperts {
        source: "block_sparse_moe.experts",
        stack: "block_sparse_moe.switch_mlp",
        matrices: ["w1", "w3", "w2"],
        ..Self::USUAL
    };

    /// The experts' matrices in a tensor: each one's stack, its place there, and its values.
    fn stacked(&self, name: &str, shape: &[usize]) -> Option<Vec<(String, usize, View)>> {
        let (layer, rest) = name.split_once(&format!(".{}.", self.source))?;
        let rest = rest.strip_suffix(".weight").unwrap_or(rest);
        let matrix = |kind: usize, expert: usize, shape: [usize; 2], values: Range<usize>| {
            let view = View { parts: vec![(name.to_owned(), values)], ..whole(name, String::new(), &shape) };
            (format!("{layer}.{}.{}.weight", self.stack, self.stacks[kind]), expert, view)
        };
        if let Some((expert, own)) = rest.split_once('.')
            && let &[rows, columns] = shape
        {
            let kind = self.matrices.iter().position(|known| *known == own)?;
            return Some(vec![matrix(kind, expert.parse().ok()?, [rows, columns], 0..rows * columns)]);
        }
        let &[experts, rows, columns] = shape else { return None };
        let kinds = if ["gate_up_proj", "input_linear"].contains(&rest) { 0..2 } else { 2..3 };
        let count = kinds.len();
        let rows = rows / kinds.len();
        let packed = |index: usize| {
            let values = index * rows * columns..(index + 1) * rows * columns;
            matrix(kinds.start + index % count, index / count, [rows, columns], values)
        };
        Some((0..experts * count).map(packed).collect())
    }

    /// A checkpoint's name for one expert's matrix, if `module` is a stack of them.
    fn expert(&self, module: &str, index: usize) -> Option<String> {
        let (layer, rest) = module.split_once(&format!(".{}.", self.stack))?;
        let matrix = self.matrices[self.stacks.iter().position(|known| *known == rest)?];
        Some(format!("{layer}.{}.{index}.{matrix}.weight", self.source))
    }

    /// The checkpoint with each expert's matrices apart, where they were packed.
    fn unpacked(&self, checkpoint: Checkpoint) -> Result<Checkpoint, Error> {
        let mut views = Vec::new();
        for (name, tensor) in checkpoint.tensors() {
            let Some(matrices) = self.stacked(name, &tensor.shape) else {
                views.push(whole(name, name.clone(), &tensor.shape));
                continue;
            };
            for (stack, index, view) in matrices {
                let name = self.expert(stack.trim_end_matches(".weight"), index).expect("it is a stack");
                views.push(View { name, ..view });
            }
        }
        Ok(checkpoint.rearranged(views)?)
    }

    /// The experts' matrices one by one, if this is a stack of them. `name` is `source` unwrapped.
    fn unstacked(&self, source: &str, name: &str, shape: &[usize]) -> Option<Vec<View>> {
        const MAX_EXPERTS: usize = 1 << 16;
        let module = name.strip_suffix(".weight")?;
        let &[experts @ 1..=MAX_EXPERTS, rows, columns] = shape else { return None };
        let expert = |index: usize| {
            let parts = vec![(source.to_owned(), index * rows * columns..(index + 1) * rows * columns)];
            Some(View { parts, ..whole(source, self.expert(module, index)?, &[rows, columns]) })
        };
        (0..experts).map(expert).collect()
    }
}

impl MlxLayout {
    /// mlx-lm takes the checkpoint as it is.
    pub(crate) const PLAIN: MlxLayout = MlxLayout {
        wrapped: &[],
        dropped: &[],
        experts: None,
        convolutions: &[],
        centred_gains: &[],
        renamed: None,
        unquantized: &[],
        routers: &[],
        plain_routers: &[],
        precise: &[],
        uncomputed: &[],
    };

    fn wrapping(&self, model_type: &str) -> Option<&'static str> {
        self.wrapped.iter().find(|(own, _)| *own == model_type).map(|(_, known)| *known)
    }

    /// The `model_type` under which mlx-lm knows this one.
    pub fn model_type<'a>(&self, model_type: &'a str) -> &'a str {
        self.wrapping(model_type).unwrap_or(model_type)
    }

    fn is_dropped(&self, name: &str) -> bool {
        self.dropped.iter().any(|fragment| name.contains(fragment))
    }

    /// Moves a convolution's axis, and shifts a gain by `add`. Doing it twice, with 1 and -1, changes nothing.
    fn turn(&self, view: &mut View, add: f32) {
        if ends_with_any(&view.name, self.convolutions) && view.shape.len() == 3 {
            view.shape.swap(1, 2);
        } else if ends_with_any(&view.name, self.centred_gains) {
            view.add = add;
        }
    }

    /// Refuses a model, with this `config.json` and these GGUF keys, that mlx-lm would compute wrongly.
    pub fn check(&self, config: &Json, keys: &Metadata) -> Result<(), Error> {
        let architecture = keys.get(ARCHITECTURE).and_then(Value::as_str).unwrap_or_default();
        let key = |name: &str| keys.get(&format!("{architecture}.{name}"));
        let count = |name: &str| key(name).and_then(Value::as_u64);
        let refuse = |feature: &str| Err(Error::NotInMlx { feature: feature.to_owned() });
        if key("pooling_type").is_some() {
            return refuse("an embedder's pooling");
        }
        let rope = &crate::keys::gathered(config)["rope_parameters"];
        if key("rope.scaling.attn_factor").is_some() && !rope["attention_factor"].is_null() {
            return refuse("YaRN's `attention_factor`");
        }
        if key("rope.scaling.yarn_truncate") == Some(&false.into()) {
            return refuse("YaRN without `truncate`");
        }
        // A window as long as the context hides nothing.
        let window = count("attention.sliding_window").filter(|window| *window > 0);
        let slides = window.is_some() && window < count("context_length");
        let is_used = |name: &str| keys.get(name).is_some() && (slides || !name.ends_with(".sliding_window"));
        match self.uncomputed.iter().find(|(names, _)| names.iter().all(|name| is_used(name))) {
            Some((_, feature)) => refuse(feature),
            None => Ok(()),
        }
    }

    /// Merges an adapter of mlx-lm's into a checkpoint that has the publisher's layout.
    pub(crate) fn merge(&self, adapter: &MlxAdapter, mut base: Checkpoint) -> Result<Checkpoint, Error> {
        if let Some(experts) = self.experts
            && adapter.names().any(|name| name.contains(experts.stack))
        {
            base = experts.unpacked(base)?;
        }
        // mlx-lm trains what it has loaded, so its gains are shifted whether or not it saves a convolution.
        let trained = self.unwrapped(adapter.trained().clone(), true)?;
        Ok(adapter.merged_into(base, &trained, |module, index| self.experts?.expert(module, index))?)
    }

    /// What mlx-lm would make of the checkpoint's tensors that the description claims, in order of name.
    pub fn tensors(
        &self,
        model_type: &str,
        description: &Description,
        checkpoint: &Checkpoint,
    ) -> Vec<MlxTensor> {
        // mlx-lm has no use for the draft blocks, which follow the layers.
        let count = |name| description.metadata.setting(name).and_then(Value::as_u64).unwrap_or(0) as usize;
        let layers = count("block_count") - count("nextn_predict_layers");
        let specs = description.specs.iter().filter(|spec| spec.layer.is_none_or(|layer| layer < layers));
        let claimed: HashSet<_> = specs.flat_map(|spec| spec.sources()).map(|source| source.name).collect();
        let mut views = Vec::new();
        let mut stacks = BTreeMap::<String, BTreeMap<usize, View>>::new();
        for (name, tensor) in
            checkpoint.tensors().iter().filter(|(name, _)| claimed.contains(*name) && !self.is_dropped(name))
        {
            let Some(matrices) = self.experts.and_then(|experts| experts.stacked(name, &tensor.shape)) else {
                views.push(whole(name, name.clone(), &tensor.shape));
                continue;
            };
            for (stack, expert, view) in matrices {
                stacks.entry(stack).or_default().insert(expert, view);
            }
        }
        for (name, experts) in stacks {
            let shape = experts.values().take(1).flat_map(|first| first.shape.clone());
            let shape = [experts.len()].into_iter().chain(shape).collect();
            views.push(View {
                name,
                shape,
                parts: experts.into_values().flat_map(|view| view.parts).collect(),
                add: 0.0,
            });
        }
        let wrapper = if self.wrapping(model_type).is_some() { WRAPPER } else { "" };
        let finish = |mut view: View| {
            let mut name = view.name.replacen(WRAPPER, "", 1);
            if let Some((_, [own, other])) = self.renamed.filter(|(renaming, _)| *renaming == model_type) {
                name = zip(own, other).fold(name, |name, (own, other)| name.replacen(own, other, 1));
            }
            let is_headless =
                !["model.", "backbone.", "lm_head."].iter().any(|start| name.starts_with(start));
            view.name = format!("{wrapper}{}{name}", if is_headless { "model." } else { "" });
            self.turn(&mut view, 1.0);
            let is = |endings| ends_with_any(&view.name, endings);
            let is_matrix =
                view.shape.len() > 1 && is(&[".weight"]) && !is(self.convolutions) && !is(self.unquantized);
            let is_router = is(self.routers) && !self.plain_routers.contains(&model_type);
            MlxTensor { is_matrix, is_router, is_precise: is(self.precise), view }
        };
        let mut tensors: Vec<_> = views.into_iter().map(finish).collect();
        tensors.sort_by(|a, b| a.view.name.cmp(&b.view.name));
        tensors
    }

    /// Gives a folder of mlx-lm's the publisher's layout. Any other checkpoint stays as it is.
    pub fn undo(&self, checkpoint: Checkpoint) -> Result<Checkpoint, Error> {
        let tensors = checkpoint.tensors();
        let is_turned = tensors.iter().any(|(name, tensor)| {
            ends_with_any(name, self.convolutions) && matches!(tensor.shape[..], [_, taps, 1] if taps > 1)
        });
        let is_stacked =
            self.experts.is_some_and(|experts| tensors.keys().any(|name| name.contains(experts.stack)));
        let is_wrapped = !self.wrapped.is_empty() && tensors.keys().any(|name| name.starts_with(WRAPPER));
        if !(is_turned || is_stacked || is_wrapped) {
            return Ok(checkpoint);
        }
        self.unwrapped(checkpoint, is_turned)
    }

    fn unwrapped(&self, checkpoint: Checkpoint, is_turned: bool) -> Result<Checkpoint, Error> {
        // Gemma 3 and Mistral 3 are published wrapped, with a tower. MLX's tools move its convolution's channels last.
        let mut dropped = checkpoint.tensors().iter().filter(|(name, _)| self.is_dropped(name));
        let keeps_tower = dropped.any(|(_, tensor)| matches!(tensor.shape[..], [_, 3, _, _]));
        let mut views = Vec::new();
        for (source, tensor) in
            checkpoint.tensors().iter().filter(|(name, _)| keeps_tower || !self.is_dropped(name))
        {
            let name = source.strip_prefix(WRAPPER).unwrap_or(source);
            let unstacked = self.experts.and_then(|experts| experts.unstacked(source, name, &tensor.shape));
            views.extend(unstacked.unwrap_or_else(|| vec![whole(source, name.to_owned(), &tensor.shape)]));
        }
        if is_turned {
            for view in &mut views {
                self.turn(view, -1.0);
            }
        }
        Ok(checkpoint.rearranged(views)?)
    }
}
