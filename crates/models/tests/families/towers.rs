//! The forms in which towers are saved. Their arithmetic is in `cargo xtask conformance vision`.

use hf2q_graph::check::Random;
use hf2q_models::{WeightSpec, as_published, towers};
use serde_json::{Value as Json, json};

use crate::harness::{NamedTensors, TestModel, checkpoint, seeded};
use crate::tiny::{merged, tiny};

/// A checkpoint's tensors with those of its tower.
fn seeing(config: &Json) -> NamedTensors {
    let mut tensors = seeded(config);
    let mut random = Random::new(2);
    let specs = towers::describe(config, None, None).unwrap().unwrap().description.specs;
    for source in specs.iter().flat_map(WeightSpec::sources) {
        let values = random.values(source.shape.iter().product(), 1.0);
        tensors.insert(source.name, (source.shape, values));
    }
    tensors
}

fn converted(config: &Json, tensors: &NamedTensors) -> Option<TestModel> {
    let checkpoint = as_published(config, checkpoint(tensors), None).unwrap();
    let projector = towers::describe(config, None, Some(&checkpoint)).unwrap()?;
    let read = |spec: &WeightSpec| {
        let mut values = vec![0.0; spec.height() * spec.width()];
        spec.read(&checkpoint, 0..spec.height(), &mut values).unwrap();
        (spec.name.clone(), (spec.shape.clone(), values))
    };
    let mut tensors: NamedTensors = projector.description.specs.iter().map(read).collect();
    let (patch_matrix, shape) = projector.patch_shape;
    tensors.get_mut(patch_matrix).unwrap().0 = shape;
    Some(TestModel { metadata: projector.description.metadata, tensors })
}

pub fn projector(name: &str) -> TestModel {
    converted(&tiny(name), &seeing(&tiny(name))).unwrap()
}

/// Each name takes the first of the changes whose start it has.
fn renamed(tensors: NamedTensors, changes: &[(&str, &str)]) -> NamedTensors {
    let rename = |name: String| {
        let changed = changes.iter().find_map(|(old, new)| Some(format!("{new}{}", name.strip_prefix(old)?)));
        changed.unwrap_or(name)
    };
    tensors.into_iter().map(|(name, tensor)| (rename(name), tensor)).collect()
}

#[test]
fn each_form_of_a_towers_names_gives_the_same_projector() {
    let published = ("model.", "language_model.model.");
    let in_memory = ("model.", "model.language_model.");
    let cases: [(&str, &[(&str, &str)]); 6] = [
        ("gemma3-vision", &[published]),
        ("gemma3-vision", &[published, ("vision_tower.vision_model.", "vision_tower.")]),
        (
            "gemma3-vision",
            &[in_memory, ("vision_tower.vision_model.", "model.vision_tower."), ("multi", "model.multi")],
        ),
        ("mistral3-vision", &[published]),
        ("mistral3-vision", &[in_memory, ("vision", "model.vision"), ("multi", "model.multi")]),
        (
            "gemma4-12b-vision",
            &[
                ("model.vision_embedder.", "model.embed_vision."),
                ("model.embed_vision.", "model.embed_vision.multimodal_embedder."),
            ],
        ),
    ];
    for (name, changes) in cases {
        let saved = converted(&tiny(name), &renamed(seeing(&tiny(name)), changes));
        assert!(saved == Some(projector(name)), "{name}: {changes:?}");
    }
}

#[test]
fn a_tower_of_another_kind_or_in_mlxs_layout_is_left_out() {
    let config = tiny("mistral3-vision");
    let other = merged(config.clone(), json!({ "vision_config": { "model_type": "clip_vision_model" } }));
    assert!(converted(&other, &seeing(&config)).is_none());
    let mut tensors = renamed(seeing(&config), &[("model.", "language_model.model.")]);
    tensors.get_mut("vision_tower.patch_conv.weight").unwrap().0 = vec![16, 2, 2, 3];
    assert!(converted(&config, &tensors).is_none());
}

#[test]
fn an_early_gemma3_projector_has_two_names_swapped() {
    let weights = |model: &TestModel| -> Vec<Vec<f32>> {
        let tower = towers::load(&model.file()).unwrap();
        tower.widest_step().weights().map(|weight| weight.decode()).collect()
    };
    let usual = projector("gemma3-vision");
    let swaps = [("v.blk.0.ffn_up", "v.blk.0.ffn_down"), ("v.blk.0.ffn_down", "v.blk.0.ffn_up")];
    let early = TestModel { tensors: renamed(usual.tensors.clone(), &swaps), ..usual.clone() };
    assert!(early != usual && weights(&early) == weights(&usual));
}
