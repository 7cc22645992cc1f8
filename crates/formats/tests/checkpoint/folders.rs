//! Which files are read, the plain types, and views.

use hf2q_formats::checkpoint::{Needed, View};
use hf2q_quant::BlockType;

use super::*;

fn shard(name: &str) -> Vec<u8> {
    safetensors(&[floats(name, &[1], &[1.0])])
}

#[test]
fn every_file_of_an_index_is_read_and_an_absent_one_is_named() {
    let index = json!({"weight_map": {"a": "model-1.safetensors", "b": "extra/mtp.safetensors"}});
    let stale = safetensors(&[floats("a", &[1], &[1.0]), floats("b", &[1], &[9.0])]);
    let folder =
        Folder::default().with_json("model.safetensors.index.json", index).with("model-1.safetensors", stale);
    folder.is_refused("extra/mtp.safetensors is missing");
    let needed = Needed::of(&folder.clone().with_json("hf_quant_config.json", json!({}))).unwrap();
    assert_eq!(needed.small, ["model.safetensors.index.json", "hf_quant_config.json"]);
    assert_eq!(needed.shards, ["extra/mtp.safetensors", "model-1.safetensors"]);

    let checkpoint = folder.clone().with("extra/mtp.safetensors", shard("b")).checkpoint().unwrap();
    let a = &checkpoint.tensors()["a"];
    let b = &checkpoint.tensors()["b"];
    assert_eq!((values(b), b.order, a.order, a.position().0), (vec![1.0], 0, 1, 1));
    let outside = json!({"weight_map": {"a": "../model.safetensors"}});
    folder.with_json("model.safetensors.index.json", outside).is_refused("outside its folder");
}

#[test]
fn shards_without_an_index_must_be_a_whole_series() {
    let series = |numbers: &[usize], count: usize| {
        numbers.iter().fold(Folder::default().with("consolidated.safetensors", vec![]), |folder, number| {
            folder.with(&format!("model-{number:05}-of-{count:05}.safetensors"), shard(&number.to_string()))
        })
    };
    assert_eq!(names(&series(&[1, 2, 3], 3).checkpoint().unwrap()), ["1", "2", "3"]);
    assert_eq!(names(&series(&[0, 1], 2).checkpoint().unwrap()), ["0", "1"]);
    for (numbers, absent) in [([2, 3], 1), ([1, 3], 2), ([1, 2], 3)] {
        series(&numbers, 3).is_refused(&format!("model-0000{absent}-of-00003.safetensors is missing"));
    }
    series(&[1], 1).with("model.fp16.safetensors", shard("1")).is_refused("`1` is in both");
    series(&[], 1).is_refused("Download the checkpoint's weights");
}

#[test]
fn safetensors_win_over_pickles_and_a_model_over_an_adapter() {
    let needed = |names: &[&str]| {
        let needed =
            Needed::of(&names.iter().fold(Folder::default(), |folder, name| folder.with(name, vec![])));
        needed.map(|needed| (needed.shards.concat(), needed.is_adapter)).unwrap()
    };
    let all = [
        "model.safetensors",
        "pytorch_model.bin",
        "adapter_model.safetensors",
        "adapter_model.bin",
        "adapter_config.json",
    ];
    for first in 0..4 {
        assert_eq!(needed(&all[first..]), (all[first].into(), first >= 2));
    }
}

#[test]
fn every_plain_type_is_read() {
    let cases: [(&str, Vec<u8>, &[f32]); 8] = [
        ("F64", (-0.25_f64).to_le_bytes().into(), &[-0.25]),
        ("I64", (-3_i64).to_le_bytes().into(), &[-3.0]),
        ("I32", (-70_000_i32).to_le_bytes().into(), &[-70_000.0]),
        ("U8", vec![255], &[255.0]),
        ("I8", vec![255], &[-1.0]),
        ("F8_E4M3", vec![0x38, 0x7e, 0x81, 0x08], &[1.0, 448.0, -1.0 / 512.0, 1.0 / 64.0]),
        ("F8_E5M2", vec![0x3c, 0xfb], &[1.0, -57_344.0]),
        ("F8_E8M0", vec![127, 130, 0], &[1.0, 8.0, f32::MIN_POSITIVE / 2.0]),
    ];
    for (ty, bytes, wanted) in cases {
        let checkpoint = Folder::of(&[stored("x", ty, &[wanted.len()], bytes)]).checkpoint().unwrap();
        assert_eq!(values(&checkpoint.tensors()["x"]), wanted, "{ty}");
    }
    Folder::of(&[stored("x", "C64", &[1], vec![0; 8])]).is_refused("`x` has type C64");
}

