//! LoRA adapters, against sums worked by hand.

use hf2q_formats::checkpoint::Adapter;

use super::*;

const LAYER: &str = "model.layers.0.q_proj";
const EMBEDDING: &str = "model.embed_tokens";

fn base() -> Vec<Stored> {
    [LAYER, EMBEDDING]
        .map(|module| floats(&format!("{module}.weight"), &[2, 2], &[1.0, 2.0, 3.0, 4.0]))
        .into()
}

/// Four ranks, whose product `B · A` is `[[2, 0], [4, 0]]`.
fn lora(module: &str, [a, b]: [&str; 2]) -> Vec<Stored> {
    vec![
        floats(&format!("{module}.{a}"), &[4, 2], &[1.0, 0.0, 1.0, 0.0, 0.0, 0.0, 0.0, 0.0]),
        floats(&format!("{module}.{b}"), &[2, 4], &[1.0, 1.0, 0.0, 0.0, 4.0, 0.0, 0.0, 0.0]),
    ]
}

fn linear(module: &str) -> Vec<Stored> {
    lora(module, ["lora_A.weight", "lora_B.weight"])
}

fn open(config: Json, mut tensors: Vec<Stored>) -> Result<Adapter, Error> {
    for tensor in &mut tensors {
        tensor.0.insert_str(0, "base_model.model.");
    }
    let folder = Folder::default().with("adapter_model.safetensors", safetensors(&tensors));
    Adapter::open_from(&folder.with_json("adapter_config.json", config))
}

fn merged(base: &[Stored], config: Json, tensors: Vec<Stored>) -> Result<Checkpoint, Error> {
    Folder::of(base).checkpoint()?.with_adapter(&open(config, tensors)?)
}

fn weight(checkpoint: &Checkpoint, module: &str) -> Vec<f32> {
    values(&checkpoint.tensors()[&format!("{module}.weight")])
}

#[test]
fn each_setting_scales_the_update() {
    let cases = [
        (json!({"lora_alpha": 4, "alpha_pattern": null}), [3.0, 2.0, 7.0, 4.0]),
        (json!({"lora_alpha": 4, "use_rslora": true}), [5.0, 2.0, 11.0, 4.0]),
        (json!({"lora_alpha": 4, "fan_in_fan_out": true}), [3.0, 6.0, 3.0, 4.0]),
        (json!({"alpha_pattern": {"proj": 1, "0.q_proj": 2, "q_proj": 3}}), [2.0, 2.0, 5.0, 4.0]),
        (json!({"alpha_pattern": {"^q_proj": 1, r"layers\.\d+\.(k|q)_proj": 2}}), [2.0, 2.0, 5.0, 4.0]),
    ];
    for (config, wanted) in cases {
        let checkpoint = merged(&base(), config.clone(), linear(LAYER)).unwrap();
        assert_eq!((weight(&checkpoint, LAYER), names(&checkpoint).len()), (wanted.into(), 2), "{config}");
    }
}

#[test]
fn dora_gives_each_row_its_length() {
    let base = [floats(&format!("{LAYER}.weight"), &[2, 2], &[1.0, 4.0, -4.0, 2.0])];
    let tensors =
        [linear(LAYER), vec![floats(&format!("{LAYER}.lora_magnitude_vector"), &[2], &[10.0, 1.0])]];
    let checkpoint = merged(&base, json!({"lora_alpha": 4, "use_dora": true}), tensors.concat()).unwrap();
    assert_eq!(weight(&checkpoint, LAYER), [6.0, 8.0, 0.0, 1.0]);
}

#[test]
fn the_sum_has_the_base_s_type_and_name() {
    let wrapped = "model.language_model.layers.0.q_proj";
    let base = [stored(&format!("{wrapped}.weight"), "BF16", &[2, 2], [0x00, 0x44].repeat(4))];
    let checkpoint = merged(&base, json!({"lora_alpha": 3}), linear(LAYER)).unwrap();
    assert_eq!(weight(&checkpoint, wrapped), [512.0, 512.0, 516.0, 512.0]);
    assert_eq!(checkpoint.tensors().values().next().unwrap().exact_type(), None);
}

