//! `hf2q completions` and `hf2q man`, which are made from the flags themselves.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::Command;
use clap_complete::Shell;

use crate::failure::CommandResult;
use crate::output;

/// Print a shell's completions
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hf2q completions bash > ~/.local/share/bash-completion/completions/hf2q
  hf2q completions zsh > \"${fpath[1]}/_hf2q\"")]
pub struct Completions {
    #[arg(value_enum, ignore_case = true)]
    shell: Shell,
}

/// Print the man page, or write one for each command
#[derive(clap::Args)]
#[command(after_help = "Example:\n  hf2q man --output ~/.local/share/man/man1")]
pub struct Man {
    /// Write hf2q.1, hf2q-serve.1 and the others into this folder
    #[arg(long, short, value_name = "DIR")]
    output: Option<PathBuf>,
}

pub fn completions(args: &Completions, mut cli: Command) -> CommandResult {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut cli, "hf2q", &mut script);
    output::text(String::from_utf8_lossy(&script))?;
    Ok(ExitCode::SUCCESS)
}

pub fn man(args: &Man, cli: Command) -> CommandResult {
    if let Some(folder) = &args.output {
        let written = std::fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(cli, folder));
        written.map_err(hf2q_formats::Error::writing(folder))?;
    } else {
        let mut page = Vec::new();
        clap_mangen::Man::new(cli).render(&mut page)?;
        output::text(String::from_utf8_lossy(&page))?;
    }
    Ok(ExitCode::SUCCESS)
}
