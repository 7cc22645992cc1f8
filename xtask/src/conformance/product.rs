//! The product as it is installed and used: in a terminal, in a browser, and behind a router.

use std::path::Path;
use std::process::Command;

use super::server::scripted;
use super::{CheckContext, vision};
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

/// Models that say what the page's checks need.
fn write_scripted_models(context: &CheckContext) -> Result<()> {
    const END_OF_THOUGHT: &str = "\n</think>\n\n";
    // A script goes back to where this marker first stood.
    const AGAIN: &str = "<|heard|>";
    let markup = [
        "I will be **careful**.",
        END_OF_THOUGHT,
        "## Markup\nHere <script>document.title = 'ran'</script> and <img src=x onerror=\"document.title = 'ran'\">\n\n",
        "1. Mix\n   - flour\n   - water\n2",
        ". Work\n   - knead\n   - rest\n\n",
        "Name | Value\n--- | ---\na \\| b | <b>1</b>\n\n",
        "- ```sh\n  ls -l\n  ```\n\nAfter the fence\n\n---\n\n    indented()\n\n",
        "Some _italic_, `code`, https://example.com/a_b, [a link](javascript:alert(1)) and ![this](http://localhost/picture.png).\n\n",
        "```python\ndef line():  # It is too long for a phone.\n    return \"<script>alert('in a fence')</script>\" * 2\n```",
    ];
    let prose = "\n\n## A| heading|\n\nSome| **bold|**| words,| and| `code|`.|\n\n1.| One|\n   -| two|\n\n```py|\nx| = 1|\n```";
    let table = ["\n\na |", " b\n-|-", "\n1 |", " 2\n\n", AGAIN];
    let endless: Vec<&str> =
        ["Well.", END_OF_THOUGHT, AGAIN].into_iter().chain(prose.split('|')).chain(table).collect();
    let scripts = [
        ("markup", &markup[..]),
        ("short", &["Hm.", END_OF_THOUGHT, "**Hello**", " there"]),
        ("pondering", &[AGAIN, " perhaps", " not.\n\n", AGAIN]),
        ("endless", &endless),
    ];
    for (name, pieces) in scripts {
        scripted::write(&context.scratch(&format!("{name}.gguf")), scripted::TEMPLATE, pieces, &[])?;
    }
    Ok(())
}

fn page(context: &CheckContext) -> Result<()> {
    write_scripted_models(context)?;
    let mut convert = context.hf2q();
    convert.arg("convert").arg(vision::some_checkpoint(context)?);
    convert.args(["--quant", "f16", "-o"]).arg(context.scratch("seeing.gguf")).succeeds()?;
    let shots = context.peers.folder().join("screenshots");
    let mut script = context.peers.python("clients/page_browser.py");
    script.args([&context.binary, &context.scratch(""), &context.peers.checkpoint(SMALL_MODEL), &shots]);
    script.args(context.thorough.then_some("--thorough")).shown()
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
