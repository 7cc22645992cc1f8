//! Checkpoints on which other converters have failed their users.

use hf2q_fixtures::VOCAB_SIZE;
use serde_json::{Value as Json, json};

use super::{log, logits, shaped, write};
use crate::{User, narrow};

const QWEN2_RULE: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GENERATE: &str = "generate m.gguf --device cpu --threads 1";

fn edit(user: &User, name: &str, change: impl FnOnce(&mut Json)) {
    let mut file = serde_json::from_slice(&user.read(name)).unwrap();
    change(&mut file);
    write(user, name, file);
}

#[test]
fn an_unknown_vocabulary_is_recognised_by_its_rules() {
    let user = User::with(&narrow(1));
    let split_by = |rule: &str| {
        edit(&user, "tiny/tokenizer.json", |tokenizer| {
            let split = json!({ "type": "Split", "pattern": { "Regex": rule }, "behavior": "Isolated", "invert": false });
            let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "use_regex": false });
            tokenizer["pre_tokenizer"] = json!({ "type": "Sequence", "pretokenizers": [split, bytes] });
        });
    };
    split_by(QWEN2_RULE);
    user.exits(0, "convert tiny -o m.gguf");
    assert_eq!(user.json("info m.gguf")["metadata"]["tokenizer.ggml.pre"], "qwen2");
    let reply = user.json(&format!("{GENERATE} --raw --max-tokens 1 --prompt the12"));
    assert_eq!(reply["prompt_tokens"], json!([b't', 259, b'1', b'2']));

    split_by("[aeiou]+");
    user.is_refused(1, "convert tiny -o other.gguf", "[aeiou]+");
}

#[test]
fn a_token_without_an_embedding_is_left_out() {
    let user = User::with(&narrow(1));
    edit(&user, "tiny/tokenizer.json", |tokenizer| {
        let added = json!({ "id": VOCAB_SIZE, "content": "<pad>", "special": true });
        tokenizer["added_tokens"].as_array_mut().unwrap().push(added);
    });
    assert!(log(&user, "convert tiny -o m.gguf").contains("leaving out the token `<pad>`"));
    user.exits(0, &format!("{GENERATE} --max-tokens 1 --prompt <pad>"));
}

#[test]
fn spare_rows_of_the_embedding_are_never_sampled() {
    let mut tiny = narrow(1);
    tiny.config["vocab_size"] = (VOCAB_SIZE + 64).into();
    let user = User::with(&tiny);
    user.exits(0, "convert tiny -o m.gguf");
    let sample = |seed| {
        user.json(&format!("{GENERATE} --prompt hi --temperature 2 --top-k 0 --top-p 1 --min-p 0 --max-tokens 60 --seed {seed}"))
    };
    let tokens: Vec<_> = (0..3).flat_map(|seed| sample(seed)["tokens"].as_array().unwrap().clone()).collect();
    assert!(
        tokens.len() > 60 && tokens.iter().all(|token| token.as_u64().unwrap() < VOCAB_SIZE as u64),
        "{tokens:?}"
    );
}

#[test]
fn the_tensors_decide_on_a_draft_layer_and_it_never_runs_as_a_last_one() {
    let with_drafts = |count: usize| {
        let narrow = json!({ "num_hidden_layers": 4, "hidden_size": 32, "intermediate_size": 32, "mtp_num_hidden_layers": count });
        shaped("qwen35", narrow)
    };
    let results = [(0, 1), (1, 0)].map(|(stored, declared)| {
        let user = User::with(&with_drafts(stored));
        write(&user, "tiny/config.json", with_drafts(declared).config);
        assert_eq!(log(&user, "convert tiny:bf16 -o m.gguf").contains("no draft layer"), stored == 0);
        let metadata = &user.json("info m.gguf")["metadata"];
        assert_eq!(metadata["qwen35.block_count"], 4 + stored);
        assert_eq!(metadata["qwen35.nextn_predict_layers"].as_u64().unwrap_or(0), stored as u64);
        logits(&user, "m.gguf")
    });
    assert_eq!(results[0], results[1]);
}

#[test]
fn every_file_of_the_index_is_read_whatever_its_name() {
    let user = User::with(&narrow(3));
    user.exits(0, "convert tiny -o numbered.gguf");
    let last = "model-00003-of-00003.safetensors";
    let index = "tiny/model.safetensors.index.json";
    write(&user, index, String::from_utf8(user.read(index)).unwrap().replace(last, "mtp.safetensors"));
    std::fs::rename(user.path("tiny").join(last), user.path("aside")).unwrap();
    user.is_refused(1, "convert tiny -o m.gguf", "mtp.safetensors is missing");
    std::fs::rename(user.path("aside"), user.path("tiny/mtp.safetensors")).unwrap();
    user.exits(0, "convert tiny -o m.gguf");
    assert!(user.read("m.gguf") == user.read("numbered.gguf"));
}

#[test]
fn a_template_in_its_own_file_is_kept_and_a_missing_or_broken_one_is_reported() {
    let user = User::with(&narrow(1));
    write(&user, "tiny/tokenizer_config.json", json!({ "eos_token": "<|im_end|>" }));
    assert!(log(&user, "convert tiny -o m.gguf").contains("no chat template"));

    write(&user, "tiny/chat_template.jinja", "{% for m in messages %}[{{ m.content }}]");
    user.is_refused(1, "convert tiny -o m.gguf", "template");
    write(&user, "tiny/chat_template.jinja", "{% for m in messages %}[{{ m.content }}]{% endfor %}");
    user.exits(0, "convert tiny -o m.gguf");
    assert_eq!(
        user.json(&format!("{GENERATE} --max-tokens 1 --prompt Hello"))["prompt_tokens"],
        json!(b"[Hello]")
    );
}
