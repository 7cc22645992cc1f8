//! `hf2q serve`.

use std::process::ExitCode;
use std::time::Duration;

use crate::failure::CommandResult;
use crate::output;
use crate::server_args::ServerArgs;

const USUAL_PORT: u16 = 8080;

/// Serve chat models, embedding models and rerankers through OpenAI's and Anthropic's APIs
#[derive(clap::Args)]
#[command(after_help = "Example:\n  hf2q serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8080")]
pub struct Args {
    /// How long running requests may go on after Ctrl-C or SIGTERM
    #[arg(long, value_name = "SECONDS", default_value_t = 25)]
    drain_timeout: u32,

    #[command(flatten)]
    server: ServerArgs,
}

pub fn run(args: &Args) -> CommandResult {
    let (server, models) = args.server.start(USUAL_PORT, args.server.auth_token()?)?;
    let line =
        format!("serving {} at http://{}", models.ids().collect::<Vec<_>>().join(", "), server.address());
    // Clients do not need standard output, so the server goes on without it.
    server.run(models, Duration::from_secs(args.drain_timeout.into()), || drop(output::line(line)))?;
    Ok(ExitCode::SUCCESS)
}
