//! `hf2q ps` and `hf2q stop`.

use std::process::ExitCode;
use std::time::Duration;

use hf2q_engine::Size;
use indicatif::HumanDuration;
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::failure::{CommandError, CommandResult};
use crate::output;
use crate::server_client::{LISTING_PATIENCE, PATIENCE, ServerClient};

/// Ollama's API gives a date far off for a model that never expires.
const NEVER: Duration = Duration::from_secs(50 * 365 * 24 * 60 * 60);

/// Show the models that a running server has loaded
#[derive(clap::Args)]
#[command(after_help = "Example:\n  hf2q ps")]
pub struct PsArgs {
    #[command(flatten)]
    server: AddressArgs,

    /// Print one JSON value
    #[arg(long)]
    json: bool,
}

/// Have a running server unload a model, once its requests have ended
#[derive(clap::Args)]
#[command(after_help = "Example:\n  hf2q stop SmolLM2-135M-Instruct")]
pub struct StopArgs {
    #[arg(value_name = "MODEL", required = true)]
    models: Vec<String>,

    #[command(flatten)]
    server: AddressArgs,
}

#[derive(clap::Args)]
#[group(skip)]
struct AddressArgs {
    /// The server [default: the one on this machine]
    #[arg(long, value_name = "URL", conflicts_with = "port")]
    url: Option<String>,

    /// The port of the server on this machine
    #[arg(long, default_value_t = 8080)]
    port: u16,

    /// The server's key
    #[arg(long, value_name = "KEY", env = "HF2Q_AUTH_TOKEN", hide_env_values = true)]
    auth_token: Option<String>,
}

impl AddressArgs {
    fn client(&self, patience: Duration) -> Result<ServerClient, CommandError> {
        let url = self.url.clone().unwrap_or_else(|| format!("http://127.0.0.1:{}", self.port));
        ServerClient::new(&url, self.auth_token.as_deref(), patience)
    }
}

pub fn ps(args: &PsArgs) -> CommandResult {
    let client = args.server.client(LISTING_PATIENCE)?;
    let reply = client.json("/api/ps", None)?;
    let models = reply["models"]
        .as_array()
        .ok_or_else(|| CommandError::new(format!("{} is not an hf2q server: check --url", client.url)))?;
    if args.json {
        output::json(models)?;
        return Ok(ExitCode::SUCCESS);
    }
    let heading = ["model", "memory", "device", "context", "unloads"].map(str::to_owned);
    let rows: Vec<_> = [heading].into_iter().chain(models.iter().map(row)).collect();
    let width = rows.iter().map(|[name, ..]| name.chars().count()).max().unwrap_or(0);
    for [name, memory, device, context, unloads] in rows {
        output::line(format!("{name:<width$}  {memory:>10}  {device:<8} {context:>8}  {unloads}"))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn row(model: &Value) -> [String; 5] {
    let number = |key: &str| model[key].as_u64().unwrap_or(0);
    let device = match number("size_vram") {
        0 => "CPU".to_owned(),
        on_gpu if on_gpu >= number("size") => "GPU".to_owned(),
        on_gpu => format!("{:.0}% GPU", 100.0 * on_gpu as f64 / number("size") as f64),
    };
    let expiry = model["expires_at"].as_str().and_then(|text| text.parse::<Timestamp>().ok());
    let left =
        expiry.map(|expiry| Duration::try_from(expiry.duration_since(Timestamp::now())).unwrap_or_default());
    let unloads = match left {
        Some(left) if left < NEVER => format!("in {}", HumanDuration(left)),
        _ => "never".to_owned(),
    };
    let name = model["name"].as_str().unwrap_or_default().replace(char::is_control, "?");
    [name, Size(number("size")).to_string(), device, number("context_length").to_string(), unloads]
}

pub fn stop(args: &StopArgs) -> CommandResult {
    let client = args.server.client(PATIENCE)?;
    for model in &args.models {
        client.json("/api/generate", Some(&json!({"model": model, "keep_alive": 0, "stream": false})))?;
    }
    Ok(ExitCode::SUCCESS)
}
