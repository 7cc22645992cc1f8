//! The product as it is installed and used: in a terminal, in a browser, and behind a router.

use std::path::Path;
use std::process::Command;

use super::CheckContext;
use super::server::{ServerProcess, scripted};
use crate::peers::SMALL_MODEL;
use crate::process::Run;
use crate::{Result, dist, workspace};

pub const CHECKS: super::Checks = &[
    ("product-archive", from_archive),
    ("product-git", from_git),
    ("product-page", page),
    ("product-replicas", replicas),
    ("product-manifests", manifests),
];

fn chat_in_a_terminal(context: &CheckContext, prefix: &Path) -> Result<()> {
    let mut script = context.peers.python("clients/chat_terminal.py");
    script
        .arg(prefix.join("bin/hf2q"))
        .arg(format!("HuggingFaceTB/{SMALL_MODEL}"))
        .arg(context.scratch("home"))
        .shown()
}

fn from_archive(context: &CheckContext) -> Result<()> {
    let archive = dist::archive(&context.binary, &context.scratch("dist"))?;
    let prefix = context.scratch("prefix");
    std::fs::create_dir(&prefix)?;
    let mut check = Command::new("sha256sum");
    check
        .current_dir(context.scratch("dist"))
        .arg("--check")
        .arg(archive.with_added_extension("sha256"))
        .succeeds()?;
    Command::new("tar")
        .arg("-xzf")
        .arg(archive)
        .arg("-C")
        .arg(&prefix)
        .arg("--strip-components=1")
        .succeeds()?;
    chat_in_a_terminal(context, &prefix)
}

/// It installs the last commit. In a shared build folder, cargo would take the last build for that commit's.
fn from_git(context: &CheckContext) -> Result<()> {
    if !context.thorough {
        return context.skip("it builds the product again, which is left to --thorough");
    }
    let url = format!("file://{}", workspace::root().display());
    let prefix = context.scratch("prefix");
    workspace::cargo()
        .args(["install", "--locked", "--git", &url, "hf2q", "--root"])
        .arg(&prefix)
        .arg("--target-dir")
        .arg(context.scratch("target"))
        .succeeds()?;
    chat_in_a_terminal(context, &prefix)
}

fn page(context: &CheckContext) -> Result<()> {
    let model = context.scratch("hostile.gguf");
    let reply = [
        "I will be careful.",
        "\n</think>\n\n",
        "## Markup\n<script>document.title = 'ran'</script> and <img src=x onerror=\"document.title = 'ran'\">\n\n",
        "- **bold**, `code` and [a link](javascript:alert(1))\n  - ![picture](http://localhost/picture.png)\n\n",
        "| a | b |\n| --- | --- |\n| <b>1</b> | 2 |\n\n```html\n<script>alert('in a fence, on a line too long for a phone')</script>\n```",
    ];
    scripted::write(&model, scripted::TEMPLATE, &reply, &["Done."])?;
    let hostile = ServerProcess::start(context.hf2q().arg("serve").arg(model).args([
        "--ctx",
        "2048",
        "--auth-token",
        "sesame",
    ]))?;
    // A sampled story could end before the key that stops it. The greedy one runs past 1,500 tokens.
    let greedy = context.converted(&context.peers.checkpoint(SMALL_MODEL), "q8_0")?;
    context
        .hf2q()
        .arg("gguf-patch")
        .arg(&greedy)
        .args(["--set", "general.sampling.temp:f32=0"])
        .succeeds()?;
    let real = ServerProcess::start(context.hf2q().arg("serve").arg(greedy).args(["--threads", "1"]))?;
    let shots = context.peers.folder().join("screenshots");
    context.peers.python("clients/page_browser.py").args([&real.url, &hostile.url]).arg(shots).shown()
}

fn replicas(context: &CheckContext) -> Result<()> {
    let model = context.converted(&context.peers.checkpoint(SMALL_MODEL), "q8_0")?;
    let router = context.peers.folder().join("venv/bin/vllm-router");
    context.peers.python("clients/replicas.py").args([&context.binary, &model, &router]).shown()
}

fn manifests(context: &CheckContext) -> Result<()> {
    let peers = context.peers.folder();
    let root = workspace::root();
    let mut lint = Command::new(peers.join("linters/bin/actionlint"));
    lint.arg("-shellcheck")
        .arg(peers.join("linters/bin/shellcheck"))
        .arg(root.join(".github/workflows/ci.yml"))
        .succeeds()?;
    let mut validate = Command::new(peers.join("venv/bin/kubernetes-validate"));
    let said = validate.arg("--strict").arg(root.join("deploy/kubernetes.yaml")).text()?;
    context
        .peers
        .python("clients/deploy_commands.py")
        .arg(&context.binary)
        .arg(root.join("deploy"))
        .arg(peers.join("venv/bin/vllm-router"))
        .shown()?;
    let valid = said.matches(" passed for ").count();
    let objects = std::fs::read_to_string(root.join("deploy/kubernetes.yaml"))?.matches("\nkind: ").count();
    // The validator only warns of an object whose schema it lacks.
    if valid == 0 || valid != objects {
        return Err(format!("{valid} of {objects} Kubernetes objects were validated:\n{said}").into());
    }
    println!("  the workflow passes actionlint, and all {valid} Kubernetes objects fit their schemas");
    Ok(())
}
