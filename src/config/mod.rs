//! The config file. A setting is a flag's name, and stands for that flag where the command line does not give it.
//! Invariant: a setting that no command takes, or a value that its flag would refuse, is an error that names the file.

pub mod models;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};
use toml::{Table, Value};

use self::models::{MODEL_FLAGS, NamedSettings};
use crate::failure::CommandError;
use crate::input;

pub const VERSION: i64 = 1;
const MAX_BYTES: u64 = 1 << 20;
/// Outside a table, these settings describe the machine, and reach every command that has them.
pub const MACHINE: [&str; 6] = ["device", "threads", "isa", "memory", "cache-dir", "models-dir"];
/// The others reach only these commands, since a name such as `ctx` means something else to `eval`.
const ANSWERING: [&str; 4] = ["chat", "generate", "serve", "launch"];
/// These may have several models, each with settings of its own.
const SERVING: [&str; 2] = ["serve", "launch"];
/// These talk to a running server, and find it by the settings below, also where those are under `[serve]`.
const CLIENTS: [&str; 2] = ["ps", "stop"];
const ADDRESS: [&str; 3] = ["url", "port", "auth-token"];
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

/// Where a setting is in the file. Of two that reach a command, the earlier kind wins.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum ConfigTable {
    Model(String),
    Command(String),
    Top,
}

struct ConfigSetting {
    table: ConfigTable,
    flag: String,
    value: Value,
}

pub struct ConfigFile {
    pub path: PathBuf,
    settings: Vec<ConfigSetting>,
    /// The names under `[models]`.
    models: Vec<String>,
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
        let finds_a_server = CLIENTS.contains(&command) && ADDRESS.contains(&self.flag.as_str());
        match &self.table {
            ConfigTable::Model(_) => ANSWERING.contains(&command),
            ConfigTable::Command(own) if own == "serve" && finds_a_server => true,
            ConfigTable::Command(own) if own == "cache" && ["list", "rm"].contains(&command) => true,
            ConfigTable::Command(own) => own == command,
            ConfigTable::Top => {
                MACHINE.contains(&self.flag.as_str()) || ANSWERING.contains(&command) || finds_a_server
            }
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
        if matches!(self.table, ConfigTable::Model(_)) && !MODEL_FLAGS.contains(&self.flag.as_str()) {
            return Err(match self.value {
                Value::Table(_) => "a name with a dot needs quotes, as in [models.\"qwen3.5\"]".to_owned(),
                _ => format!("it is not a setting of one model. Those are {}", MODEL_FLAGS.join(", ")),
            });
        }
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
        let mut models = Vec::<String>::new();
        let mut add = |table: ConfigTable, own: Table| {
            let setting = |(key, value): (String, Value)| ConfigSetting {
                table: table.clone(),
                flag: spelled(&key),
                value,
            };
            settings.extend(own.into_iter().map(setting));
        };
        for (key, value) in table {
            match (spelled(&key), value) {
                (name, Value::Integer(VERSION)) if name == "version" => {}
                (name, Value::String(text)) if name == "version" && text.parse() == Ok(VERSION) => {}
                (name, _) if name == "version" => {
                    return Err(fault(format!(
                        "this hf2q reads only `version = {VERSION}`. A later one may read it"
                    )));
                }
                (name, Value::Table(tables)) if name == "models" => {
                    for (name, own) in tables {
                        let Value::Table(own) = own else {
                            return Err(fault(format!(
                                "`{name}` is not a table: write [models.NAME], and its settings below"
                            )));
                        };
                        if name.trim().is_empty()
                            || models.iter().any(|other| other.eq_ignore_ascii_case(&name))
                        {
                            return Err(fault(format!("[models.\"{name}\"] needs a name of its own")));
                        }
                        add(ConfigTable::Model(name.clone()), own);
                        models.push(name);
                    }
                }
                (name, Value::Table(own)) => match cli.find_subcommand(&name) {
                    Some(command) => add(ConfigTable::Command(command.get_name().to_owned()), own),
                    None => return Err(fault(format!("[{key}] is not a command"))),
                },
                (_, value) => add(ConfigTable::Top, Table::from_iter([(key, value)])),
            }
        }
        let mut seen = BTreeSet::new();
        for setting in &settings {
            let is_twice = !seen.insert((&setting.table, &setting.flag));
            let checked = if is_twice { Err("it is given twice".to_owned()) } else { setting.check(cli) };
            let place = match &setting.table {
                ConfigTable::Model(name) => format!("[models.{name}] "),
                _ => String::new(),
            };
            checked.map_err(|problem| fault(format!("{place}`{}`: {problem}", setting.flag)))?;
        }
        Ok(Self { path: path.to_owned(), settings, models })
    }

