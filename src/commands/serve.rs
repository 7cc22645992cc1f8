//! `hf2q serve`.

use std::path::PathBuf;
use std::process::ExitCode;

use hf2q_engine::{ChatTemplate, Engine, EngineOptions, STEP_ROWS};
use hf2q_server::{Access, AllowedOrigin, Server};

use crate::failure::{Failure, Outcome};
use crate::model_args::{ModelArgs, Opened, count};
use crate::output;

/// Serve a model through OpenAI-compatible APIs
#[derive(clap::Args)]
#[command(after_help = "Example:\n  hf2q serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8080")]
pub struct Args {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,

    /// The port to listen on; 0 picks a free one
    #[arg(long, default_value_t = 8080)]
    port: u16,

    /// How many requests generate at once; the others wait
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = count(1..=STEP_ROWS))]
    max_slots: usize,

    /// Require this key on every route but /health
    #[arg(long, value_name = "KEY", env = "HF2Q_AUTH_TOKEN", hide_env_values = true)]
    auth_token: Option<String>,

    /// Let web pages from these origins call the server, such as http://localhost:3000, or * for all
    #[arg(long, value_name = "ORIGINS", value_delimiter = ',')]
    cors_origins: Vec<AllowedOrigin>,

    /// A Jinja chat template to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,

    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: &Args) -> Outcome {
    // A key that was read from a file ends in a line break, which no header can carry.
    let auth_token = args.auth_token.as_ref().map(|token| token.trim().to_owned());
    if auth_token.as_deref() == Some("") {
        return Err(Failure::usage(
            "--auth-token or HF2Q_AUTH_TOKEN is empty: give a key, or unset it to need none",
        ));
    }
    let template = args.chat_template.as_deref().map(ChatTemplate::from_file).transpose()?;
    let server =
        Server::bind(&args.host, args.port, Access { auth_token, cors_origins: args.cors_origins.clone() })?;
    let Opened { compute, model, id } = args.model.open()?;
    let engine = Engine::start(&model, &compute, EngineOptions { slots: args.max_slots, template })?;
    server.run(engine, id.clone(), |url| {
        // Clients do not need standard output, so the server goes on without it.
        drop(output::line(format!("serving {id} at {url}")));
    })?;
    Ok(ExitCode::SUCCESS)
}
