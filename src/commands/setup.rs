//! `hf2q setup`.

use std::fmt::Write;
use std::process::ExitCode;

use clap::Command;
use hf2q_engine::{Compute, DeviceKind, Settings, Size};
use hf2q_formats::atomic;

use crate::config::{ConfigArgs, VERSION};
use crate::failure::{CommandError, CommandResult};
use crate::output;

/// Write a commented config file for this machine
#[derive(clap::Args)]
#[command(after_help = "Example:\n  hf2q setup")]
pub struct Args {
    /// Replace a file that is there, and keep it as config.toml.old
    #[arg(long)]
    force: bool,

    /// Print the file, and write nothing
    #[arg(long, conflicts_with = "force")]
    print: bool,
}

pub fn run(args: &Args, config: &ConfigArgs, cli: &Command) -> CommandResult {
    if args.print {
        output::text(text(cli)?)?;
        return Ok(ExitCode::SUCCESS);
    }
    let path = config
        .path()
        .ok_or_else(|| CommandError::usage("there is no home folder: name the file with --config"))?;
    if path.exists() && !args.force {
        let path = path.display();
        return Err(CommandError::new(format!(
            "{path} is already there: edit it, or pass --force to start again"
        )));
    }
    let text = text(cli)?;
    hf2q_formats::folders::create_parent(&path)?;
    if path.exists() {
        std::fs::copy(&path, path.with_added_extension("old"))
            .map_err(hf2q_formats::Error::writing(&path))?;
    }
    atomic::write(&path, text.as_bytes())?;
    output::line(path.display())?;
    Ok(ExitCode::SUCCESS)
}

/// Each setting comes with its flag's own help. Only those that suit any model are turned on.
fn text(cli: &Command) -> Result<String, CommandError> {
    let open = |device| Compute::open(Settings { device, ..Settings::default() });
    let best = open(DeviceKind::Auto)?;
    let cpu = open(DeviceKind::Cpu)?;
    let memory = best.memory();
    let quoted = |text: &str| format!("\"{text}\"");
    let share = |share: u64| quoted(&format!("{}GB", (memory / share / 1_000_000_000).max(1)));
    let general = [
        ("device", quoted("auto"), true),
        ("threads", std::thread::available_parallelism().map_or(1, usize::from).to_string(), false),
        ("memory", share(2), false),
        ("cache-dir", quoted("~/.cache/hf2q"), false),
        ("ctx", (if memory < 20_000_000_000 { 32_768 } else { 131_072 }).to_string(), false),
        ("kv-type", quoted("q8"), false),
        ("speculate", quoted("auto"), true),
    ];
    let serve = [
        ("host", quoted("127.0.0.1"), true),
        ("port", "8080".to_owned(), true),
        // With more memory, the default follows the device.
        ("max-slots", "4".to_owned(), memory < 12_000_000_000),
        ("kv-persist", quoted("~/.cache/hf2q/prompts"), false),
        ("cors-origins", format!("[{}]", quoted("http://localhost:3000")), false),
    ];
    let chat = [("system", quoted("Answer briefly."), false), ("temperature", "0.7".to_owned(), false)];

    let mut text = format!(
        "# hf2q's settings. Each has the name of a flag, and a flag on the command line wins.\n\
         # Those before the first table are for chat, generate, serve and launch. A table is for its own command.\n\
         #\n\
         # Models here run on {}, in up to {}.\n\
         # Without a GPU they run on {}. Presets of up to {} leave room for a context.\n\n\
         version = {VERSION}\n",
        best,
        Size(memory),
        cpu,
        Size(hf2q_convert::room_for_weights(memory)),
    );
    for (table, command, settings) in
        [("", "serve", &general[..]), ("\n[serve]\n", "serve", &serve), ("\n[chat]\n", "chat", &chat)]
    {
        text += table;
        for (name, value, is_on) in settings {
            let mut flags = cli.find_subcommand(command).into_iter().flat_map(Command::get_arguments);
            let help = flags.find(|flag| flag.get_long() == Some(name)).and_then(|flag| flag.get_help());
            _ = writeln!(
                text,
                "\n# {}\n{}{name} = {value}",
                help.expect("it is a flag"),
                if *is_on { "" } else { "# " }
            );
        }
    }
    Ok(text)
}