    /// A model's own setting that names a file or another model.
    fn place_in(&self, model: &str, flag: &str) -> Option<String> {
        let table = ConfigTable::Model(model.to_owned());
        let setting = self.settings.iter().find(|setting| setting.table == table && setting.flag == flag)?;
        let text = setting.value.as_str()?;
        Some(input::in_home(text).map_or_else(|| text.to_owned(), |path| path.to_string_lossy().into()))
    }

    /// The words to add to a command line. Its own flags win, then the environment, then the table of
    /// `model`, then the command's.
    fn words(&self, name: &str, command: &Command, given: &ArgMatches, model: Option<&str>) -> Vec<String> {
        let is_given = |arg: &&Arg| {
            matches!(
                given.value_source(arg.get_id().as_str()),
                Some(ValueSource::CommandLine | ValueSource::EnvVariable)
            )
        };
        let mut settled: Vec<&Arg> = command.get_arguments().filter(is_given).collect();
        let mut words = Vec::new();
        let applies = |setting: &&ConfigSetting| match &setting.table {
            ConfigTable::Model(own) => model == Some(own) && setting.flag != "model",
            _ => setting.reaches(name),
        };
        let mut settings: Vec<_> = self.settings.iter().filter(applies).collect();
        // A command's own table wins over one that it borrows, as `ps` does from `serve`.
        let is_borrowed = |table: &ConfigTable| matches!(table, ConfigTable::Command(own) if own != name);
        settings.sort_by_key(|setting| {
            (setting.table == ConfigTable::Top, is_borrowed(&setting.table), &setting.table)
        });
        for setting in settings {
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

/// Reads the command line, with the config file's settings among its words. A fault in the words ends the process.
pub fn parse(mut cli: Command, words: Vec<OsString>) -> Result<ArgMatches, CommandError> {
    cli.build();
    let plain = || Ok(cli.clone().get_matches_from(&words));
    // Whatever is wrong with the words themselves is left for the parser that follows.
    let Ok(matches) = cli.clone().ignore_errors(true).try_get_matches_from(&words) else { return plain() };
    let Some((name, mut given)) = matches.subcommand().filter(|(name, _)| !MENDING.contains(name)) else {
        return plain();
    };
    let Some(mut command) = cli.find_subcommand(name) else { return plain() };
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
    let Some(config) = config else { return plain() };
    if command.has_subcommands() {
        return plain();
    }
    let with_settings = |model: Option<&str>| {
        let end = words.iter().position(|word| word == "--").unwrap_or(words.len());
        let mut words = words.clone();
        words.splice(end..end, config.words(name, command, given, model).into_iter().map(OsString::from));
        cli.clone().get_matches_from(words)
    };
    let general = with_settings(None);
    let named = |model: &String| NamedSettings {
        name: model.clone(),
        model: config.place_in(model, "model").unwrap_or_else(|| model.clone()),
        draft: config.place_in(model, "draft"),
        projector: config.place_in(model, "mmproj").map(PathBuf::from),
        arguments: if SERVING.contains(&name) {
            with_settings(Some(model)).remove_subcommand().map(|(_, own)| own)
        } else {
            None
        },
    };
    models::set(config.models.iter().map(named).collect());

    // A command with one model takes that model's settings for its own.
    if ANSWERING.contains(&name)
        && !SERVING.contains(&name)
        && let Some((_, own)) = general.subcommand()
        && let Some(model) = own.get_one::<String>("model").or(own.get_one("model_flag"))
        && let Some(named) = models::find(model)
    {
        return Ok(with_settings(Some(&named.name)));
    }
    Ok(general)
}
