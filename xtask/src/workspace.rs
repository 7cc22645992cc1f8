//! The checkout, and the product built from it.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::Result;
use crate::process::Run;

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

pub fn cargo() -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(root());
    cargo
}

/// Builds the release binary, and says where it is.
pub fn build_product() -> Result<PathBuf> {
    let arguments = ["build", "--release", "--bin", "hf2q", "--message-format=json-render-diagnostics"];
    let messages = cargo().args(arguments).stderr(Stdio::inherit()).text()?;
    let executable = |line| {
        Some(PathBuf::from(serde_json::from_str::<serde_json::Value>(line).ok()?["executable"].as_str()?))
    };
    Ok(messages.lines().rev().find_map(executable).ok_or("cargo built no executable")?)
}
