//! `eval`, `parity` and `bench`, and the settings that every running command shares.

use hf2q_fixtures::{Tiny, VOCAB_SIZE};
use hf2q_formats::npy;

use crate::User;

const CPU: &str = "--device cpu --threads 2";

/// With `f32.gguf` and `q4_0.gguf`.
fn user() -> User {
    let user = User::with(&Tiny::default());
    for preset in ["f32", "q4_0"] {
        user.exits(0, &format!("convert tiny --quant {preset} -o {preset}.gguf"));
    }
    user
}

#[test]
fn parity_passes_the_same_logits_and_fails_a_changed_one() {
    let user = user();
    let parity = format!("parity f32.gguf --tokens 5,200,7 {CPU}");
    assert_eq!(user.json(&parity)["same"], true);
    user.exits(0, "parity f32.gguf --tokens 5,200,7 --device reference --dump ours");
    let (shape, mut logits) = npy::read(&user.path("ours/logits.npy")).unwrap();
    assert_eq!(shape, [3, VOCAB_SIZE]);
    assert!(user.exits(0, &format!("{parity} --against ours")).contains("block_1"));

    logits[VOCAB_SIZE + 1] += 0.003;
    npy::write(&user.path("ours/logits.npy"), &shape, &logits).unwrap();
    assert!(user.exits(1, &format!("{parity} --against ours")).contains("different, from logits"));
    user.exits(0, &format!("{parity} --against ours --tolerance 0.004"));

    user.is_refused(1, &format!("parity f32.gguf --tokens 5 {CPU} --against ours"), "has the shape [3,");
    user.is_refused(1, &format!("{parity} --against absent"), "logits.npy");
    user.is_refused(1, &format!("parity f32.gguf --tokens 9999 {CPU}"), "outside the model's vocabulary");
    user.is_refused(2, "parity f32.gguf --tokens 1,two", "`two` is not a token id");
}

/// A chunk of this length takes two steps, and its scored half lies in both.
#[test]
fn eval_scores_the_second_half_of_each_chunk() {
    const CHUNK: usize = 600;
    let user = user();
    let bytes: Vec<u8> = (0..CHUNK + 50).map(|at| b'a' + (at * at % 23) as u8).collect();
    std::fs::write(user.path("text"), &bytes).unwrap();
    let tokens: Vec<String> = bytes[..CHUNK].iter().map(u8::to_string).collect();
    user.exits(0, &format!("parity f32.gguf {CPU} --dump ours --tokens {}", tokens.join(",")));
    let (_, logits) = npy::read(&user.path("ours/logits.npy")).unwrap();
    let surprise = |at: usize| {
        let row = &logits[at * VOCAB_SIZE..][..VOCAB_SIZE];
        row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln()
            - f64::from(row[usize::from(bytes[at + 1])])
    };
    let scored = CHUNK / 2..CHUNK - 1;
    let want = (scored.clone().map(surprise).sum::<f64>() / scored.len() as f64).exp();

    let report = user.json(&format!("eval q4_0.gguf --base f32.gguf --text text --ctx {CHUNK} {CPU}"));
    let figure = |name: &str| report[name].as_f64().unwrap();
    assert_eq!((&report["chunks"], &report["scored_tokens"]), (&1.into(), &scored.len().into()));
    assert!((figure("base_perplexity") / want - 1.0).abs() < 1e-5, "{report} against {want}");
    assert!(figure("kl_mean") > 0.0 && figure("kl_p99") > figure("kl_mean"), "{report}");
}

#[test]
fn a_model_does_not_diverge_from_itself() {
    let user = user();
    std::fs::write(user.path("text"), "Same-words,-said-over-again.".repeat(4)).unwrap();
    let report = user.json(&format!("eval q4_0.gguf --base q4_0.gguf --text text --ctx 32 --chunks 2 {CPU}"));
    assert_eq!(
        (&report["chunks"], &report["kl_mean"], &report["top1_agreement"]),
        (&2.into(), &0.0.into(), &1.0.into())
    );
    user.is_refused(
        1,
        &format!("eval q4_0.gguf --text text {CPU}"),
        "112 tokens, less than one chunk of 512",
    );
    user.is_refused(1, "eval q4_0.gguf --text absent", "could not read absent");
}

