use BlockType::*;
use serde_json::{Value as Json, json};

use super::*;

/// `changes` are made to a Llama of 16 layers with no shared key heads.
fn described(changes: Json) -> Description {
    let mut config = json!({
        "model_type": "llama", "num_hidden_layers": 16, "hidden_size": 256, "intermediate_size": 512,
        "num_attention_heads": 4, "num_key_value_heads": 4, "vocab_size": 8, "tie_word_embeddings": false,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let mut model = hf2q_models::describe_checkpoint(&config, None, None).unwrap();
    model.specs.sort_by(|a, b| (a.layer, &a.name).cmp(&(b.layer, &b.name)));
    model
}

fn type_of(model: &Description, recipe: Recipe, name: &str) -> Option<BlockType> {
    let index = model.specs.iter().position(|spec| spec.name == format!("{name}.weight")).expect(name);
    recipe.types(model).unwrap()[index]
}

/// `PRESET`, with `+` for an importance matrix, and then overrides.
fn check(model: &Description, cases: &[(&str, &str, &str, BlockType)]) {
    for (why, recipe, name, expected) in cases {
        let mut words = recipe.split(' ');
        let preset = words.next().unwrap();
        let overrides: Vec<Override> = words.map(|word| word.parse().unwrap()).collect();
        let has_imatrix = preset.ends_with('+');
        let recipe = Recipe {
            mix: None,
            preset: preset.trim_end_matches('+').parse().unwrap(),
            overrides: &overrides,
            has_imatrix,
        };
        assert_eq!(type_of(model, recipe, name), Some(*expected), "{why}");
    }
}

#[test]
fn dense_models_get_llama_quantizes_types() {
    let cases = [
        ("a plain matrix", "q4_k_m", "blk.0.attn_q", Q4K),
        ("the first eighth", "q4_k_m", "blk.1.ffn_down", Q6K),
        ("just after it", "q4_k_m", "blk.2.ffn_down", Q4K),
        ("every third layer", "q5_k_m", "blk.4.attn_v", Q6K),
        ("the last eighth", "q4_k_m", "blk.14.attn_v", Q6K),
        ("the first sixteenth", "q3_k_m", "blk.0.ffn_down", Q5K),
        ("just after it", "q3_k_m", "blk.1.ffn_down", Q4K),
        ("an imatrix allows offsets", "q4_0+", "blk.1.ffn_down", Q4_1),
        ("and without one there are none", "q4_0", "blk.1.ffn_down", Q4_0),
        ("an imatrix saves bits", "iq4_xs+", "blk.1.ffn_down", IQ4XS),
        ("that are spent without one", "iq4_xs", "blk.1.ffn_down", Q5K),
        ("the middle layers are narrowed", "iq3_xs+", "blk.13.ffn_up", IQ3XXS),
        ("and the last are not", "iq3_xs+", "blk.14.ffn_gate", IQ3S),
        ("the base is not the name", "iq2_s+", "blk.5.ffn_up", IQ2XS),
        ("the head", "q4_0", "output", Q6K),
        ("the head of a small preset", "iq1_s+", "output", Q5K),
        ("q8_0 is not narrowed", "q8_0", "output", Q8_0),
        ("an untied embedding", "q4_0", "token_embd", Q4_0),
        ("a ternary model's", "tq1_0", "token_embd", Q4K),
        ("no experts", "mxfp4_moe", "blk.3.ffn_up", Q8_0),
        ("the first match wins", "q4_0 ffn_d=q8_0 ffn=q5_0", "blk.3.ffn_down", Q8_0),
        ("any letter case, and look-ahead", r"q4_0 FFN_(?!up)=Q5_K", "blk.3.ffn_gate", Q5K),
        ("an overridden matrix is not counted", r"q4_k_m blk\.0\.ffn_down=f16", "blk.2.ffn_down", Q6K),
        ("floats take no overrides", "f16 ffn=q8_0", "blk.3.ffn_up", F16),
    ];
    check(&described(json!({})), &cases);
}

#[test]
fn the_models_shape_changes_the_types() {
    let seventy = |key_heads| described(json!({ "num_hidden_layers": 80, "num_key_value_heads": key_heads }));
    check(
        &seventy(2),
        &[("70B", "q4_k_m", "blk.10.attn_v", Q5K), ("not q4_0", "q4_0", "blk.10.attn_v", Q4_0)],
    );
    check(&seventy(4), &[("65B has no shared heads", "q4_k_m", "blk.10.attn_v", Q4K)]);
    check(&described(json!({ "num_key_value_heads": 1 })), &[("four to one", "q2_k", "blk.9.attn_v", Q4K)]);
    check(&described(json!({ "num_key_value_heads": 2 })), &[("two to one", "q2_k", "blk.9.attn_v", Q3K)]);
    check(&described(json!({ "tie_word_embeddings": true })), &[("the head", "q4_0", "token_embd", Q6K)]);
    check(&described(json!({ "hidden_size": 40 })), &[("no block fits", "q4_k_m", "blk.0.attn_q", F16)]);
}

#[test]
fn types_fall_back_where_their_blocks_do_not_divide_a_row() {
    let narrow = described(json!({ "hidden_size": 576 }));
    let fallbacks = [("q6_k", Q8_0), ("q5_k_m", Q5_1), ("q4_k_m", Q5_0), ("q2_k", Q4_0), ("iq2_xs+", IQ4NL)];
    check(&narrow, &fallbacks.map(|(preset, ty)| (preset, preset, "blk.0.attn_q", ty)));
    check(
        &narrow,
        &[("a narrow head", "iq2_xs+", "output", Q8_0), ("it fits", "q2_0", "blk.0.attn_q", Q2_0)],
    );
    assert!(matches!(
        Recipe::plain(Preset::Q1_0).types(&narrow),
        Err(RecipeError::NoFallback { columns: 576, .. })
    ));
}

#[test]
fn vectors_are_never_quantized_and_apex_needs_experts() {
    let dense = described(json!({}));
    let overrides = ["norm=q8_0".parse().unwrap()];
    for preset in [Preset::BF16, Preset::Q4KM, Preset::Copy] {
        assert_eq!(
            type_of(&dense, Recipe { overrides: &overrides, ..Recipe::plain(preset) }, "output_norm"),
            None
        );
    }
    assert!(matches!(Recipe::plain(Preset::ApexQuality).types(&dense), Err(RecipeError::NotAMixture { .. })));
}

#[test]
fn a_bad_override_is_explained() {
    let cases = [
        ("ffn", "needs a pattern"),
        ("=q8_0", "needs a pattern"),
        ("a=q4_k_m", "q4_k"),
        ("(=f16", "regular"),
        ("a=nvfp4", "none of"),
    ];
    for (text, words) in cases {
        let message = text.parse::<Override>().unwrap_err().to_string();
        assert!(message.contains(words), "{text}: {message}");
    }
}
