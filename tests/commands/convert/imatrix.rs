use hf2q_fixtures::Tiny;
use hf2q_formats::gguf::File;
use hf2q_formats::imatrix::Imatrix;
use serde_json::json;

use super::{log, shaped, write};
use crate::mock_hub::MockHub;
use crate::{User, files, narrow};

/// A token is a byte, so this is four chunks of eight and some that are left over.
const TEXT: &str = "a quick brown fox jumps: 0123456789";
const COLLECT: &str = "--imatrix-corpus text.txt --imatrix-n-ctx 8 --threads 1";

fn user_with(tiny: &Tiny) -> User {
    let user = User::with(tiny);
    write(&user, "text.txt", TEXT);
    user
}

fn mixture(experts: usize) -> Tiny {
    let changes = json!({ "num_hidden_layers": 2, "hidden_size": 32, "moe_intermediate_size": 32, "num_experts": experts });
    shaped("eight-experts", changes)
}

#[test]
fn a_collected_matrix_is_used_and_gives_the_same_file_again() {
    let user = user_with(&narrow(1));
    let collect = format!("convert tiny:q4_0 {COLLECT} --imatrix-out matrix.gguf -o collected.gguf");
    let planned = user.json(&format!("{collect} --dry-run"));
    let before = files(user.work.path()).len();
    user.exits(0, &collect);
    assert_eq!(files(user.work.path()).len(), before + 2, "the scratch file is gone");
    assert_eq!(planned["bytes"], user.read("collected.gguf").len());
    user.exits(0, "convert tiny:q4_0 --imatrix matrix.gguf -o again.gguf");
    assert!(user.read("collected.gguf") == user.read("again.gguf"));
    user.exits(0, "convert tiny:q4_0 -o plain.gguf");
    user.exits(1, "diff plain.gguf collected.gguf");

    // The first matrices multiply the normed embeddings, so their sums follow from the checkpoint.
    let matrix = Imatrix::read(&user.path("matrix.gguf")).unwrap();
    let tensors = narrow(1).tensors().unwrap();
    let values = |part: &str| &tensors.iter().find(|tensor| tensor.0.contains(part)).unwrap().2;
    let normed = |token: u8| {
        let row = &values("embed_tokens")[usize::from(token) * 64..][..64];
        values("input_layernorm")[5] * row[5] / (row.iter().map(|x| x * x).sum::<f32>() / 64.0).sqrt()
    };
    let expected: f32 = TEXT.bytes().take(32).map(|token| normed(token).powi(2)).sum();
    let entry = &matrix.entries["blk.0.attn_k.weight"];
    assert!((entry.sums[5] / expected - 1.0).abs() < 0.02, "{} against {expected}", entry.sums[5]);
    assert_eq!((matrix.entries.len(), matrix.chunks, &entry.counts[..]), (7, 4, &[32][..]));
}

#[test]
fn a_text_may_be_saved_in_any_usual_way() {
    let user = user_with(&narrow(1));
    let matrix = |bytes: Vec<u8>| {
        std::fs::write(user.path("text.txt"), bytes).unwrap();
        user.exits(0, &format!("convert tiny {COLLECT} --imatrix-out matrix.gguf"));
        user.read("matrix.gguf")
    };
    let marked = format!("\u{feff}{TEXT}\r\n");
    let wide = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!([marked.into(), wide].map(matrix) == [matrix(TEXT.into()), matrix(TEXT.into())]);
}

#[test]
fn experts_that_the_text_never_reached_are_reported_and_weighed_alike() {
    let user = user_with(&mixture(32));
    write(&user, "text.txt", "aaaaaaaa");
    let line = format!("convert tiny:q4_0 {COLLECT} --imatrix-out matrix.gguf -o m.gguf");
    assert!(log(&user, &line).contains("never reached 30 of 32 experts in blk.0"));
    let report = &user.json(&line)["unreached_experts"][0];
    assert_eq!((&report["tensor"], &report["of"]), (&json!("blk.0.ffn_down_exps.weight"), &json!(32)));

    // Each expert is encoded by its own importances: changing one's changes only its bytes.
    let name = "blk.0.ffn_up_exps.weight";
    let mut matrix = Imatrix::read(&user.path("matrix.gguf")).unwrap();
    let entry = matrix.entries.get_mut(name).unwrap();
    let reached = entry.counts.iter().rposition(|count| *count == 8).unwrap();
    assert!(!report["experts"].as_array().unwrap().contains(&reached.into()));
    entry.counts[reached] = 0;
    matrix.write(&user.path("matrix.gguf")).unwrap();
    user.exits(0, "convert tiny:q4_0 --imatrix matrix.gguf -o other.gguf");
    let [first, second] = ["m.gguf", "other.gguf"].map(|path| File::open(user.path(path)).unwrap());
    let [first, second] = [&first, &second].map(|file| file.data(file.tensor(name).unwrap()).chunks(32 * 18));
    let changed: Vec<_> =
        first.zip(second).enumerate().filter(|(_, (a, b))| a != b).map(|(expert, _)| expert).collect();
    assert_eq!(changed, [reached]);
}

