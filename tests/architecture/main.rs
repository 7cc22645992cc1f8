//! Holds the order of the crates, as docs/internals/architecture.md draws it, and of the modules within each.

mod circles;
mod modules;

use std::path::Path;
use std::process::Command;

use serde_json::Value;

const MAY_USE: &[(&str, &[&str])] = &[
    ("quant", &[]),
    ("formats", &["quant"]),
    ("text", &["formats"]),
    ("graph", &["quant"]),
    ("cpu", &["graph", "quant"]),
    ("gpu", &["formats", "graph", "quant"]),
    ("models", &["formats", "graph", "quant", "vision"]),
    ("vision", &[]),
    ("state", &["graph"]),
    ("engine", &["cpu", "formats", "gpu", "graph", "models", "quant", "state", "text", "vision"]),
    ("measure", &["cpu", "engine", "formats", "gpu", "graph", "text"]),
    ("tune", &["cpu", "engine", "formats", "graph", "measure", "models", "quant", "state"]),
    ("hub", &["formats"]),
    ("convert", &["engine", "formats", "hub", "measure", "models", "quant", "text", "tune"]),
    ("library", &["convert", "engine", "formats", "hub", "models", "text"]),
    ("markdown", &[]),
    ("server", &["engine", "hub", "library", "markdown", "text"]),
    ("hf2q", &["convert", "engine", "formats", "hub", "library", "markdown", "measure", "server"]),
    ("fixtures", &["convert", "formats", "models", "quant"]),
    ("xtask", &["formats", "models", "quant", "text"]),
];

fn packages() -> Vec<Value> {
    let arguments = ["metadata", "--no-deps", "--offline", "--format-version=1"];
    let output = Command::new(env!("CARGO")).args(arguments).output().unwrap();
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    metadata["packages"].as_array().unwrap().clone()
}

#[test]
fn each_crate_uses_only_the_crates_below_it() {
    let packages = packages();
    assert_eq!(packages.len(), MAY_USE.len(), "each crate has a row");

    let short_name =
        |package: &Value| package["name"].as_str().unwrap().trim_start_matches("hf2q-").to_owned();
    for package in &packages {
        let name = short_name(package);
        let (_, allowed) = MAY_USE.iter().find(|(row, _)| *row == name).expect("each crate has a row");
        let dependencies = package["dependencies"].as_array().unwrap().iter();
        for used in dependencies.filter(|used| used["path"].is_string() && used["kind"].is_null()) {
            assert!(allowed.contains(&short_name(used).as_str()), "{name} may not use {}", used["name"]);
        }
    }
}

#[test]
fn no_files_import_each_other_in_a_circle() {
    let mut report = String::new();
    for package in packages() {
        for target in package["targets"].as_array().unwrap() {
            let root = Path::new(target["src_path"].as_str().unwrap());
            let name = root.strip_prefix(env!("CARGO_MANIFEST_DIR")).unwrap();
            for circle in circles::circles(root) {
                report += &format!("{}: {}\n{}", name.display(), circle.modules, circle.imports);
            }
        }
    }
    assert!(report.is_empty(), "these modules import each other in a circle:\n{report}");
}
