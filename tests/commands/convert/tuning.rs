use hf2q_fixtures::{Tiny, VOCAB_SIZE};
use serde_json::{Value as Json, json};

use super::{log, type_in, write};
use crate::tiny::{decoders, merged, tiny};
use crate::{User, files, narrow};

const TEXT: &str = "--imatrix-corpus text.txt --imatrix-n-ctx 48 --threads 1";
const EVAL: &str = "--text other.txt --ctx 48 --device cpu --threads 1 --base base.gguf";

/// Few letters, so that the rows have few directions. A token is a byte.
fn text(seed: usize, length: usize) -> String {
    (seed..seed + length)
        .map(|at| char::from(b"aeinrst "[at.wrapping_mul(at).wrapping_mul(2_654_435_761) >> 13 & 7]))
        .collect()
}

fn user_with(tiny: &Tiny) -> User {
    let user = User::with(tiny);
    write(&user, "text.txt", text(0, 8 * 48));
    write(&user, "other.txt", text(1000, 3 * 48));
    user.exits(0, "convert tiny:f32 -o base.gguf");
    user
}

fn divergences(user: &User, models: &str) -> Vec<f64> {
    let rows = user.json(&format!("eval {models} {EVAL}"));
    rows.as_array().unwrap().iter().map(|row| row["kl_mean"].as_f64().unwrap()).collect()
}

fn types(listing: &Json) -> Vec<&Json> {
    listing["tensors"].as_array().unwrap().iter().map(|tensor| &tensor["type"]).collect()
}

/// Wide enough for blocks of 32.
fn family(name: &str) -> Tiny {
    let mut config =
        merged(tiny(name), json!({ "vocab_size": VOCAB_SIZE, "eos_token_id": 258, "hidden_size": 64 }));
    let wider = [
        ("intermediate_size", 32),
        ("moe_intermediate_size", 32),
        ("linear_value_head_dim", 32),
        ("kv_lora_rank", 32),
        ("qk_nope_head_dim", 32),
        ("mamba_head_dim", 8),
    ];
    for (key, value) in
        wider.into_iter().chain([("num_experts", 4), ("num_local_experts", 4), ("n_routed_experts", 4)])
    {
        if let Some(own) = config.get_mut(key) {
            *own = value.into();
        }
    }
    Tiny { config, ..Tiny::default() }
}

#[test]
fn every_family_diverges_less_when_tuned_with_the_same_types() {
    for name in decoders() {
        let user = user_with(&family(name));
        let before = files(user.work.path()).len();
        let plain = user.json(&format!("convert tiny:q4_0 {TEXT} -o plain.gguf"));
        let tuned = user.json(&format!("convert tiny:q4_0 {TEXT} --tune -o tuned.gguf"));
        assert_eq!(types(&plain), types(&tuned), "{name}");
        assert!(
            !user.path("tuned.gguf.work").exists() && files(user.work.path()).len() <= before + 4,
            "{name}"
        );
        let found = divergences(&user, "plain.gguf tuned.gguf");
        assert!(found[1] < 0.8 * found[0], "{name}: {found:?}");
    }
}

#[test]
fn the_report_is_what_eval_finds_on_the_chunk_that_was_held_out() {
    let user = user_with(&narrow(1));
    let report = &user.json(&format!("convert tiny:q4_0 {TEXT} --tune -o tuned.gguf"))["tuned"];
    write(&user, "other.txt", text(4 * 48, 48));
    let found = user.json(&format!("eval tuned.gguf {EVAL}"));
    for key in ["kl_mean", "top1_agreement", "perplexity", "scored_tokens"] {
        let [own, other] = [report, &found].map(|each| each[key].as_f64().unwrap());
        assert!((own / other - 1.0).abs() < 0.02, "{key}: {own} against {other}");
    }
    assert_eq!(report["calibration_tokens"], 7 * 48);
}

#[test]
fn balancing_moves_the_gains_and_leaves_the_function() {
    let user = user_with(&narrow(1));
    user.exits(0, &format!("convert tiny:q8_0 {TEXT} -o plain.gguf"));
    user.exits(0, &format!("convert tiny:q8_0 {TEXT} --tune -o tuned.gguf"));
    let bytes = |model: &str, tensor: &str| {
        let file = hf2q_formats::gguf::File::open(user.path(model)).unwrap();
        file.data(file.tensor(&format!("{tensor}.weight")).unwrap()).to_vec()
    };
    for (gain, moves) in [("blk.0.attn_norm", true), ("blk.0.ffn_norm", true), ("output_norm", false)] {
        assert_eq!(bytes("plain.gguf", gain) != bytes("tuned.gguf", gain), moves, "{gain}");
    }
    let found = divergences(&user, "plain.gguf tuned.gguf");
    assert!(found[1] < 1.2 * found[0], "{found:?}");
}

