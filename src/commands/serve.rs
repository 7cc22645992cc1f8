//! `hf2q serve`.

use std::collections::HashSet;
use std::path::PathBuf;
use std::process::ExitCode;

use hf2q_engine::embed::Embedder;
use hf2q_engine::{ChatTemplate, Engine, EngineOptions, STEP_ROWS};
use hf2q_server::{Access, AllowedOrigin, Models, Served, Server};

use crate::failure::{Failure, Outcome};
use crate::model_args::{ModelArgs, Opened, count};
use crate::output;

/// Serve a chat model, an embedding model or a reranker through OpenAI-compatible APIs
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

    /// An embedding model or a cross-encoder to serve beside MODEL; may be given several times
    #[arg(long, value_name = "MODEL")]
    embedding_model: Vec<String>,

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
    let models = start(args, template)?;
    let ids = models.ids().collect::<Vec<_>>().join(", ");
    server.run_models(models, |url| {
        // Clients do not need standard output, so the server goes on without it.
        drop(output::line(format!("serving {ids} at {url}")));
    })?;
    Ok(ExitCode::SUCCESS)
}

/// Encoders start first, since a chat model's context takes the memory that is left.
fn start(args: &Args, template: Option<ChatTemplate>) -> Result<Models, Failure> {
    let Opened { mut compute, model, id } = args.model.open()?;
    let mut encoders = Vec::new();
    for name in &args.embedding_model {
        encoders.push(args.model.open_named(name, &compute)?);
    }
    let mut ids = HashSet::from([&id]);
    if let Some((_, twice)) = encoders.iter().find(|(_, id)| !ids.insert(id)) {
        return Err(Failure::usage(format!(
            "two models have the id `{twice}`: serve it once, or rename a file"
        )));
    }
    let generator = if model.embeds() {
        if template.is_some() {
            return Err(Failure::usage(format!("{id} is an encoder, so it has no use for --chat-template")));
        }
        encoders.insert(0, (model, id));
        None
    } else {
        Some((model, id))
    };

    let mut models = Models::default();
    for (model, id) in encoders {
        let model =
            Embedder::start(&model, &compute).map_err(|error| Failure::new(format!("{id}: {error}")))?;
        model.claim_memory(&mut compute);
        models.embedders.push(Served { id, model });
    }
    if let Some((model, id)) = generator {
        let model = Engine::start(&model, &compute, EngineOptions { slots: args.max_slots, template })?;
        models.generator = Some(Served { id, model });
    }
    Ok(models)
}
