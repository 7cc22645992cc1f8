//! llama-server's and llama-cli's flags, as people paste them. Each becomes ours, or an error that gives ours.

use std::ffi::OsString;

use clap::Command;

use crate::failure::CommandError;

const COMMANDS: [&str; 4] = ["serve", "chat", "generate", "launch"];

#[derive(Clone, Copy)]
enum Translation {
    /// Ours takes the same value.
    Renamed(&'static str),
    /// Neither takes a value.
    Switch(&'static str),
    HubName,
    Context,
    GpuLayers,
    /// It asks for what hf2q always does.
    Needless,
    /// The same, with an optional `on`, `off` or `auto` after it.
    NeedlessSwitch,
    Refused(&'static str),
}

const FLAGS: &[(&[&str], Translation)] = &[
    (&["-m"], Translation::Renamed("model")),
    (&["-hf", "-hfr", "--hf-repo"], Translation::HubName),
    (&["-c", "--ctx-size"], Translation::Context),
    (&["-ngl", "--gpu-layers", "--n-gpu-layers"], Translation::GpuLayers),
    (&["--api-key"], Translation::Renamed("auth-token")),
    (&["-np", "--parallel"], Translation::Renamed("max-slots")),
    (&["--temp"], Translation::Renamed("temperature")),
    (&["--n-predict", "--predict"], Translation::Renamed("max-tokens")),
    (&["-s"], Translation::Renamed("seed")),
    (&["-mm"], Translation::Renamed("mmproj")),
    (&["--no-mmproj"], Translation::Switch("--text-only")),
    (&["-md", "--model-draft", "-hfd", "--hf-repo-draft"], Translation::Renamed("draft")),
    (&["--chat-template-file"], Translation::Renamed("chat-template")),
    (&["-sys", "--system-prompt"], Translation::Renamed("system")),
    (&["--sleep-idle-seconds"], Translation::Renamed("idle-unload")),
    (
        &[
            "--jinja",
            "--embedding",
            "--embeddings",
            "--rerank",
            "--reranking",
            "--metrics",
            "-cb",
            "--cont-batching",
        ],
        Translation::Needless,
    ),
    (&["-fa", "--flash-attn"], Translation::NeedlessSwitch),
    (&["-hff", "--hf-file"], Translation::Refused("name the file in MODEL: OWNER/NAME/FILE.gguf")),
    (
        &["-ctk", "-ctv", "--cache-type-k", "--cache-type-v"],
        Translation::Refused("use --kv-type f16, q8 or f32"),
    ),
    (&["-a", "--alias"], Translation::Refused("name the model with [models.NAME] in the config file")),
    (
        &["--chat-template-kwargs", "--reasoning-format", "--reasoning-budget"],
        Translation::Refused(
            "leave it out, and send `reasoning_effort` or `chat_template_kwargs` in a request",
        ),
    ),
    (&["--no-mmap", "--mlock"], Translation::Refused("leave it out: hf2q chooses how to hold the weights")),
    (&["-v", "--verbose"], Translation::Refused("set RUST_LOG=hf2q=debug")),
    (&["--api-key-file"], Translation::Refused("set HF2Q_AUTH_TOKEN, or pass --auth-token")),
    (
        &["-b", "-ub", "--batch-size", "--ubatch-size"],
        Translation::Refused("leave it out: hf2q sizes its steps itself"),
    ),
    (
        &["-ot", "--override-tensor", "-cmoe", "--cpu-moe", "-ncmoe", "--n-cpu-moe", "--models-max"],
        Translation::Refused(
            "leave it out: hf2q keeps within --memory, and places what a GPU cannot hold by itself",
        ),
    ),
];

/// The command line with our flags in place of theirs. The value of one of ours is never taken for a flag.
pub fn translate(cli: &Command, words: Vec<OsString>) -> Result<Vec<OsString>, CommandError> {
    let mut ours = Vec::new();
    let mut command = cli;
    let mut words = words.into_iter().peekable();
    ours.extend(words.next());
    while let Some(word) = words.next() {
        let text = word.to_str().unwrap_or_default();
        let (flag, attached) = match text.split_once('=') {
            Some((flag, value)) => (flag, Some(OsString::from(value))),
            None => (text, None),
        };
        let translation = FLAGS.iter().find(|(flags, _)| flags.contains(&flag));
        let Some(&(_, translation)) = translation.filter(|_| COMMANDS.contains(&command.get_name())) else {
            let has_value = takes_a_value(command, text) || takes_a_value(cli, text);
            let is_last = text == "--";
            if command.get_name() == cli.get_name() {
                command = cli.find_subcommand(text).unwrap_or(cli);
            }
            ours.push(word);
            if is_last {
                break;
            } else if has_value {
                ours.extend(words.next());
            }
            continue;
        };
        let mut value = || {
            let value = attached.clone().or_else(|| words.next());
            value.ok_or_else(|| CommandError::usage(format!("{flag} needs a value")))
        };
        match translation {
            Translation::Renamed(name) => ours.push(joined(&format!("--{name}="), value()?)),
            Translation::Switch(word) => ours.push(word.into()),
            Translation::HubName => {
                let name = value()?;
                let host = if name.to_str().is_some_and(hf2q_hub::is_address) { "" } else { "hf.co/" };
                ours.push(joined(&format!("--model={host}"), name));
            }
            // To llama.cpp, 0 is the trained length, which is our default.
            Translation::Context => {
                ours.extend(Some(value()?).filter(|ctx| ctx != "0").map(|ctx| joined("--ctx=", ctx)))
            }
            Translation::GpuLayers => ours.extend(device_for(flag, &value()?.to_string_lossy())?),
            Translation::Needless => {}
            Translation::NeedlessSwitch => {
                words.next_if(|next| next == "on" || next == "off" || next == "auto");
            }
            Translation::Refused(remedy) => {
                return Err(CommandError::usage(format!("{flag} is llama.cpp's flag. For hf2q, {remedy}")));
            }
        }
    }
    ours.extend(words);
    Ok(ours)
}

fn joined(start: &str, value: OsString) -> OsString {
    let mut word = OsString::from(start);
    word.push(value);
    word
}

fn takes_a_value(command: &Command, word: &str) -> bool {
    command.get_arguments().filter(|arg| arg.get_action().takes_values()).any(|arg| {
        arg.get_long().is_some_and(|long| word == format!("--{long}"))
            || arg.get_short().is_some_and(|short| word == format!("-{short}"))
    })
}

/// hf2q puts on the GPU as much as fits, so only none at all needs a flag.
fn device_for(flag: &str, layers: &str) -> Result<Option<OsString>, CommandError> {
    match layers.parse::<i64>() {
        Ok(0) => Ok(Some("--device=cpu".into())),
        Ok(1..99) => {
            tracing::info!("{flag} {layers}: hf2q puts as much on the GPU as fits, or as --memory allows");
            Ok(None)
        }
        Ok(_) => Ok(None),
        Err(_) if ["all", "auto"].contains(&layers) => Ok(None),
        Err(_) => {
            Err(CommandError::usage(format!("{flag} takes a number, not `{layers}`. Ours is --device")))
        }
    }
}