#[test]
fn random_weights_spread_tokens_over_the_experts() {
    let user = user_with(&shaped("minimax", json!({ "hidden_size": 128, "intermediate_size": 32 })));
    write(&user, "text.txt", ('!'..='~').chain(('!'..='~').rev()).collect::<String>());
    let flags = "--random-weights --layers 6 --imatrix-corpus text.txt --imatrix-n-ctx 188 --threads 1";
    user.exits(0, &format!("convert tiny {flags} --imatrix-out matrix.gguf"));
    let counts =
        &Imatrix::read(&user.path("matrix.gguf")).unwrap().entries["blk.5.ffn_up_exps.weight"].counts;
    // An even share is 23.5.
    assert!(counts.iter().all(|count| (6..=47).contains(count)), "{counts:?}");
}

#[test]
fn a_matrix_or_a_text_that_will_not_do_is_refused() {
    let user = user_with(&Tiny::default());
    let other = user_with(&narrow(1));
    other.exits(0, &format!("convert tiny {COLLECT} --imatrix-out matrix.gguf"));
    std::fs::copy(other.path("matrix.gguf"), user.path("other.gguf")).unwrap();
    let mut sparse = Imatrix::read(&user.path("other.gguf")).unwrap();
    sparse.entries =
        sparse.entries.into_iter().map(|(name, entry)| (name.replace("blk.0", "blk.9"), entry)).collect();
    sparse.write(&user.path("sparse.gguf")).unwrap();
    std::fs::write(user.path("binary"), [0xc3, 0x28]).unwrap();
    let cases = [
        (1, "tiny:iq2_xs", "needs an importance matrix"),
        (1, "tiny:q2_k_s", "needs an importance matrix"),
        (1, "tiny:q4_0 --imatrix other.gguf", "made for this model"),
        (1, "tiny:iq2_xs --imatrix sparse.gguf", "no entry for `blk.0.attn_k.weight`"),
        (1, "tiny --imatrix text.txt", "not an importance matrix"),
        (1, "tiny --imatrix absent", "cannot read absent"),
        (1, "tiny --imatrix-corpus text.txt", "35 tokens, less than one chunk of 512"),
        (1, "tiny --imatrix-corpus binary", "not a text"),
        (1, &format!("tiny {COLLECT} --imatrix-out text.txt"), "another input"),
        (1, &format!("tiny {COLLECT} --imatrix-out other.gguf --no-clobber"), "--no-clobber"),
        (2, &format!("tiny {COLLECT} --imatrix-out ./m.gguf -o m.gguf"), "different paths"),
        (2, &format!("tiny {COLLECT} --imatrix other.gguf"), "cannot be used with"),
    ];
    for (status, line, words) in cases {
        user.is_refused(status, &format!("convert {line}"), words);
    }
}

#[test]
fn a_missing_matrix_is_refused_before_any_weight_is_asked_for() {
    let mut user = User::with(&Tiny::default());
    let hub = MockHub::start(&user.path("tiny"));
    user.variables = vec![("HF_ENDPOINT", hub.url.clone())];
    user.is_refused(1, "convert org/tiny:iq2_m", "needs an importance matrix");
    assert_eq!(hub.sent("model.safetensors"), 0);
}

#[test]
fn line_ends_do_not_change_the_model() {
    let user = User::with(&narrow(1));
    let files = ["\n", "\r\n", "\r"].map(|end| {
        write(&user, "text.txt", format!("{TEXT} ").replace(' ', end));
        user.exits(0, &format!("convert tiny:q4_0 {COLLECT} -o out.gguf"));
        user.read("out.gguf")
    });
    assert!(files[0] == files[1] && files[0] == files[2]);
}
