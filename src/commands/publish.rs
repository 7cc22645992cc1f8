//! `hf2q publish`.

use std::path::PathBuf;
use std::process::ExitCode;

use hf2q_convert::{Activity, ProgressUpdate};
use hf2q_hub::{DownloadProgress, Hub, PublishOptions, RepoName};
use indicatif::HumanBytes;
use serde_json::json;

use crate::failure::{CommandError, CommandResult};
use crate::{output, progress};

/// Upload a converted folder to the Hugging Face Hub
///
/// It needs a token that may write, in HF_TOKEN. If it is stopped, the same command goes on from there.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  hf2q publish My-Model-GGUF --to my-name/My-Model-GGUF")]
pub struct Args {
    /// A folder with GGUF files or an MLX model. All its files are sent, but for hidden ones
    folder: PathBuf,

    /// The repository, which is made if it is not there
    #[arg(long, value_name = "OWNER/NAME")]
    to: RepoName,

    /// Make a new repository public, or add to one that is [default: private]
    #[arg(long)]
    public: bool,

    /// The commit's summary
    #[arg(long, value_name = "TEXT", default_value = "Upload with hf2q")]
    message: String,

    /// List the files, and send nothing
    #[arg(long)]
    dry_run: bool,

    /// Print one JSON value
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> CommandResult {
    if args.message.trim().is_empty() {
        return Err(CommandError::usage("`--message` is empty. Give a summary, or leave it out"));
    }
    if args.dry_run {
        return list(args);
    }
    let hub = Hub::from_env()?;
    let options = PublishOptions { repo: &args.to, is_public: args.public, message: &args.message };
    progress::tidy_on_interrupt();
    let published = progress::shown(|report| {
        hf2q_hub::publish(&hub, &args.folder, &options, &|DownloadProgress { name, done, total }| {
            report(ProgressUpdate { activity: Activity::Upload, name, done, total });
        })
    })?;
    let kind = if published.is_private { "private" } else { "public" };
    match published.changed.len() {
        0 => tracing::info!("the {kind} repository {} has all these files already", args.to),
        count => tracing::info!("committed {count} files to the {kind} repository {}", args.to),
    }
    if args.json {
        output::json(&json!({
            "url": published.url, "private": published.is_private, "commit": published.commit,
            "changed": published.changed,
        }))?;
    } else {
        output::line(published.url)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn list(args: &Args) -> CommandResult {
    let files = hf2q_hub::files_to_publish(&args.folder)?;
    if args.json {
        let files: Vec<_> =
            files.iter().map(|file| json!({ "name": file.name, "bytes": file.bytes })).collect();
        output::json(&json!({ "files": files }))?;
        return Ok(ExitCode::SUCCESS);
    }
    for file in &files {
        output::line(format!("{:>12}  {}", HumanBytes(file.bytes).to_string(), file.name))?;
    }
    let bytes = files.iter().map(|file| file.bytes).sum();
    output::line(format!("\nwould send {} to {}", HumanBytes(bytes), args.to))?;
    Ok(ExitCode::SUCCESS)
}
