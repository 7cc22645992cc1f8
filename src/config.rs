//! The config file. A setting is a flag's name, and stands for that flag where the command line does not give it.
//! Invariant: a setting that no command takes, or a value that its flag would refuse, is an error that names the file.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};
use toml::{Table, Value};

use crate::failure::CommandError;
use crate::input;

pub const VERSION: i64 = 1;
const MAX_BYTES: u64 = 1 << 20;
/// Outside a table, these settings describe the machine, and reach every command that has them.
pub const MACHINE: [&str; 5] = ["device", "threads", "isa", "memory", "cache-dir"];
/// The others reach only these commands, since a name such as `ctx` means something else to `eval`.
const ANSWERING: [&str; 4] = ["chat", "generate", "serve", "launch"];
/// These run whatever the file holds, so that it can be mended.
const MENDING: [&str; 3] = ["setup", "completions", "man"];
const NOT_SETTINGS: [&str; 4] = ["help", "config", "no-config", "repo"];

#[derive(clap::Args)]
#[command(next_help_heading = "The config file")]
pub struct ConfigArgs {
    /// Read settings from this file [default: ~/.config/hf2q/config.toml]
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,

    /// Read no config file
    #[arg(long, global = true, conflicts_with = "config")]
    no_config: bool,
}

impl ConfigArgs {
    /// Where the file is, or would be.
    pub fn path(&self) -> Option<PathBuf> {
        self.config
            .clone()
            .or_else(|| Some(hf2q_formats::xdg::config_home()?.join("hf2q").join("config.toml")))
    }

    /// `None` if there is none to read.
    pub fn read(&self, cli: &Command) -> Result<Option<ConfigFile>, CommandError> {
        let path = self.path().filter(|path| !self.no_config && (self.config.is_some() || path.exists()));
        path.map(|path| ConfigFile::read(&path, cli)).transpose()
    }
}

struct ConfigSetting {
    /// The table that it is in.
    command: Option<String>,
    flag: String,
    value: Value,
}

pub struct ConfigFile {
    pub path: PathBuf,
    settings: Vec<ConfigSetting>,
}

fn spelled(key: &str) -> String {
    key.trim_start_matches('-').to_ascii_lowercase().replace('_', "-")
}

/// A command's flag of this name, or that of one of its actions.
fn flag<'c>(command: &'c Command, name: &str) -> Option<&'c Arg> {
    let is_named = |arg: &&Arg| {
        arg.get_long() == Some(name) || arg.get_all_aliases().is_some_and(|all| all.contains(&name))
    };
    if NOT_SETTINGS.contains(&name) {
        return None;
    }
    let own = command.get_arguments().find(is_named);
    own.or_else(|| command.get_subcommands().find_map(|action| flag(action, name)))
}

impl ConfigSetting {
    fn reaches(&self, command: &str) -> bool {
        match &self.command {
            Some(own) => own == command,
            None => MACHINE.contains(&self.flag.as_str()) || ANSWERING.contains(&command),
        }
    }

    /// The words that stand for it on a command line.
    fn words(&self, arg: &Arg) -> Result<Vec<String>, String> {
        let word = |value: &Value| match value {
            Value::String(text) => Ok(format!("--{}={}", self.flag, with_home(text, arg))),
            Value::Integer(number) => Ok(format!("--{}={number}", self.flag)),
            Value::Float(number) => Ok(format!("--{}={number}", self.flag)),
            other => Err(format!("it cannot be of the type {}", other.type_str())),
        };
        match (arg.get_action(), &self.value) {
            (ArgAction::SetTrue, Value::Boolean(is_on)) => {
                Ok(is_on.then(|| format!("--{}", self.flag)).into_iter().collect())
            }
            (ArgAction::SetTrue, _) => Err("it must be true or false, with no quotes".to_owned()),
            (ArgAction::Append, Value::Array(values)) => values.iter().map(word).collect(),
            (_, value) => word(value).map(|word| vec![word]),
        }
    }

    fn check(&self, cli: &Command) -> Result<(), String> {
        let reached = || cli.get_subcommands().filter(|command| self.reaches(command.get_name()));
        let Some(arg) = reached().find_map(|command| flag(command, &self.flag)) else {
            return Err(match cli.get_subcommands().find(|command| flag(command, &self.flag).is_some()) {
                Some(other) => format!("it is not a setting here, but is one under [{}]", other.get_name()),
                None => "no command has such a flag. `hf2q COMMAND --help` lists them".to_owned(),
            });
        };
        // The flag alone, since what it needs beside it may be on the command line.
        let alone = Arg::new("value").long(self.flag.clone()).action(arg.get_action().clone());
        let alone =
            alone.value_parser(arg.get_value_parser().clone()).value_delimiter(arg.get_value_delimiter());
        let alone = if arg.is_ignore_case_set() { alone.ignore_case(true) } else { alone };
        let parsed =
            Command::new("hf2q").no_binary_name(true).arg(alone).try_get_matches_from(self.words(arg)?);
        parsed.map(drop).map_err(|error| match std::error::Error::source(&error) {
            Some(cause) => cause.to_string(),
            None => {
                error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").to_owned()
            }
        })
    }
}

