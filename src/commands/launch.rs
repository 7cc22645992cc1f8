//! `hf2q launch`.
//! Invariant: a client is set up through its arguments and environment alone, so no file of the user's changes.

use std::ffi::OsString;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::{Command, ExitCode, ExitStatus};

use hf2q_library::ModelTask;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Map, Value, json};

use crate::failure::{CommandError, CommandResult};
use crate::logging;
use crate::model_args::optional_model;
use crate::server_args::ServerArgs;
use crate::server_client::{PATIENCE, ServerClient};

/// The clients' own instructions and tools fill most of a shorter one.
const USEFUL_CONTEXT: usize = 32_768;
/// A long prompt can take an hour on a CPU.
const PATIENCE_MS: u64 = 3_600_000;
const NOT_A_CHAT_MODEL: &str = "an agent needs a chat model, and this one is an encoder";
const KEY_VARIABLE: &str = "HF2Q_AUTH_TOKEN";

/// Run a coding agent on a server of its own, or on one that is running
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hf2q launch claude Qwen/Qwen3.5-35B-A3B
  hf2q launch codex model.gguf --ctx 65536 -- exec 'List the files here'
  hf2q launch opencode --url http://127.0.0.1:8080")]
#[command(mut_args(|arg| optional_model(arg, Some("url"))))]
pub struct Args {
    #[arg(value_enum, ignore_case = true)]
    client: CodingAgent,

    #[command(flatten)]
    server: ServerArgs,

    /// Use a running server, with --auth-token as its key. MODEL is then optional, and names one of its models
    #[arg(long, value_name = "URL")]
    url: Option<String>,

    /// Arguments for the client
    #[arg(last = true, value_name = "ARGS")]
    client_args: Vec<OsString>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum CodingAgent {
    Claude,
    Codex,
    Opencode,
}

struct AgentSetup {
    url: String,
    key: String,
    model: String,
    context: usize,
    takes_images: bool,
}

pub fn run(args: &Args) -> CommandResult {
    let command = Command::new(args.client.program()?);
    let status = match &args.url {
        Some(url) => on_running_server(args, url, command)?,
        None => on_own_server(args, command)?,
    };
    let status = status
        .transpose()
        .map_err(|error| CommandError::new(format!("the client did not start: {error}")))?;
    Ok(status.and_then(|status| u8::try_from(status.code()?).ok()).map_or(ExitCode::FAILURE, ExitCode::from))
}

/// `None` if the server was told to stop before the client ended.
fn on_own_server(args: &Args, mut command: Command) -> Result<Option<io::Result<ExitStatus>>, CommandError> {
    // Only the client is meant to call this server, and any user of the machine could reach its port.
    let key = args.server.auth_token()?.map_or_else(random_key, Ok)?;
    let (server, library) = args.server.start(0, Some(key.clone()))?;
    let model = library.named().into_iter().find(|model| model.facts.task == ModelTask::Generate);
    let model = model.ok_or_else(|| CommandError::usage(NOT_A_CHAT_MODEL))?;
    let setup = AgentSetup {
        url: local_url(server.address()),
        key,
        model: model.id.clone(),
        context: model.context(),
        takes_images: model.facts.takes_images,
    };
    tracing::info!("serving {} at {}", setup.model, setup.url);
    prepare(args, &mut command, &setup, server.address().ip());
    Ok(server.run_beside(library, move || command.status())?)
}

fn on_running_server(
    args: &Args,
    url: &str,
    mut command: Command,
) -> Result<Option<io::Result<ExitStatus>>, CommandError> {
    let key = args.server.auth_token()?;
    let client = ServerClient::new(url, key.as_deref(), PATIENCE)?;
    let name = client.chat_model(args.server.model.name())?;
    // A checkpoint's context is settled only once the server has converted it.
    client.json("/tokenize", Some(&json!({"model": name, "prompt": ""})))?;
    let model = client.json(&format!("/v1/models/{}", utf8_percent_encode(&name, NON_ALPHANUMERIC)), None)?;
    let context = model["max_model_len"]
        .as_u64()
        .ok_or_else(|| CommandError::new(format!("{} is not an hf2q server: check --url", client.url)))?;
    let setup = AgentSetup {
        url: client.url,
        // The agents insist on a key.
        key: key.unwrap_or_else(|| "none".to_owned()),
        model: model["id"].as_str().map_or(name, str::to_owned),
        context: context as usize,
        takes_images: model["input_modalities"]
            .as_array()
            .is_some_and(|kinds| kinds.contains(&"image".into())),
    };
    prepare(args, &mut command, &setup, Ipv4Addr::LOCALHOST.into());
    // Ctrl-C is the client's to answer. This fails only where it is ignored already.
    _ = ctrlc::try_set_handler(|| {});
    Ok(Some(command.status()))
}

fn prepare(args: &Args, command: &mut Command, setup: &AgentSetup, local_address: IpAddr) {
    let context = setup.context;
    if context < USEFUL_CONTEXT {
        tracing::warn!(
            "a context of {context} tokens is short for an agent: {USEFUL_CONTEXT} or more works better"
        );
    }
    args.client.connect(command, setup);
    bypass_proxies(command.args(&args.client_args), local_address);
    logging::leave_the_terminal();
}

fn random_key() -> Result<String, CommandError> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .map_err(|error| CommandError::new(format!("cannot make a key: {error}. Pass --auth-token")))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}

