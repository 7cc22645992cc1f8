//! The commands that convert, inspect and measure, and the ways to name a model, through the binary.

mod cache;
mod convert;
mod faults;
mod fused_scales;
mod housekeeping;
mod hub;
mod hub_files;
mod hub_routes;
mod images;
mod inspect;
mod library;
mod measure;
mod mlx;
mod mock_hub;
mod mock_uploads;
#[path = "../serve/multimodal.rs"]
mod multimodal;
mod patch;
mod publish;
mod pull;
mod replacing;
mod running;
mod sources;
mod stored;
#[path = "../../crates/models/tests/families/tiny.rs"]
mod tiny;

use std::path::{Path, PathBuf};
use std::process::Command;

use hf2q_fixtures::Tiny;
use serde_json::Value as Json;
use tempfile::TempDir;

/// A user's machine: a working folder, and a home with no caches, token or proxy.
struct User {
    work: TempDir,
    home: TempDir,
    variables: Vec<(&'static str, String)>,
}

impl User {
    /// The Hub is out of reach until a test names its own.
    fn new() -> User {
        let variables = vec![("HF_HUB_OFFLINE", "1".into())];
        User { work: TempDir::new().unwrap(), home: TempDir::new().unwrap(), variables }
    }

    /// With `tiny` as a checkpoint of that name in the working folder.
    fn with(tiny: &Tiny) -> User {
        let user = User::new();
        tiny.write_checkpoint(&user.path("tiny")).unwrap();
        user
    }

    fn path(&self, name: &str) -> PathBuf {
        self.work.path().join(name)
    }

    fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_hf2q"));
        command.args(line.split(' ')).current_dir(self.work.path()).env_clear();
        command.envs(std::env::var_os("SystemRoot").map(|root| ("SystemRoot", root)));
        command
            .env("HOME", self.home.path())
            .env("USERPROFILE", self.home.path())
            .envs(self.variables.clone());
        command
    }

    /// Standard output, once the command has ended with this status.
    fn exits(&self, status: i32, line: &str) -> String {
        let output = self.command(line).output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn json(&self, line: &str) -> Json {
        serde_json::from_str(&self.exits(0, &format!("{line} --json"))).unwrap()
    }

    /// The command must end with this status and these words, print no result, and leave no file behind.
    fn is_refused(&self, status: i32, line: &str, words: &str) {
        let before = files(self.work.path());
        let output = self.command(line).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(status), "{line}: {message}");
        assert!(message.contains(words), "{line}: {message:?} lacks {words:?}");
        assert!(output.stdout.is_empty(), "{line}");
        assert_eq!(files(self.work.path()), before, "{line}");
    }

    /// Standard error, once the command has succeeded.
    fn logs(&self, line: &str) -> String {
        let output = self.command(line).output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{line}: {log}");
        log
    }

    /// Runs a model for one token, as any command that runs one would.
    fn runs(&self, model: &str) {
        self.exits(0, &format!("parity {model} --device reference --tokens 1 --dump logits"));
    }

    /// The files under the home folder whose names end like this.
    fn kept(&self, ending: &str) -> Vec<PathBuf> {
        files(self.home.path()).into_iter().filter(|path| path.to_string_lossy().ends_with(ending)).collect()
    }
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let mut found: Vec<_> =
        paths.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect();
    found.sort();
    found
}

/// One narrow layer, so that even unoptimised hashing is quick.
fn narrow(shards: usize) -> Tiny {
    let mut tiny = Tiny { shards, ..Tiny::default() };
    for (key, value) in [("num_hidden_layers", 1), ("hidden_size", 64), ("intermediate_size", 64)] {
        tiny.config[key] = value.into();
    }
    tiny
}
