//! `hf2q serve`.

use std::process::ExitCode;
use std::time::Duration;

use crate::failure::CommandResult;
use crate::model_args::optional_model;
use crate::output;
use crate::server_args::ServerArgs;

const USUAL_PORT: u16 = 8080;

/// Serve chat models, embedding models and rerankers through OpenAI's, Anthropic's and Ollama's APIs
///
/// With no MODEL, it offers every model in the library, and loads one when a request names it.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hf2q serve
  hf2q serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8080")]
#[command(mut_args(|arg| optional_model(arg, None)))]
pub struct Args {
    /// How long running requests may go on after Ctrl-C or SIGTERM
    #[arg(long, value_name = "SECONDS", default_value_t = 25)]
    drain_timeout: u32,

    #[command(flatten)]
    server: ServerArgs,
}

pub fn run(args: &Args) -> CommandResult {
    let (server, library) = args.server.start(USUAL_PORT, args.server.auth_token()?)?;
    let mut offered: Vec<_> = library.named().iter().map(|model| model.id.clone()).collect();
    if library.offers_all() {
        offered.insert(0, "the library".to_owned());
    }
    let line = format!("serving {} at http://{}", offered.join(", "), server.address());
    // Clients do not need standard output, so the server goes on without it.
    server.run(library, Duration::from_secs(args.drain_timeout.into()), || drop(output::line(line)))?;
    Ok(ExitCode::SUCCESS)
}
