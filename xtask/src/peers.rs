//! The peers' folder, as `conformance/install-peers` lays it out.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::process::Run;
use crate::{Result, workspace};

pub const SMALL_MODEL: &str = "SmolLM2-135M-Instruct";
pub const LARGE_MODEL: &str = "SmolLM2-1.7B-Instruct";

fn own_packages() -> String {
    format!("{0}/conformance:{0}/scripts", workspace::root().display())
}

#[derive(clap::Args)]
pub struct Peers {
    /// Where the peers and their results are kept; what is missing is installed [default: ~/.cache/hf2q-dev/peers]
    #[arg(long = "peers", value_name = "DIR")]
    folder: Option<PathBuf>,
}

impl Peers {
    pub fn folder(&self) -> PathBuf {
        self.folder
            .clone()
            .unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache/hf2q-dev/peers"))
    }

    /// Installs the named parts, or all of them, unless they are already there.
    pub fn install(&self, parts: &[&str]) -> Result<()> {
        Command::new("bash")
            .arg(workspace::root().join("conformance/install-peers"))
            .arg(self.folder())
            .args(parts)
            .shown()
    }

    /// One of llama.cpp's programs, such as `llama-bench`.
    pub fn llama(&self, program: &str) -> Command {
        Command::new(self.llama_path(program))
    }

    pub fn llama_path(&self, program: &str) -> PathBuf {
        self.folder().join("build/bin").join(program)
    }

    pub fn llama_source(&self) -> PathBuf {
        self.folder().join("llama.cpp")
    }

    /// Runs a script with the peers' packages. A relative path is inside `conformance/`.
    pub fn python(&self, script: impl AsRef<Path>) -> Command {
        self.python_of("venv", script)
    }

    /// The same, with the packages of another environment.
    pub fn python_of(&self, environment: &str, script: impl AsRef<Path>) -> Command {
        let mut python = Command::new(self.folder().join(environment).join("bin/python"));
        let root = workspace::root();
        python.arg(root.join("conformance").join(script));
        python.env("PYTHONPATH", own_packages()).env("PYTHONDONTWRITEBYTECODE", "1");
        python
    }

    /// The same, where `gguf` is llama.cpp's own package from the first import on, as its converter needs.
    pub fn python_with_converter(&self, script: &str) -> Command {
        let mut python = self.python(script);
        python
            .env("PYTHONPATH", format!("{}:{1}:{1}/gguf-py", own_packages(), self.llama_source().display()));
        python
    }

    /// Some English that every copy of the peers has.
    pub fn some_text(&self) -> PathBuf {
        self.llama_source().join("docs/build.md")
    }

    /// The environment in which lavapipe is the only Vulkan driver.
    pub fn lavapipe(&self) -> [(&'static str, PathBuf); 3] {
        let prefix = self.folder().join("lavapipe");
        let driver = format!("share/vulkan/icd.d/lvp_icd.{}.json", std::env::consts::ARCH);
        [
            ("VK_DRIVER_FILES", prefix.join(driver)),
            ("LD_LIBRARY_PATH", prefix.join("lib")),
            ("MESA_SHADER_CACHE_DIR", prefix.join("cache")),
        ]
    }

    /// A real checkpoint's folder.
    pub fn checkpoint(&self, name: &str) -> PathBuf {
        self.folder().join("models").join(name)
    }

    /// A file or folder that only a peer's work goes into, and so is made once. `make` fills a
    /// path that gets its final name only if it succeeds.
    pub fn result(&self, name: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        let results = self.folder().join("results");
        let path = results.join(name);
        std::fs::create_dir_all(&results)?;
        // Another check may be making it.
        let lock = std::fs::File::create(results.join(format!(".{name}.lock")))?;
        lock.lock()?;
        if !path.exists() {
            let unfinished = tempfile::tempdir_in(&results)?;
            make(&unfinished.path().join(name))?;
            std::fs::rename(unfinished.path().join(name), &path)?;
        }
        Ok(path)
    }
}