#[test]
fn a_tied_head_parts_from_an_embedding_that_was_trained_alone() {
    let old = [1.0, 2.0, 3.0, 4.0];
    let new = [5.0, 6.0, 7.0, 8.0, 9.0, 0.0];
    let copies = [EMBEDDING, "lm_head"].map(|module| floats(&format!("{module}.weight"), &[3, 2], &new));
    assert_eq!(open(json!({}), copies.to_vec()).unwrap().vocab_size(), Some(3));
    let resized = merged(&base(), json!({}), copies.to_vec()).unwrap();
    assert_eq!((weight(&resized, EMBEDDING), names(&resized).len()), (new.into(), 2));

    let embedding = lora(EMBEDDING, ["lora_embedding_A", "lora_embedding_B"]);
    let saved = vec![floats(&format!("{EMBEDDING}.weight"), &[2, 2], &new[..4])];
    let cases: [(Json, _, [&[f32]; 2]); 3] = [
        (json!({"modules_to_save": ["embed_tokens"]}), saved, [&new[..4], &old]),
        (json!({"lora_alpha": 4}), embedding, [&[3.0, 6.0, 3.0, 4.0], &old]),
        (json!({"lora_alpha": 4}), linear("lm_head"), [&old, &[3.0, 2.0, 7.0, 4.0]]),
    ];
    for (config, tensors, wanted) in cases {
        let checkpoint = merged(&base(), config, tensors).unwrap();
        assert_eq!([EMBEDDING, "lm_head"].map(|module| weight(&checkpoint, module)), wanted);
    }
}

#[test]
fn what_cannot_be_merged_is_named() {
    let wide = vec![floats(&format!("{LAYER}.weight"), &[3, 2], &[0.0; 6])];
    let mut misfit = linear(LAYER);
    misfit[0].2 = vec![2, 4];
    let cases = [
        (json!({"peft_type": "IA3"}), linear(LAYER), "`peft_type: ia3`"),
        (json!({"init_lora_weights": "pissa_niter_4"}), linear(LAYER), "pissa_niter_4"),
        (json!({"target_parameters": ["experts"]}), linear(LAYER), "`target_parameters`"),
        (json!({"alpha_pattern": {"(": 1}}), linear(LAYER), "\"(\" in `alpha_pattern`"),
        (json!({}), lora(LAYER, ["lora_A.weight", "lora_E"]), "q_proj.lora_E`"),
        (json!({}), linear(LAYER)[..1].into(), "lacks `lora_A` or `lora_B`"),
        (
            json!({"base_model_name_or_path": "a/b"}),
            linear("k"),
            "`k.weight`. Use the base that it was trained on, a/b",
        ),
        (json!({}), misfit, "[2, 4] and [2, 4], but the base's is [2, 2]"),
        (json!({}), wide, "is [3, 2], but [2, 2] in the base"),
        (json!({}), vec![], "no tensors"),
    ];
    for (config, tensors, words) in cases {
        let message = merged(&base(), config, tensors).expect_err(words).to_string();
        assert!(message.contains(words), "{message:?} lacks {words:?}");
    }
}

/// `lora_a` and `lora_b` of a linear layer, whose product is `[[2, 0], [4, 0]]` as well.
fn mlx_lora(module: &str) -> Vec<Stored> {
    vec![
        floats(&format!("{module}.lora_a"), &[2, 1], &[2.0, 0.0]),
        floats(&format!("{module}.lora_b"), &[1, 2], &[1.0, 2.0]),
    ]
}

fn mlx_merged(base: &[Stored], kind: &str, tensors: &[Stored]) -> Result<Checkpoint, Error> {
    let config =
        json!({"model": "a/b", "fine_tune_type": kind, "lora_parameters": {"rank": 1, "scale": 0.5}});
    let folder = Folder::default().with("adapters.safetensors", safetensors(tensors));
    let adapter = Adapter::open_from(&folder.with_json("adapter_config.json", config))?;
    assert_eq!(adapter.base(), Some("a/b"));
    Folder::of(base).checkpoint()?.with_adapter(&adapter)
}

