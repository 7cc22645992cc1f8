//! Holds the arrows between the crates, as docs/architecture.md draws them.

use std::process::Command;

use serde_json::Value;

const MAY_USE: [(&str, &[&str]); 15] = [
    ("quant", &[]),
    ("formats", &["quant"]),
    ("text", &["formats"]),
    ("graph", &["quant"]),
    ("cpu", &["graph", "quant"]),
    ("gpu", &["graph", "quant"]),
    ("models", &["formats", "graph", "quant", "vision"]),
    ("vision", &[]),
    ("state", &["graph"]),
    ("engine", &["cpu", "formats", "gpu", "graph", "models", "quant", "state", "text", "vision"]),
    ("tune", &["cpu", "engine", "formats", "graph", "models", "quant", "state"]),
    ("convert", &["engine", "formats", "models", "quant", "text", "tune"]),
    ("server", &["engine", "text"]),
    ("hf2q", &["convert", "engine", "formats", "server"]),
    ("xtask", &["formats", "models", "quant", "text"]),
];

#[test]
fn each_crate_uses_only_the_crates_below_it() {
    let arguments = ["metadata", "--no-deps", "--offline", "--format-version=1"];
    let output = Command::new(env!("CARGO")).args(arguments).output().unwrap();
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let packages = metadata["packages"].as_array().unwrap();
    assert_eq!(packages.len(), MAY_USE.len(), "each crate has a row");

    let short_name =
        |package: &Value| package["name"].as_str().unwrap().trim_start_matches("hf2q-").to_owned();
    for package in packages {
        let name = short_name(package);
        let (_, allowed) = MAY_USE.iter().find(|(row, _)| *row == name).expect("each crate has a row");
        let dependencies = package["dependencies"].as_array().unwrap().iter();
        for used in dependencies.filter(|used| used["path"].is_string() && used["kind"].is_null()) {
            assert!(allowed.contains(&short_name(used).as_str()), "{name} may not use {}", used["name"]);
        }
    }
}