#[test]
fn an_mlx_folder_is_tuned_whatever_order_gguf_gives_its_rows_and_columns() {
    for name in ["llama", "qwen35-moe", "gemma4-moe"] {
        let user = user_with(&family(name));
        user.exits(0, "convert tiny --format mlx -q q3_g32 -o plain");
        let made = user.json(&format!("convert tiny --format mlx -q q3_g32 --tune {TEXT} -o tuned"));
        let found = divergences(&user, "plain:f32 tuned:f32");
        assert!(found[1] < 0.8 * found[0], "{name}: {found:?}");
        // The report is of the rows in GGUF's order, so a row or a group that went astray would show.
        write(&user, "other.txt", text(4 * 48, 48));
        let reported = &made["tuned"]["kl_mean"];
        let found = &user.json(&format!("eval tuned:f32 {EVAL}"))["kl_mean"];
        assert!(
            (reported.as_f64().unwrap() / found.as_f64().unwrap() - 1.0).abs() < 0.05,
            "{name}: {reported}, {found}"
        );
    }
}

#[test]
fn a_fit_stays_within_its_size_and_its_recipe_serves_again() {
    let user = user_with(&Tiny::default());
    user.exits(0, &format!("convert tiny:q3_k_m {TEXT} --tune -o preset.gguf"));
    let size = user.read("preset.gguf").len();
    let fitted = user.json(&format!("convert tiny --fit {size} {TEXT} --tune"));
    assert!((size * 97 / 100..=size).contains(&user.read("tiny-fit.gguf").len()));
    let found = divergences(&user, "preset.gguf tiny-fit.gguf");
    assert!(found[1] < found[0], "{found:?}");

    let again = "convert tiny --recipe tiny-fit.recipe.json -o again.gguf";
    assert_eq!(types(&user.json(&format!("{again} --dry-run"))), types(&fitted));
    let wider =
        user.json(&format!("{again} {TEXT} --fit {} --tensor-type attn_q=q2_k --split-size 200k", 2 * size));
    assert!((size + 1..=2 * size).contains(&(wider["bytes"].as_u64().unwrap() as usize)));
    assert_eq!(type_in(&wider, "blk.1.attn_q"), "q2_k");
    let auto = |flags| log(&user, &format!("{again} {TEXT} --fit auto {flags}"));
    assert!(auto("--memory 1GB").contains("beside a context of 512"));
    user.is_refused(1, &format!("{again} {TEXT} --fit auto --memory 1GB --ctx 1000000"), "cannot fit in");

    narrow(1).write_checkpoint(&user.path("other")).unwrap();
    user.is_refused(1, "convert other --recipe tiny-fit.recipe.json", "the recipe is of another model");
}