#[test]
fn bench_reports_each_test_that_was_asked_for() {
    let user = user();
    let report = user.json(&format!("bench q4_0.gguf -p 0 -n 3 -d 70 --sequences 3 -r 2 {CPU}"));
    assert!(report["prefill_tps"].is_null(), "{report}");
    assert_eq!(report["decode_samples"].as_array().unwrap().len(), 2);
    assert!(report["decode_tps"].is_f64() && report["bandwidth_share"].is_f64(), "{report}");
    user.is_refused(2, "bench q4_0.gguf -p 0 -n 0", "nothing to measure");
}

#[test]
fn bench_shows_the_machines_limits_the_operations_and_the_cost_of_rows() {
    let user = user();
    let bench = format!("bench q4_0.gguf -p 9 -n 2 -d 3 -r 1 --profile --rows 2,12 {CPU}");
    let report = user.json(&bench);
    for limit in ["int8_peak", "int8_share", "bandwidth", "bandwidth_share"] {
        assert!(report[limit].as_f64() > Some(0.0), "{limit} in {report}");
    }
    for profile in ["prefill_profile", "decode_profile"] {
        let count =
            |name: &str| report[profile].as_array().unwrap().iter().filter(|row| row["name"] == name).count();
        assert_eq!([count("Attend"), count("Matmul q4_0")], [1, 1], "{report}");
    }
    assert!(report["steps"][1]["rows"] == 12 && report["steps"][1]["cost"].as_f64() > Some(0.0), "{report}");
    let printed = user.exits(0, &bench);
    assert!(["Attend", "a step of   12", "int8"].iter().all(|words| printed.contains(words)), "{printed}");
    assert!(user.json(&format!("bench q4_0.gguf -p 0 -n 0 --rows 4 {CPU}"))["steps"][0]["seconds"].is_f64());
}

#[test]
fn a_model_that_does_not_fit_is_refused_with_the_size_that_would() {
    let user = user();
    let generate = format!("generate q4_0.gguf --prompt hi --max-tokens 1 --ctx 4096 {CPU} --memory");
    let refusal = user.command(&format!("{generate} 1MB")).output().unwrap();
    assert_eq!(refusal.status.code(), Some(1));
    let message = String::from_utf8(refusal.stderr).unwrap();
    let needed = message.split_once("needs ").and_then(|(_, rest)| rest.split_once(" for a context of 4096"));
    user.exits(0, &format!("{generate} {}", needed.expect(&message).0.replace(' ', "")));
    user.is_refused(2, &format!("{generate} lots"), "`lots` is not a size");
}

#[test]
fn among_several_files_eval_names_the_odd_ones_and_tells_namesakes_apart() {
    let user = user();
    std::fs::write(user.path("text"), "Same-words,-said-over-again.".repeat(4)).unwrap();
    let corpus = "--imatrix-corpus text --imatrix-n-ctx 32 --imatrix-out imatrix.gguf";
    user.exits(0, &format!("convert f32.gguf --quant q4_0 {corpus} -o other/q4_0.gguf"));
    let eval =
        format!("eval imatrix.gguf q4_0.gguf other/q4_0.gguf f32.gguf --text text --ctx 32 --chunks 1 {CPU}");
    assert!(user.logs(&eval).contains("imatrix.gguf is an importance matrix"));
    let rows = user.json(&eval);
    let names: Vec<_> = rows.as_array().unwrap().iter().map(|row| &row["model"]).collect();
    assert_eq!(names, ["q4_0.gguf", "other/q4_0.gguf", "f32"]);

    std::fs::write(user.path("q4_0.gguf"), "damaged").unwrap();
    assert!(user.exits(1, &eval).contains("f32"));
    user.is_refused(1, &format!("eval imatrix.gguf --text text {CPU}"), "is an importance matrix");
}