/// No shell reads the file, so `~` is expanded here.
fn with_home(text: &str, arg: &Arg) -> String {
    let names_a_place = arg
        .get_value_names()
        .is_some_and(|names| ["DIR", "FILE", "PATH", "MODEL"].contains(&names[0].as_str()));
    match input::in_home(text) {
        Some(path) if names_a_place => path.to_string_lossy().into(),
        _ => text.to_owned(),
    }
}

impl ConfigFile {
    fn read(path: &Path, cli: &Command) -> Result<Self, CommandError> {
        let fault = |problem: String| {
            CommandError::usage(format!(
                "{}: {}\nMend the file, or pass --no-config",
                path.display(),
                problem.trim_end()
            ))
        };
        if path.metadata().is_ok_and(|found| found.len() > MAX_BYTES) {
            return Err(fault("it is over the limit of 1 MiB".to_owned()));
        }
        let table: Table =
            input::text_file(path)?.parse().map_err(|error: toml::de::Error| fault(error.to_string()))?;
        let mut settings = Vec::new();
        for (key, value) in table {
            match (spelled(&key), value) {
                (name, Value::Integer(VERSION)) if name == "version" => {}
                (name, Value::String(text)) if name == "version" && text.parse() == Ok(VERSION) => {}
                (name, _) if name == "version" => {
                    return Err(fault(format!(
                        "this hf2q reads only `version = {VERSION}`. A later one may read it"
                    )));
                }
                (command, Value::Table(own)) if cli.find_subcommand(&command).is_some() => {
                    let setting = |(key, value): (String, Value)| ConfigSetting {
                        command: Some(command.clone()),
                        flag: spelled(&key),
                        value,
                    };
                    settings.extend(own.into_iter().map(setting));
                }
                (_, Value::Table(_)) => return Err(fault(format!("[{key}] is not a command"))),
                (flag, value) => settings.push(ConfigSetting { command: None, flag, value }),
            }
        }
        for (nth, setting) in settings.iter().enumerate() {
            let is_twice = settings[..nth]
                .iter()
                .any(|other| other.command == setting.command && other.flag == setting.flag);
            let checked = if is_twice { Err("it is given twice".to_owned()) } else { setting.check(cli) };
            checked.map_err(|problem| fault(format!("`{}`: {problem}", setting.flag)))?;
        }
        Ok(Self { path: path.to_owned(), settings })
    }

    /// The words to add to a command line. Its own flags win, then the environment, then the command's table.
    fn words(&self, name: &str, command: &Command, given: &ArgMatches) -> Vec<String> {
        let is_given = |arg: &&Arg| {
            matches!(
                given.value_source(arg.get_id().as_str()),
                Some(ValueSource::CommandLine | ValueSource::EnvVariable)
            )
        };
        let mut settled: Vec<&Arg> = command.get_arguments().filter(is_given).collect();
        let mut words = Vec::new();
        let (own, general): (Vec<_>, Vec<_>) = self
            .settings
            .iter()
            .filter(|setting| setting.reaches(name))
            .partition(|setting| setting.command.is_some());
        for setting in own.into_iter().chain(general) {
            let Some(arg) = flag(command, &setting.flag) else { continue };
            let excludes = |a: &Arg, b: &Arg| a == b || command.get_arg_conflicts_with(a).contains(&b);
            if !settled.iter().any(|other| excludes(arg, other) || excludes(other, arg)) {
                words.extend(setting.words(arg).unwrap_or_default());
                settled.push(arg);
            }
        }
        words
    }
}

/// The command line, with the config file's settings among its words.
pub fn complete(mut cli: Command, mut words: Vec<OsString>) -> Result<Vec<OsString>, CommandError> {
    cli.build();
    // Whatever is wrong with the words themselves is left for the parser that follows.
    let Ok(matches) = cli.clone().ignore_errors(true).try_get_matches_from(&words) else { return Ok(words) };
    let Some((name, mut given)) = matches.subcommand().filter(|(name, _)| !MENDING.contains(name)) else {
        return Ok(words);
    };
    let Some(mut command) = cli.find_subcommand(name) else { return Ok(words) };
    if let Some((action, inner)) = given.subcommand()
        && let Some(action) = command.find_subcommand(action)
    {
        command = action;
        given = inner;
    }
    let args = ConfigArgs {
        config: given.get_one("config").cloned(),
        no_config: given.get_one("no_config").copied().unwrap_or(false),
    };
    let config = match args.read(&cli) {
        // It reports the fault itself.
        Err(_) if name == "doctor" => None,
        read => read?,
    };
    if let Some(config) = config
        && !command.has_subcommands()
    {
        let end = words.iter().position(|word| word == "--").unwrap_or(words.len());
        words.splice(end..end, config.words(name, command, given).into_iter().map(OsString::from));
    }
    Ok(words)
}
