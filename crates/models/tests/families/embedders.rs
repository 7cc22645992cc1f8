//! Models that pool: decoders saved with no head, and sentence-transformers' settings.

use hf2q_models::{ChatEnding, Embedding, Error, FAMILIES, Pooling};
use serde_json::{Value as Json, json};

use crate::harness::{NamedTensors, TestModel, assert_refused, checkpoint, seeded};
use crate::tiny::{decoders, merged, tiny};

const PROMPT: &[usize] = &[9];
const MODEL: &str = "config_sentence_transformers.json";
const TRANSFORMER: &str = "sentence_bert_config.json";
const POOLING: &str = "1_Pooling/config.json";

fn modules(kinds: &[&str]) -> (&'static str, Json) {
    let module = |(nth, kind): (usize, &&str)| {
        let path = if nth == 0 { String::new() } else { format!("{nth}_{kind}") };
        json!({ "path": path, "type": format!("sentence_transformers.models.{kind}") })
    };
    ("modules.json", kinds.iter().enumerate().map(module).collect())
}

/// A later file replaces one of the usual two.
fn embedder(name: &str, files: &[(&str, Json)]) -> Result<TestModel, Error> {
    let usual = [modules(&["Transformer", "Pooling"]), (POOLING, json!({ "pooling_mode": "mean" }))];
    TestModel::with_files(&tiny(name), checkpoint(&seeded(&tiny(name))), &[&usual, files].concat(), None)
}

/// Such as `LlamaModel`.
fn headless_class(name: &str) -> String {
    let mut classes = FAMILIES.iter().flat_map(|family| family.classes);
    let class = classes.find(|class| tiny(name)["model_type"] == class.model_type).unwrap();
    format!("{}Model", class.name.split_once("For").unwrap().0)
}

#[test]
fn every_decoder_saved_with_no_head_gives_its_last_states() {
    // Each case is a variant, a class with no head, and the prefix of its tensors.
    let mut cases: Vec<_> = decoders().into_iter().map(|name| (name, headless_class(name), "")).collect();
    let further = [
        ("qwen3-vl", "Qwen3VLModel", "language_model."),
        ("qwen35", "Qwen3_5TextModel", ""),
        ("qwen35-moe", "Qwen3_5MoeModel", "language_model."),
        ("gemma4", "Gemma4TextModel", ""),
        ("gemma4-e", "Gemma4Model", "language_model."),
    ];
    cases.extend(further.map(|(name, class, prefix)| (name, class.to_owned(), prefix)));
    for (name, class, prefix) in cases {
        // With the identity as its head, a model's logits are its last states.
        let mut config = merged(tiny(name), json!({ "vocab_size": 16, "tie_word_embeddings": false }));
        let given = config.clone();
        for (setting, neutral) in
            [("final_logit_softcapping", 0), ("logits_scaling", 1), ("output_multiplier", 1)]
        {
            config[setting] = neutral.into();
        }
        let mut tensors = seeded(&config);
        let head = tensors.keys().find(|name| name.ends_with("head.weight")).unwrap().clone();
        tensors.get_mut(&head).unwrap().1 = (0..256).map(|index| f32::from(index % 17 == 0)).collect();
        let whole = TestModel::from(&config, &tensors).unwrap();

        tensors.remove(&head);
        let renamed = |(name, tensor): (String, _)| (name.replacen("model.", prefix, 1), tensor);
        let tensors: NamedTensors = tensors.into_iter().map(renamed).collect();
        let config = merged(given, json!({ "architectures": [class] }));
        let files = [modules(&["Transformer", "Pooling"]), (POOLING, json!({ "pooling_mode": "lasttoken" }))];
        let headless = TestModel::with_files(&config, checkpoint(&tensors), &files, None).unwrap();
        assert_eq!(headless.load().unwrap().pooling, Some(Pooling::Last), "{class}");
        assert_eq!(headless.logits(PROMPT), whole.logits(PROMPT), "{class}");
    }
}

#[test]
fn with_no_head_and_no_modules_only_a_tied_model_generates() {
    for (tied, pooling) in [(true, None), (false, Some(Pooling::Mean))] {
        let config =
            merged(tiny("llama"), json!({ "architectures": ["LlamaModel"], "tie_word_embeddings": tied }));
        assert_eq!(TestModel::of(&config).load().unwrap().pooling, pooling);
    }
}

