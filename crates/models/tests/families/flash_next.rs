//! What is Flash-Next's own: its n-gram table and its indexer.

use serde_json::json;

use crate::harness::{TestModel, assert_refused, seeded};
use crate::tiny::{merged, tiny};

const MODULE: &str = "model.layers.0.ple.ple_embedding";

#[test]
fn the_table_may_be_whole_or_in_shards_and_is_not_among_the_weights() {
    let config = tiny("flash-next");
    let model = TestModel::of(&config);
    let mut tensors = seeded(&config);
    tensors.retain(|name, _| !name.contains(".shard_"));
    let table = "per_layer_token_embd.weight";
    tensors.insert(format!("{MODULE}.ngram_embedding.weight"), model.tensors[table].clone());
    assert!(TestModel::from(&config, &tensors).unwrap() == model);
    assert!(model.load().unwrap().graph.weights().all(|weight| weight.name() != table));
}

#[test]
fn a_file_that_turns_the_indexer_off_differs_only_past_the_budget() {
    let model = TestModel::of(&tiny("flash-next"));
    let dense = model.with_key(&model.key("attention.compress_ratios"), vec![0; 3]);
    // The third block of four tokens ends with the twelfth, and two fit the budget.
    assert!(dense.logits(&[11]) == model.logits(&[11]));
    assert!(dense.logits(&[12]) != model.logits(&[12]));
}

#[test]
fn what_would_hash_or_index_wrongly_is_refused() {
    let config = tiny("flash-next");
    let mut tensors = seeded(&config);
    tensors.insert(format!("{MODULE}.layer_multipliers"), (vec![3], vec![3.0, 5.0, 7.0]));
    assert_refused(TestModel::from(&config, &tensors), "layer_multipliers");
    let settings = [
        ("ple_layer_ids", json!([3])),
        ("ngram_size", json!(1)),
        ("ple_embed_dim", json!(15)),
        ("indexer_compress_ratio", json!(3)),
        ("indexer_head_dim", json!(2)),
        ("output_gate_type", json!("silu")),
    ];
    for (name, value) in settings {
        assert_refused(TestModel::from(&merged(config.clone(), json!({ name: value })), &tensors), name);
    }
    let model = TestModel::of(&config);
    let sizes = model.key("ple.head_vocab_sizes");
    assert_refused(model.with_key(&sizes, vec![5_u64, 0, 11, 13]).load(), &sizes);
    assert_refused(model.with_key(&sizes, vec![5_u64, 7, 11, 1300]).load(), "per_layer_token_embd");
}