#[test]
fn a_run_that_was_killed_goes_on_and_gives_the_same_file() {
    let mut deep = narrow(1);
    deep.config["num_hidden_layers"] = 48.into();
    let user = user_with(&deep);
    let line = |name| format!("convert tiny:q4_0 {TEXT} --tune --device cpu -o {name}.gguf");
    assert!(log(&user, &line("whole")).contains("on cpu ("), "it says how long it takes, and where");
    // The way forward keeps a file for each layer, and the way back several.
    for (name, kept, words) in
        [("forward", 4, "going on after"), ("back", 80, "which an earlier run rounded")]
    {
        let work = user.path(&format!("{name}.gguf.work"));
        let mut child = user.command(&line(name)).stderr(std::process::Stdio::null()).spawn().unwrap();
        while work.read_dir().map_or(0, Iterator::count) < kept {
            assert!(child.try_wait().unwrap().is_none(), "it ended too soon");
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        child.kill().and_then(|()| child.wait()).unwrap();
        assert!(log(&user, &line(name)).contains(words), "{name}");
        assert!(user.read(&format!("{name}.gguf")) == user.read("whole.gguf") && !work.exists(), "{name}");
    }
}

#[test]
fn without_a_corpus_the_model_writes_its_own_and_idle_experts_are_named() {
    let user = user_with(&narrow(1));
    let made = user.json("convert tiny:q4_0 --tune --tune-tokens 1500 --threads 1");
    assert!(
        (750..=1800).contains(&made["tuned"]["calibration_tokens"].as_u64().unwrap()),
        "{}",
        made["tuned"]
    );

    let mut sparse = family("qwen3-moe");
    sparse.config["num_experts"] = 64.into();
    let made = user_with(&sparse).json(&format!("convert tiny:q4_0 {TEXT} --tune --tune-tokens 48"));
    assert!(made["tuned"]["sparse_matrices"].as_u64() > Some(0) && made["unreached_experts"][0]["of"] == 64);
}

#[test]
fn eval_compares_in_a_table_and_a_plot() {
    let user = user_with(&narrow(1));
    user.exits(0, "convert tiny:q4_0 -o a&b.gguf");
    let table = user.exits(0, &format!("eval a&b.gguf base.gguf {EVAL} --plot plot.svg"));
    let alone = user.json(&format!("eval a&b.gguf {EVAL}"))["kl_mean"].as_f64().unwrap();
    assert_eq!(divergences(&user, "base.gguf a&b.gguf"), [0.0, alone]);
    assert!(table.lines().nth(1).unwrap().contains(&format!("{alone:.6}")), "{table}");
    let plot = String::from_utf8(user.read("plot.svg")).unwrap();
    assert!(
        plot.matches("<circle").count() == 2 && plot.contains(">a&amp;b<") && !plot.contains("NaN"),
        "{plot}"
    );
    user.is_refused(2, &format!("eval base.gguf {EVAL} --plot base.gguf"), "ends in .svg");
}

#[test]
fn what_cannot_be_tuned_is_refused_with_a_remedy() {
    let user = user_with(&narrow(1));
    write(&user, "later.json", json!({ "version": 2, "preset": "q2_k", "tensors": {} }));
    for (status, flags, words) in [
        (2, "--tune -q f16", "needs a preset that quantizes"),
        (2, "--tune --imatrix text.txt", "Give `--imatrix-corpus` the text"),
        (2, "--tune --random-weights", "need trained weights"),
        (2, "--fit 1GB --format mlx", "only to `--format gguf`"),
        (2, "--fit 1GB --dry-run", "no dry run"),
        (2, "--fit 1GB --ctx 99", "only to `--fit auto`"),
        (2, "--fit big", "or auto"),
        (1, "--fit 1kB", "its narrowest mix takes"),
        (1, "--tune --imatrix-corpus text.txt --imatrix-n-ctx 300", "two chunks of 300"),
        (1, "--recipe text.txt", "is not a recipe"),
        (1, "--recipe later.json", "its version is 2"),
    ] {
        user.is_refused(status, &format!("convert tiny {flags}"), words);
    }
}

#[test]
fn a_recipe_of_version_1_gives_its_types_and_its_measurements() {
    let user = user_with(&narrow(1));
    write(&user, "recipe.json", include_str!("../../stored/recipe-1.json"));
    for (flags, ty) in [("--dry-run".into(), "iq4_nl"), (format!("--fit 1GB {TEXT}"), "q8_0")] {
        assert_eq!(
            type_in(&user.json(&format!("convert tiny --recipe recipe.json {flags}")), "blk.0.attn_q"),
            ty
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_gpu_tunes_as_well_as_the_cpu() {
    for name in ["llama", "qwen35-moe"] {
        let mut user = user_with(&family(name));
        let of_driver = ["LD_LIBRARY_PATH", "VK_DRIVER_FILES", "MESA_SHADER_CACHE_DIR", "GALLIVM_PERF"];
        user.variables
            .extend(of_driver.into_iter().filter_map(|name| Some((name, std::env::var(name).ok()?))));
        user.exits(0, &format!("convert tiny:q4_0 {TEXT} -o plain.gguf"));
        user.exits(0, &format!("convert tiny:q4_0 {TEXT} --tune --device cpu -o cpu.gguf"));
        let said = log(&user, &format!("convert tiny:q4_0 {TEXT} --tune --device gpu -o gpu.gguf"));
        assert!(said.contains("this takes") && !said.contains("on cpu ("), "{name}: {said}");
        let found = divergences(&user, "plain.gguf cpu.gguf gpu.gguf");
        assert!(found[2] < 0.8 * found[0] && found[2] < 1.25 * found[1], "{name}: {found:?}");
    }
}