#[test]
fn the_half_type_is_the_first_matrix_s() {
    let half = |name: &str, ty, shape: &[usize]| stored(name, ty, shape, vec![0; 2]);
    let tensors = [half("c", "F16", &[1, 1]), half("b", "BF16", &[1, 1]), half("a", "F16", &[1])];
    assert_eq!(Folder::of(&tensors).checkpoint().unwrap().half_type(), Some(BlockType::BF16));
    assert_eq!(Folder::of(&tensors[2..]).checkpoint().unwrap().half_type(), None);
}

#[test]
fn a_safetensors_file_cut_anywhere_is_refused() {
    let bytes = shard("a");
    for end in 0..bytes.len() {
        Folder::default().with("model.safetensors", bytes[..end].into()).is_refused("may be cut short");
    }
    Folder::default().with("model.safetensors", vec![0xff; 64]).is_refused("the length of a header");
}

#[test]
fn views_cut_join_and_shift() {
    let folder = Folder::of(&[floats("a", &[2, 2], &[1.0, 2.0, 3.0, 4.0]), floats("b", &[2], &[5.0, 6.0])]);
    let view = |shape: &[usize], parts: &[(&str, Range<usize>)], add| {
        let parts = parts.iter().map(|(name, range)| ((*name).into(), range.clone())).collect();
        folder.checkpoint().unwrap().rearranged(vec![View {
            name: "v".into(),
            shape: shape.into(),
            parts,
            add,
        }])
    };
    let joined = view(&[2, 2], &[("b", 0..2), ("a", 2..4)], 0.0).unwrap();
    let tensor = &joined.tensors()["v"];
    let mut middle = [0.0; 2];
    tensor.read(1, &mut middle).unwrap();
    assert_eq!((names(&joined), middle), (vec!["v"], [6.0, 3.0]));
    let mut bytes = vec![0; 8];
    tensor.read_blocks(1..3, &mut bytes).unwrap();
    assert_eq!(bytes, floats("", &[], &middle).3);

    let shifted = view(&[4], &[("a", 0..4)], -1.0).unwrap();
    assert_eq!(values(&shifted.tensors()["v"]), [0.0, 1.0, 2.0, 3.0]);
    assert_eq!(shifted.tensors()["v"].exact_type(), None);
    for parts in [("a", 0..3), ("a", 1..5), ("c", 0..4)] {
        assert!(view(&[4], &[parts], 0.0).unwrap_err().to_string().contains("do not make up `v`"));
    }
}

#[test]
fn the_wrappers_of_training_leave_a_tensors_name() {
    const OWN: &str = "model.layers.0.q_proj.weight";
    let cases = [
        ("_orig_mod.model.layers.0.q_proj.weight", OWN),
        ("module._orig_mod.model.layers.0._orig_mod.q_proj.weight", OWN),
        ("model.layers.0._fsdp_wrapped_module._checkpoint_wrapped_module.q_proj.weight", OWN),
        ("base_model.model.model.layers.0.q_proj.base_layer.weight", OWN),
        ("pretrained_model.model.layers.0.q_proj.weight", OWN),
        ("_forward_module.model.model.layers.0.q_proj.weight", OWN),
        ("model.lm_head.weight", "lm_head.weight"),
        ("0.auto_model.embeddings.word_embeddings.weight", "embeddings.word_embeddings.weight"),
        ("model.language_model.language_model.norm.weight", "model.language_model.norm.weight"),
        ("model.layers.0.0.module.weight", "model.layers.0.0.module.weight"),
    ];
    for (saved, own) in cases {
        assert_eq!(
            names(&Folder::of(&[floats(saved, &[1], &[1.0])]).checkpoint().unwrap()),
            [own],
            "{saved}"
        );
    }
    Folder::of(&["a.weight", "module.a.weight"].map(|name| floats(name, &[1], &[1.0])))
        .is_refused("`a.weight` twice");
}

#[test]
fn a_checkpoint_whose_matrices_are_rotated_is_refused() {
    let folder = Folder::of(&[floats("a.weight", &[1], &[1.0])]);
    folder.with_json("hadamard_packing.json", json!({})).is_refused("hadamard_packing.json");
}