#[test]
fn pooling_is_read_in_each_of_its_spellings() {
    let cases = [
        (json!({ "pooling_mode": "cls" }), Pooling::First),
        (json!({ "pooling_mode": ["lasttoken"], "pooling_mode_cls_token": true }), Pooling::Last),
        (json!({ "pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false }), Pooling::First),
        (json!({ "word_embedding_dimension": 16 }), Pooling::Mean),
    ];
    for (settings, pooling) in cases {
        assert_eq!(embedder("bert", &[(POOLING, settings)]).unwrap().load().unwrap().pooling, Some(pooling));
    }
}

#[test]
fn sentence_transformers_settings_survive_conversion() {
    let prompts = json!({ "prompts": { "query": "find: ", "other": "x" }, "default_prompt_name": "query" });
    let prompted = Embedding { prompt: "find: ".into(), ..Embedding::default() };
    let dot = (MODEL, json!({ "similarity_fn_name": "dot" }));
    let message = json!({ "modality_config": { "text": {}, "message": {} } });
    let opening = json!({ "processing_kwargs": { "chat_template": { "add_generation_prompt": true } } });
    let plain = Embedding::default;
    let cases = [
        (vec![(MODEL, json!({ "prompts": { "query": "find: " }, "default_prompt_name": null }))], plain()),
        (vec![(MODEL, prompts.clone())], prompted.clone()),
        (
            vec![(MODEL, prompts), (POOLING, json!({ "include_prompt": false }))],
            Embedding { skips_prompt: true, ..prompted },
        ),
        (vec![(MODEL, json!({ "truncate_dim": 8 }))], Embedding { dimensions: Some(8), ..plain() }),
        (vec![dot.clone()], Embedding { keeps_length: true, ..plain() }),
        (vec![dot, modules(&["Transformer", "Pooling", "Normalize"])], plain()),
        (vec![(TRANSFORMER, json!({ "max_seq_length": 99 }))], Embedding { max_tokens: Some(99), ..plain() }),
        (
            vec![("tokenizer_config.json", json!({ "model_max_length": 99 }))],
            Embedding { max_tokens: Some(99), ..plain() },
        ),
        (vec![(TRANSFORMER, json!({ "max_seq_length": 8192 }))], plain()),
        (vec![(TRANSFORMER, message.clone())], Embedding { chat: Some(ChatEnding::AfterMessage), ..plain() }),
        (
            vec![(TRANSFORMER, merged(message, opening))],
            Embedding { chat: Some(ChatEnding::AfterGenerationPrompt), ..plain() },
        ),
    ];
    for (files, wanted) in cases {
        assert_eq!(embedder("qwen3", &files).unwrap().load().unwrap().embedding, wanted, "{files:?}");
    }
}

#[test]
fn what_sentence_transformers_would_do_otherwise_is_refused_by_name() {
    let own_module = json!([{ "path": "", "type": "custom_st.Transformer" }]);
    let cases = [
        (modules(&["Transformer", "Pooling", "Normalize", "Dense"]), "Dense"),
        (modules(&["Transformer", "Pooling", "LayerNorm"]), "LayerNorm"),
        (("modules.json", own_module), "custom_st.Transformer"),
        ((POOLING, json!({ "pooling_mode": ["mean", "max"] })), "max"),
        ((POOLING, json!({ "pooling_mode_weightedmean_tokens": true })), "weightedmean"),
        ((MODEL, json!({ "default_prompt_name": "absent" })), "`default_prompt_name`"),
        ((MODEL, json!({ "truncate_dim": 0 })), "`truncate_dim`"),
        ((TRANSFORMER, json!({ "transformer_task": "fill-mask" })), "`transformer_task`"),
        ((TRANSFORMER, json!({ "config_args": { "is_causal": false } })), "`config_args`"),
        (
            (TRANSFORMER, json!({ "processing_kwargs": { "text": { "add_special_tokens": false } } })),
            "add_special",
        ),
    ];
    for (file, words) in cases {
        assert_refused(embedder("bert", &[file]), words);
    }
}

#[test]
fn a_cross_encoder_applies_the_activation_that_its_files_name() {
    const SIGMOID: &str = "torch.nn.modules.activation.Sigmoid";
    const IDENTITY: &str = "torch.nn.modules.linear.Identity";
    let scores = |changes: Json, saved: Json| {
        let config = merged(tiny("cross-encoder"), changes);
        let files = [modules(&["Transformer"]), (MODEL, json!({ "activation_fn": saved }))];
        let tensors = checkpoint(&seeded(&tiny("cross-encoder")));
        TestModel::with_files(&config, tensors, &files, None).map(|model| model.logits(PROMPT)[0])
    };
    let logit = scores(json!({}), Json::Null).unwrap();
    let cases = [
        (json!({ "sbert_ce_default_activation_function": SIGMOID }), Json::Null),
        (json!({ "sentence_transformers": { "activation_fn": SIGMOID } }), Json::Null),
        (json!({ "sbert_ce_default_activation_function": IDENTITY }), json!(SIGMOID)),
    ];
    for (changes, saved) in cases {
        assert!((scores(changes, saved).unwrap() - 1.0 / (1.0 + (-logit).exp())).abs() < 1e-6);
    }
    assert_eq!(scores(json!({}), json!(IDENTITY)).unwrap(), logit);
    assert_refused(scores(json!({}), json!("torch.nn.Softplus")), "Softplus");
}

#[test]
fn a_cross_encoder_that_lost_its_pooler_is_refused() {
    let mut model = TestModel::of(&tiny("cross-encoder"));
    model.tensors.retain(|name, _| name != "cls.weight" && name != "cls.bias");
    assert_refused(model.load(), "original checkpoint");
}

#[test]
fn qwen3_reranker_scores_by_the_probability_of_yes_against_no() {
    let files = [
        ("README.md", json!("# Qwen3-Reranker-0.6B")),
        ("tokenizer.json", json!({ "model": { "vocab": { "yes": 7, "no": 3 } } })),
        (MODEL, json!({ "default_prompt_name": "code", "prompts": { "code": "Find the function" } })),
    ];
    for tied in [false, true] {
        let config = merged(tiny("qwen3"), json!({ "tie_word_embeddings": tied }));
        let reranker = TestModel::with_files(&config, checkpoint(&seeded(&config)), &files, None).unwrap();
        let logits = TestModel::of(&config).logits(PROMPT);
        let scores = reranker.logits(PROMPT);
        assert_eq!(20 * scores.len(), logits.len());
        for (score, row) in scores.iter().zip(logits.chunks(20)) {
            assert!((score - row[7].exp() / (row[7].exp() + row[3].exp())).abs() < 1e-6);
        }
        let [before, ..] = reranker.load().unwrap().embedding.pair_frame.unwrap();
        assert!(before.ends_with("<Instruct>: Find the function\n<Query>: "), "{before}");
        assert_refused(reranker.with_key("tokenizer.chat_template.rerank", "{query}").load(), "`{document}`");
    }
}
