//! What holds for all the families alike.

use hf2q_graph::check::Random;
use hf2q_models::{Description, describe_checkpoint, describe_gguf};

use crate::harness::{TestModel, checkpoint, seeded};
use crate::tiny::VariantKind::{Decoder, Drafter, Encoder, Multimodal};
use crate::tiny::{names, tiny};

#[test]
fn a_converted_file_is_described_as_its_checkpoint_was() {
    let table = |description: &Description| {
        description
            .specs
            .iter()
            .map(|spec| (spec.name.clone(), spec.shape.clone(), spec.role, spec.layer))
            .collect::<Vec<_>>()
    };
    for name in names(&[Decoder, Multimodal, Encoder]) {
        let from_json = describe_checkpoint(&tiny(name), None, None).unwrap();
        let from_gguf = describe_gguf(&TestModel::of(&tiny(name)).file()).unwrap();
        assert_eq!(table(&from_json), table(&from_gguf), "{name}");
        assert_eq!(from_json.vocab_size, from_gguf.vocab_size, "{name}");
        // The file itself gives these two.
        let is_setting = |key: &&str| *key != "general.architecture" && !key.ends_with(".vocab_size");
        let keys = from_json.metadata.iter().chain(from_gguf.metadata.iter()).map(|(key, _)| key);
        for key in keys.filter(is_setting) {
            assert_eq!(from_json.metadata.get(key), from_gguf.metadata.get(key), "{name}: {key}");
        }
    }
}

#[test]
fn cutting_a_prompt_changes_no_logit() {
    for name in names(&[Decoder, Multimodal]) {
        let model = TestModel::of(&tiny(name));
        // The longest block of a compressed KV cache must fill, and be seen.
        let longest_block =
            model.load().unwrap().graph.kv_caches().iter().map(|cache| cache.stride).max().unwrap_or(1);
        let tokens = (longest_block + 1).max(21).next_multiple_of(7);
        let whole = model.logits(&[tokens]);
        assert!(whole.iter().all(|x| x.is_finite()) && whole.iter().any(|x| x.abs() > 0.5), "{name}");
        for chunk in [1, 7] {
            assert!(model.logits(&vec![chunk; tokens / chunk]) == whole, "{name}, in chunks of {chunk}");
        }
    }
}

#[test]
fn every_tensor_of_the_layers_reaches_the_graph() {
    for name in names(&[Decoder, Multimodal, Encoder]) {
        let model = TestModel::of(&tiny(name));
        let loaded = model.load().unwrap();
        let graph = loaded.graph.with_taps(&[]);
        let after_pooling = loaded.after_pooling.iter().flat_map(|graph| graph.weights());
        let on_disk = graph.nodes().iter().filter_map(|node| match &node.op {
            hf2q_graph::Op::Ngrams { table, .. } => Some(table),
            _ => None,
        });
        let used: Vec<_> =
            graph.weights().chain(on_disk).chain(after_pooling).map(|weight| weight.name()).collect();
        let draft_block = format!("blk.{}.", tiny(name)["num_hidden_layers"]);
        let is_draft = |tensor: &str| tensor.starts_with(&draft_block);
        // These become plain numbers in the graph.
        let is_folded = |tensor: &str| tensor.starts_with("rope_f") || tensor.contains("layer_output_scale");
        for tensor in model.tensors.keys().filter(|tensor| !is_folded(tensor)) {
            assert_eq!(used.contains(&tensor.as_str()), !is_draft(tensor), "{name}: {tensor}");
        }
    }
}

#[test]
fn any_range_of_rows_reads_as_it_does_in_the_whole() {
    let mut random = Random::new(1);
    for name in names(&[Decoder, Multimodal, Encoder, Drafter]) {
        let checkpoint = checkpoint(&seeded(&tiny(name)));
        for spec in describe_checkpoint(&tiny(name), None, Some(&checkpoint)).unwrap().specs {
            let height = spec.height();
            let width = spec.width();
            let mut whole = vec![0.0; height * width];
            spec.read(&checkpoint, 0..height, &mut whole).unwrap();
            let start = random.below(height);
            let rows = start..start + 1 + random.below(height - start);
            let wanted = &whole[rows.start * width..rows.end * width];

            spec.release(&checkpoint, rows.clone());
            let mut part = vec![0.0; wanted.len()];
            spec.read(&checkpoint, rows.clone(), &mut part).unwrap();
            assert_eq!(part, wanted, "{name}: {} {rows:?}", spec.name);
            if spec.has_blocks(&checkpoint) {
                let mut blocks = vec![0; 4 * wanted.len()];
                spec.read_blocks(&checkpoint, rows, &mut blocks).unwrap();
                assert!(wanted.iter().flat_map(|x| x.to_le_bytes()).eq(blocks), "{name}: {}", spec.name);
            }
        }
    }
}

#[test]
fn sliding_layers_keep_only_their_window_and_borrowing_layers_nothing() {
    let windows = |name| {
        let graph = TestModel::of(&tiny(name)).load().unwrap().graph;
        graph.kv_caches().iter().map(|cache| (cache.window, cache.stride)).collect::<Vec<_>>()
    };
    assert_eq!(windows("gemma4-e"), [(Some(5), 1), (None, 1)]);
    let recent = (Some(5), 1);
    assert_eq!(windows("deepseek4"), [recent, recent, (None, 4), (None, 4), recent, (None, 128)]);
}