#[test]
fn mlx_lms_adapters_are_merged_as_it_fuses_them() {
    let lengths = floats(&format!("{LAYER}.m"), &[2], &[2.0, 41_f32.sqrt()]);
    let whole = floats(&format!("{LAYER}.weight"), &[2, 2], &[5.0, 6.0, 7.0, 8.0]);
    let root = 2_f32.sqrt();
    let cases = [
        ("lora", mlx_lora(LAYER), LAYER, [2.0, 2.0, 5.0, 4.0]),
        ("lora", mlx_lora(EMBEDDING), EMBEDDING, [2.0, 4.0, 3.0, 4.0]),
        ("dora", [mlx_lora(LAYER), vec![lengths]].concat(), LAYER, [root, root, 5.0, 4.0]),
        ("full", vec![whole], LAYER, [5.0, 6.0, 7.0, 8.0]),
    ];
    for (kind, tensors, module, wanted) in cases {
        let checkpoint = mlx_merged(&base(), kind, &tensors).unwrap();
        assert_eq!(
            (weight(&checkpoint, module), names(&checkpoint).len()),
            (wanted.into(), 2),
            "{kind} on {module}"
        );
    }
}

#[test]
fn what_cannot_be_merged_of_mlx_lms_is_named() {
    let one = |name: &str, shape: &[usize]| vec![floats(name, shape, &vec![0.0; shape.iter().product()])];
    let stack = [one("x.lora_a", &[2, 1, 2]), one("x.lora_b", &[2, 2, 1])].concat();
    let wide = [one(&format!("{LAYER}.lora_a"), &[3, 1]), one(&format!("{LAYER}.lora_b"), &[1, 2])].concat();
    let cases = [
        ("ia3", mlx_lora(LAYER), "`fine_tune_type` is \"ia3\""),
        ("lora", mlx_lora(LAYER)[..1].into(), "lacks `lora_a` or `lora_b`"),
        ("lora", mlx_lora("k"), "no tensor `k.weight`. Use the base that it was trained on, a/b"),
        ("lora", one("x.A", &[2, 1]), "tensor `x.A`"),
        ("lora", wide, "is [2, 3], but the base's is [2, 2]"),
        ("lora", stack, "no experts `x`"),
        ("lora", vec![], "no tensors"),
        ("full", one(&format!("{LAYER}.scales"), &[2, 1]), "a part of a quantized matrix"),
        ("full", one(&format!("{LAYER}.weight"), &[1, 2]), "is [1, 2], but [2, 2] in the base"),
    ];
    for (kind, tensors, words) in cases {
        let message = mlx_merged(&base(), kind, &tensors).expect_err(words).to_string();
        assert!(message.contains(words), "{message:?} lacks {words:?}");
    }
}

proptest! {
    #![proptest_config(seeded(50))]

    #[test]
    fn any_range_of_any_size_is_the_plain_sum(rows in 1..6_usize, columns in 1..150_usize, rank in 1..5_usize, start in any::<prop::sample::Index>()) {
        let numbers = |len: usize, step: usize| (0..len).map(|index| (index * step % 17) as f32 - 8.0).collect::<Vec<_>>();
        let w = numbers(rows * columns, 3);
        let a = numbers(rank * columns, 5);
        let b = numbers(rows * rank, 7);
        let tensors = vec![floats("m.lora_A.weight", &[rank, columns], &a), floats("m.lora_B.weight", &[rows, rank], &b)];
        let checkpoint = merged(&[floats("m.weight", &[rows, columns], &w)], json!({"lora_alpha": rank}), tensors).unwrap();
        let sum = |at: usize| w[at] + (0..rank).map(|k| b[at / columns * rank + k] * a[k * columns + at % columns]).sum::<f32>();
        let wanted: Vec<_> = (start.index(w.len())..w.len()).map(sum).collect();
        let mut found = vec![0.0; wanted.len()];
        checkpoint.tensors()["m.weight"].read(w.len() - wanted.len(), &mut found).unwrap();
        prop_assert_eq!(found, wanted);
    }
}