fn local_url(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    format!("http://{address}")
}

fn bypass_proxies(command: &mut Command, address: IpAddr) {
    for name in ["NO_PROXY", "no_proxy"] {
        let others = std::env::var(name).ok().filter(|hosts| !hosts.is_empty()).map(|hosts| hosts + ",");
        command.env(name, format!("{}localhost,127.0.0.1,{address}", others.unwrap_or_default()));
    }
}

impl CodingAgent {
    /// Found before the model is loaded, which can take long.
    fn program(self) -> Result<PathBuf, CommandError> {
        let (name, package) = match self {
            Self::Claude => ("claude", "@anthropic-ai/claude-code"),
            Self::Codex => ("codex", "@openai/codex"),
            Self::Opencode => ("opencode", "opencode-ai"),
        };
        let endings: &[&str] = if cfg!(windows) { &["exe", "cmd"] } else { &[""] };
        let path = std::env::var_os("PATH").unwrap_or_default();
        let folders = std::env::split_paths(&path);
        let mut places = folders
            .flat_map(|folder| endings.iter().map(move |ending| folder.join(name).with_extension(ending)));
        let missing = || {
            CommandError::new(format!(
                "`{name}` is not on the PATH. Install it with `npm install -g {package}`"
            ))
        };
        places.find(|place| place.is_file()).ok_or_else(missing)
    }

    fn connect(self, command: &mut Command, setup: &AgentSetup) {
        command.env(KEY_VARIABLE, &setup.key);
        match self {
            Self::Claude => connect_claude(command, setup),
            Self::Codex => connect_codex(command, setup),
            Self::Opencode => connect_opencode(command, setup),
        }
    }
}

/// Keeps most of a short context for the prompt.
fn output_limit(context: usize) -> usize {
    (context / 4).min(32_000)
}

fn connect_claude(command: &mut Command, AgentSetup { url, key, model, context, .. }: &AgentSetup) {
    let models = ["MODEL", "DEFAULT_HAIKU_MODEL", "DEFAULT_SONNET_MODEL", "DEFAULT_OPUS_MODEL"];
    let models = models.map(|name| (format!("ANTHROPIC_{name}"), model.clone()));
    let others = [
        ("ANTHROPIC_BASE_URL", url.clone()),
        ("CLAUDE_CODE_SUBAGENT_MODEL", model.clone()),
        ("CLAUDE_CODE_MAX_CONTEXT_TOKENS", context.to_string()),
        ("CLAUDE_CODE_MAX_OUTPUT_TOKENS", output_limit(*context).to_string()),
        ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1".to_owned()),
        ("CLAUDE_CODE_USE_BEDROCK", "0".to_owned()),
        ("CLAUDE_CODE_USE_VERTEX", "0".to_owned()),
        ("CLAUDE_STREAM_IDLE_TIMEOUT_MS", PATIENCE_MS.to_string()),
        ("API_TIMEOUT_MS", PATIENCE_MS.to_string()),
    ];
    let variables: Vec<_> =
        models.into_iter().chain(others.map(|(name, value)| (name.to_owned(), value))).collect();
    command.envs(variables.clone()).env("ANTHROPIC_AUTH_TOKEN", key).env_remove("ANTHROPIC_API_KEY");
    // The user's own settings would outrank the environment. The key stays out of the arguments, which others can read.
    let settings: Map<_, _> = variables.into_iter().map(|(name, value)| (name, value.into())).collect();
    command.arg("--settings").arg(json!({"env": settings}).to_string());
}

fn connect_codex(command: &mut Command, AgentSetup { url, model, context, .. }: &AgentSetup) {
    // These JSON values are TOML too.
    let settings: [(&str, Value); _] = [
        ("model", model.as_str().into()),
        ("model_provider", "hf2q".into()),
        ("model_context_window", (*context).into()),
        ("web_search", "disabled".into()),
        ("model_providers.hf2q.name", "hf2q".into()),
        ("model_providers.hf2q.base_url", format!("{url}/v1").into()),
        ("model_providers.hf2q.wire_api", "responses".into()),
        ("model_providers.hf2q.env_key", KEY_VARIABLE.into()),
    ];
    for (name, value) in settings {
        command.arg("-c").arg(format!("{name}={value}"));
    }
}

fn connect_opencode(
    command: &mut Command,
    AgentSetup { url, model, context, takes_images, .. }: &AgentSetup,
) {
    let input = if *takes_images { &["text", "image"][..] } else { &["text"] };
    let provider = json!({
        "npm": "@ai-sdk/openai-compatible",
        "name": "hf2q",
        "options": {"baseURL": format!("{url}/v1"), "apiKey": format!("{{env:{KEY_VARIABLE}}}")},
        "models": {model: {
            "limit": {"context": context, "output": output_limit(*context)},
            "modalities": {"input": input, "output": ["text"]},
        }},
    });
    let named = format!("hf2q/{model}");
    let config = json!({"model": named, "small_model": named, "provider": {"hf2q": provider}});
    command.env("OPENCODE_CONFIG_CONTENT", config.to_string());
}
