//! The release archive for this machine's system.

use std::env::consts::{ARCH, OS};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use sha2::{Digest, Sha256};

use crate::process::Run;
use crate::{Result, workspace};

const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "bash-completion/completions/hf2q"),
    ("zsh", "zsh/site-functions/_hf2q"),
    ("fish", "fish/vendor_completions.d/hf2q.fish"),
];
const PAPERS: [&str; 5] = ["README.md", "CHANGELOG.md", "LICENSE-MIT", "LICENSE-APACHE", "docs"];

/// Build an archive with the binary, its man pages and its completions, and a file with its SHA-256
#[derive(clap::Args)]
pub struct Args {
    /// The folder to write them to
    #[arg(long, short, value_name = "DIR", default_value = "dist")]
    output: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    println!("{}", archive(&workspace::build_product()?, &args.output)?.display());
    Ok(())
}

fn place(path: PathBuf) -> Result<PathBuf> {
    fs::create_dir_all(path.parent().ok_or("a file has a folder")?)?;
    Ok(path)
}

fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    if !from.is_dir() {
        fs::copy(from, place(to.to_owned())?)?;
        return Ok(());
    }
    for entry in from.read_dir()? {
        let name = entry?.file_name();
        copy_tree(&from.join(&name), &to.join(name))?;
    }
    Ok(())
}

/// Inside its one folder, it is laid out as `/usr/local` is.
pub fn archive(binary: &Path, output: &Path) -> Result<PathBuf> {
    let name = format!("hf2q-{}-{ARCH}-{OS}", env!("CARGO_PKG_VERSION"));
    let stage = tempfile::tempdir()?;
    let root = stage.path().join(&name);
    let source = workspace::root();
    fs::copy(binary, place(root.join(format!("bin/hf2q{}", std::env::consts::EXE_SUFFIX)))?)?;
    Command::new(binary).args(["man", "--output"]).arg(root.join("share/man/man1")).captured()?;
    for (shell, file) in COMPLETIONS {
        fs::write(
            place(root.join("share").join(file))?,
            Command::new(binary).args(["completions", shell]).text()?,
        )?;
    }
    for paper in PAPERS {
        copy_tree(&source.join(paper), &root.join("share/doc/hf2q").join(paper))?;
    }

    let file = format!("{name}.tar.gz");
    let archive = place(output.join(&file))?;
    // Without the variable, macOS adds a hidden file for each file's attributes.
    Command::new("tar")
        .env("COPYFILE_DISABLE", "1")
        .arg("-czf")
        .arg(&archive)
        .arg("-C")
        .arg(stage.path())
        .arg(&name)
        .captured()?;
    let digest: String =
        Sha256::digest(fs::read(&archive)?).iter().map(|byte| format!("{byte:02x}")).collect();
    fs::write(archive.with_added_extension("sha256"), format!("{digest}  {file}\n"))?;
    Ok(archive)
}
