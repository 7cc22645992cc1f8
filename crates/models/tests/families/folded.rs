//! Hadamard-folded files: they compute what the unfolded file does, and their keys are checked.

use hf2q_formats::gguf::Value;
use hf2q_graph::check::nmse;

use crate::harness::{TestModel, assert_refused};
use crate::tiny::tiny;

const RUN: usize = 4;
const MATRICES: [&str; 3] = ["blk.0.attn_q.weight", "blk.1.ffn_down.weight", "output.weight"];

fn key(name: &str) -> String {
    format!("prism.hadamard.{name}")
}

fn names(names: &[&str]) -> Value {
    names.iter().map(|name| name.to_string()).collect::<Vec<_>>().into()
}

fn sign(column: usize) -> i32 {
    if column.is_multiple_of(3) { -1 } else { 1 }
}

fn folded(mut model: TestModel) -> TestModel {
    for name in MATRICES {
        let (shape, values) = model.tensors.get_mut(name).unwrap();
        for (nth, run) in values.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
            let [a, b, c, d] =
                std::array::from_fn(|at| run[at] * sign((nth * RUN + at) % shape[1]) as f32 / 2.0);
            *run = [a + b + c + d, a - b + c - d, a + b - c - d, a - b - c + d];
        }
    }
    let keys: [(&str, Value); 8] = [
        ("version", 1_u32.into()),
        ("block_size", (RUN as u32).into()),
        ("transform", "normalized-sylvester-walsh-hadamard".into()),
        ("axis", "input-last-dimension".into()),
        ("sign_mode", "explicit".into()),
        ("sign_widths", vec![12, 16].into()),
        ("sign_values", (0..12).chain(0..16).map(sign).collect::<Vec<_>>().into()),
        ("weight_names", names(&MATRICES)),
    ];
    keys.into_iter().fold(model, |model, (name, value)| model.with_key(&key(name), value))
}

#[test]
fn a_folded_file_computes_what_the_plain_one_does() {
    let plain = TestModel::of(&tiny("llama"));
    assert!(nmse(&folded(plain.clone()).logits(&[9]), &plain.logits(&[9])) < 1e-10);
}

#[test]
fn a_folding_that_cannot_be_obeyed_is_refused_by_its_key() {
    let model = folded(TestModel::of(&tiny("llama")));
    let cases: [(&str, Value); 11] = [
        ("version", 3_u32.into()),
        ("block_size", 3_u32.into()),
        ("block_size", 8_u32.into()),
        ("transform", "dct".into()),
        ("sign_mode", "random".into()),
        ("sign_widths", vec![28].into()),
        ("sign_values", vec![2; 28].into()),
        ("sign_values", vec![1; 27].into()),
        ("weight_names", names(&["blk.0.attn_norm.weight"])),
        ("inverse_weight_names", names(&["output.weight"])),
        ("tied_output", true.into()),
    ];
    for (name, value) in cases {
        assert_refused(model.with_key(&key(name), value).load(), &key(name));
    }
    assert_refused(TestModel::of(&tiny("gemma4")).with_key(&key("version"), 1_u32).load(), &key("version"));
}
