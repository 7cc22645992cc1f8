//! Real clients and tools against the server.

use std::path::PathBuf;
use std::process::Command;

use super::CheckContext;
use super::server::{ServerProcess, real, scripted};
use crate::Result;
use crate::peers::SMALL_MODEL;
use crate::process::Run;

pub const CHECKS: super::Checks = &[
    ("serving-openai", openai),
    ("serving-protocols", protocols),
    ("serving-sdk-types", sdk_types),
    ("serving-agents", agents),
    ("serving-schemas", schemas),
    ("serving-openapi", openapi),
    ("serving-load", load),
];

/// A model that reasons, makes this call, and says `Done.` once a result has the word `kumquat`.
fn caller(context: &CheckContext, tool: &str, arguments: &[(&str, &str)]) -> Result<PathBuf> {
    let path = context.scratch(&format!("{tool}.gguf"));
    let call = scripted::call(tool, arguments);
    let template =
        scripted::TEMPLATE.replace("m.role == 'tool'", "m.role == 'tool' and 'kumquat' in m.content");
    let (begun, rest) = call.split_at(call.len() / 2);
    scripted::write(&path, &template, &["I will look.", "\n</think>\n\n", begun, rest], &["Done."])?;
    Ok(path)
}

fn scripted_server(context: &CheckContext) -> Result<ServerProcess> {
    let model = caller(context, "weather", &[("zip", "01234"), ("days", "2")])?;
    ServerProcess::start(context.hf2q().arg("serve").arg(model).args(["--ctx", "2048"]))
}

fn openai(context: &CheckContext) -> Result<()> {
    let server = real(context, &[])?;
    context
        .peers
        .python("clients/openai_client.py")
        .arg(&server.url)
        .arg(context.peers.checkpoint(SMALL_MODEL))
        .shown()
}

fn protocols(context: &CheckContext) -> Result<()> {
    let servers = [real(context, &[])?, scripted_server(context)?];
    context.peers.python("clients/protocol_clients.py").args(servers.iter().map(|server| &server.url)).shown()
}

fn sdk_types(context: &CheckContext) -> Result<()> {
    let model = context.scratch("scripted.gguf");
    let template = format!("{{{{ reasoning_effort }}}}{{{{ preserve_thinking }}}}{}", scripted::TEMPLATE);
    let calls = ["12", "34"].map(|zip| scripted::call("weather", &[("zip", zip)]));
    scripted::write(
        &model,
        &template,
        &["I will look.", "\n</think>\n\n", &calls[0], &calls[1]],
        &["Done."],
    )?;
    let scripted = ServerProcess::start(context.hf2q().arg("serve").arg(model).args([
        "--ctx",
        "8192",
        "--threads",
        "1",
    ]))?;
    let embedder = context.peers.checkpoint("all-MiniLM-L6-v2");
    let real = real(context, &["--embedding-model", embedder.to_str().ok_or("the path is not UTF-8")?])?;
    context.peers.python("clients/sdk_requests.py").args([&real.url, &scripted.url]).shown()
}

/// The small model cannot be led through an agent's long prompt to a call, so a scripted one makes it.
fn agents(context: &CheckContext) -> Result<()> {
    let isolated = || {
        let mut unshare = Command::new("unshare");
        unshare.args(["--user", "--map-root-user", "--net"]);
        unshare
    };
    if isolated().arg("true").captured().is_err() {
        return context.skip("this system allows no network namespace");
    }
    let read = "cat note.txt";
    let calls: [(&str, &str, &[_]); 3] = [
        ("claude", "Bash", &[("command", read)]),
        ("codex", "exec_command", &[("cmd", read)]),
        ("opencode", "bash", &[("command", read), ("description", "Read the note")]),
    ];
    for (client, tool, arguments) in calls {
        let driver = context.peers.python("clients/agent_turn.py");
        let programs = context.peers.folder().join("agents/node_modules/.bin");
        let mut command = isolated();
        command
            .arg(driver.get_program())
            .args(driver.get_args())
            .arg(context.hf2q().get_program())
            .arg(client);
        command.arg(caller(context, tool, arguments)?).arg(programs).shown()?;
    }
    Ok(())
}

fn schemas(context: &CheckContext) -> Result<()> {
    let server = real(context, &["--max-slots", "16"])?;
    context.peers.python("clients/schema_client.py").arg(&server.url).shown()
}

fn openapi(context: &CheckContext) -> Result<()> {
    let server = scripted_server(context)?;
    let checks = "not_a_server_error,content_type_conformance,response_schema_conformance";
    let mut run = Command::new(context.peers.folder().join("venv/bin/schemathesis"));
    run.current_dir(context.scratch(""))
        .env("NO_PROXY", "*")
        .args(["run", &format!("{}/openapi.json", server.url)]);
    run.args([
        "--checks",
        checks,
        "--seed",
        "1",
        "--phases",
        "fuzzing",
        "--suppress-health-check",
        "all",
        "--no-color",
    ]);
    // A made-up name must not go to the Hub, and a path without /v1 only repeats another.
    run.args([
        "--exclude-path-regex",
        "^/(api/pull|chat/|completions|responses|embeddings|models)|reranking|^/rerank",
    ]);
    let report = run.args(["--max-examples", if context.thorough { "1000" } else { "100" }]).text()?;
    println!(
        "  {}",
        report.lines().find(|line| line.contains(" generated, ")).ok_or("no case was generated")?.trim()
    );
    Ok(())
}

fn load(context: &CheckContext) -> Result<()> {
    let ceiling = "330000000";
    let folder = context.scratch("cache-on-disk");
    let folder = folder.to_str().ok_or("the path is not UTF-8")?;
    let flags = [
        "--memory",
        ceiling,
        "--ctx",
        "1024",
        "--threads",
        "1",
        "--kv-persist",
        folder,
        "--kv-persist-budget",
        "200MB",
    ];
    let server = real(context, &flags)?;
    let seconds = if context.thorough { "600" } else { "30" };
    context
        .peers
        .python("clients/mixed_load.py")
        .args([&server.url, &server.process.id().to_string(), ceiling, seconds])
        .shown()
}
