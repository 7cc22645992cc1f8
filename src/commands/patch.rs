//! `hf2q gguf-patch`.

use std::path::PathBuf;
use std::process::ExitCode;

use hf2q_engine::ChatTemplate;
use hf2q_formats::gguf::patch::Patch;
use hf2q_formats::gguf::{Assignment, Metadata, Value};

use super::info::brief;
use crate::failure::{CommandError, CommandResult};
use crate::{input, output, progress};

const TEMPLATE: &str = "tokenizer.chat_template";

/// Change a GGUF file's metadata, and leave its tensors as they are
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  hf2q gguf-patch model.gguf --set tokenizer.ggml.eos_token_id=2 --chat-template fixed.jinja"
)]
#[command(group = clap::ArgGroup::new("changes").required(true).multiple(true))]
pub struct Args {
    /// A GGUF file, or the first of a split set
    file: PathBuf,

    /// Set a key, in the type that it has. KEY:TYPE=VALUE names a type, such as u32, f32, bool, string
    /// or [i32]; an array is JSON
    #[arg(long, value_name = "KEY=VALUE", group = "changes")]
    set: Vec<Assignment>,

    /// Remove a key
    #[arg(long, value_name = "KEY", group = "changes")]
    remove: Vec<String>,

    /// Use this Jinja file as the chat template
    #[arg(long, value_name = "FILE", group = "changes")]
    chat_template: Option<PathBuf>,

    /// The file to write, or a folder for it [default: FILE itself, which is replaced in one step]
    #[arg(long, short, value_name = "PATH")]
    output: Option<PathBuf>,
}

fn changes<'a>(args: &'a Args, metadata: &Metadata) -> Result<Vec<(&'a str, Option<Value>)>, CommandError> {
    let mut changes = Vec::new();
    for key in &args.remove {
        if metadata.get(key).is_none() {
            let file = args.file.display();
            return Err(CommandError::new(format!("{file} has no key `{key}`. `hf2q info` lists its keys")));
        }
        changes.push((key.as_str(), None));
    }
    for assignment in &args.set {
        changes
            .push((assignment.key.as_str(), Some(assignment.value(metadata).map_err(CommandError::usage)?)));
    }
    if let Some(path) = &args.chat_template {
        let source = input::text_file(path)?;
        if source.trim().is_empty() {
            return Err(CommandError::new(format!("{} is empty. Name a Jinja template", path.display())));
        }
        ChatTemplate::new(&source)
            .map_err(|error| CommandError::new(format!("{}: {error}", path.display())))?;
        changes.push((TEMPLATE, Some(source.into())));
    }
    Ok(changes)
}

pub fn run(args: &Args) -> CommandResult {
    let mut patch = Patch::open(&args.file)?;
    let mut notes = Vec::new();
    for (key, value) in changes(args, patch.metadata())? {
        notes.push(match (patch.metadata().get(key), &value) {
            (_, None) => format!("removed {key}"),
            (None, Some(new)) => format!("added {key}: {} {}", new.type_name(), brief(new)),
            (Some(old), Some(new)) => format!("changed {key}: {} to {}", brief(old), brief(new)),
        });
        patch.change(key, value).map_err(CommandError::usage)?;
    }
    let target = match &args.output {
        Some(folder) if hf2q_formats::folders::names_a_folder(folder) => {
            let path = folder.join(args.file.file_name().unwrap_or_default());
            if path.canonicalize().is_ok_and(|there| args.file.canonicalize().ok() != Some(there)) {
                return Err(CommandError::new(format!(
                    "{} exists. To replace it, name it with `-o`",
                    path.display()
                )));
            }
            path
        }
        other => other.as_ref().unwrap_or(&args.file).clone(),
    };
    progress::tidy_on_interrupt();
    let written = patch.write(&target)?;
    for note in notes {
        tracing::info!("{note}");
    }
    output::line(written.display())?;
    Ok(ExitCode::SUCCESS)
}
