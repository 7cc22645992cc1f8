//! The arguments of the commands that run a server.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use clap::FromArgMatches;
use hf2q_engine::{Defaults, Persistence, STEP_ROWS, Size};
use hf2q_library::{ConfiguredModel, KeepAlive, Library, LibraryOptions, ModelSettings, ModelToServe};
use hf2q_server::{AccessPolicy, AllowedOrigin, ImageHost, Server};

use crate::config::models;
use crate::failure::CommandError;
use crate::library_args::LocatedModel;
use crate::model_args::{ModelArgs, count};
use crate::progress;
use crate::sampling_args::SamplingArgs;

const CACHE: &str = "The prefix cache";

#[derive(clap::Args)]
#[group(skip)]
pub struct ServerArgs {
    #[command(flatten)]
    pub model: ModelArgs,

    /// Further models, each loaded when a request names it
    #[arg(value_name = "MODEL")]
    more_models: Vec<String>,

    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1", help_heading = SERVING)]
    host: String,

    /// The port to listen on; 0 picks a free one [default: 8080, and 0 for launch]
    #[arg(long, help_heading = SERVING)]
    port: Option<u16>,

    /// How many requests generate at once; the others wait [default: 8, and up to 32 on a graphics card]
    #[arg(long, value_name = "N", value_parser = count(1..=STEP_ROWS), help_heading = SERVING)]
    max_slots: Option<usize>,

    /// Require this key on every route but /health and /readyz
    #[arg(long, value_name = "KEY", env = "HF2Q_AUTH_TOKEN", hide_env_values = true, help_heading = SERVING)]
    auth_token: Option<String>,

    /// Listen beyond this machine with no key
    #[arg(long, help_heading = SERVING)]
    allow_unauthenticated: bool,

    /// Let web pages from these origins call the server, such as http://localhost:3000, or * for all
    #[arg(long, value_name = "ORIGINS", value_delimiter = ',', help_heading = SERVING)]
    cors_origins: Vec<AllowedOrigin>,

    /// Fetch the images that requests name from these hosts, such as example.com, localhost:9000 or *.example.com
    #[arg(long, value_name = "HOSTS", value_delimiter = ',', help_heading = SERVING)]
    image_hosts: Vec<ImageHost>,

    /// A Jinja chat template to use in place of each model's own
    #[arg(long, value_name = "FILE", help_heading = SERVING)]
    chat_template: Option<PathBuf>,

    /// A system message for conversations that begin with none
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, help_heading = SERVING)]
    system: Option<String>,

    /// An embedding model or a cross-encoder to serve beside MODEL; may be given several times
    #[arg(long, value_name = "MODEL", help_heading = SERVING)]
    embedding_model: Vec<String>,

    /// Unload a model that has had no request for this long; -1 for never [default: 300, and never for a MODEL]
    #[arg(long, value_name = "SECONDS", allow_negative_numbers = true, value_parser = keep_alive, help_heading = SERVING)]
    idle_unload: Option<KeepAlive>,

    /// Cut an input that is too long for an embedding model or a cross-encoder, unless its request says otherwise
    #[arg(long, help_heading = SERVING)]
    truncate: bool,

    /// The memory for each model's running requests and cache together [default: from --memory]
    #[arg(long, value_name = "SIZE", help_heading = CACHE)]
    kv_cache_budget: Option<Size>,

    /// Keep the cache in this folder too, so that it outlives the server
    #[arg(long, value_name = "DIR", help_heading = CACHE)]
    kv_persist: Option<PathBuf>,

    /// The most that the folder may hold
    #[arg(long, value_name = "SIZE", default_value = "20GB", requires = "kv_persist", help_heading = CACHE)]
    kv_persist_budget: Size,

    #[command(flatten, next_help_heading = "Sampling, where a request does not say")]
    sampling: SamplingArgs,
}

const SERVING: &str = "Serving";

fn keep_alive(text: &str) -> Result<KeepAlive, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    match seconds {
        Some(time) => Ok(KeepAlive::For(time)),
        None if text == "-1" => Ok(KeepAlive::Forever),
        None => Err("give a number of seconds, such as 300, or -1 for never".to_owned()),
    }
}

impl ServerArgs {
    pub fn auth_token(&self) -> Result<Option<String>, CommandError> {
        // A key that was read from a file ends in a line break, which no header can carry.
        match self.auth_token.as_deref().map(str::trim) {
            Some("") => Err(CommandError::usage(
                "--auth-token or HF2Q_AUTH_TOKEN is empty: give a key, or unset it to need none",
            )),
            token => Ok(token.map(str::to_owned)),
        }
    }

    /// Checks all that it can before any model is downloaded.
    pub fn start(
        &self,
        usual_port: u16,
        auth_token: Option<String>,
    ) -> Result<(Server, Arc<Library>), CommandError> {
        let settings = self.settings()?;
        settings.read_template()?;
        let offers_all = self.model.name().is_none();
        if offers_all && (settings.draft.is_some() || settings.projector.is_some()) {
            return Err(CommandError::usage(
                "--draft and --mmproj belong to one model: name a MODEL, or set them under [models.NAME]",
            ));
        }
        let folders = self.model.library.folders();
        if let Some(folder) = folders.models_dirs.iter().find(|folder| !folder.is_dir()) {
            return Err(CommandError::usage(format!("--models-dir {} is not a folder", folder.display())));
        }
        let configured = models::all().iter().map(|named| {
            let settings = self.further_settings(&named.name)?;
            Ok(ConfiguredModel { name: named.name.clone(), model: named.model.clone(), settings })
        });
        let configured = configured.collect::<Result<_, CommandError>>()?;
        let persistence =
            self.kv_persist.clone().map(|folder| Persistence { folder, budget: self.kv_persist_budget.0 });
        if let Some(persistence) = &persistence {
            persistence.prepare()?;
        }
        let access = AccessPolicy {
            auth_token,
            cors_origins: self.cors_origins.clone(),
            allows_unauthenticated: self.allow_unauthenticated,
            image_hosts: self.image_hosts.clone(),
        };
        let server = Server::bind(&self.host, self.port.unwrap_or(usual_port), access);
        let server = server.map_err(|error| match error {
            hf2q_server::Error::Unguarded(_) => CommandError::usage(error),
            _ => CommandError::new(error),
        })?;
        let named = self.named_models()?;
        let options = LibraryOptions {
            device: self.model.device(),
            folders,
            offers_all,
            settings,
            configured,
            persistence,
        };
        let library = progress::shown(|report| Library::start(options, named, report));
        Ok((server, library.map_err(CommandError::classified)?))
    }

    fn named_models(&self) -> Result<Vec<ModelToServe>, CommandError> {
        let to_serve = |name: &str, settings, is_embedder| {
            let LocatedModel { model, id } = self.model.library.locate(name)?;
            Ok::<_, CommandError>(ModelToServe { name: model, id, settings, is_embedder })
        };
        let mut named = Vec::new();
        if let Some(first) = self.model.name() {
            named.push(to_serve(first, self.settings_of(first)?, false)?);
        }
        for (names, is_embedder) in [(&self.more_models, false), (&self.embedding_model, true)] {
            for name in names {
                named.push(to_serve(name, self.further_settings(name)?, is_embedder)?);
            }
        }
        Ok(named)
    }

    fn settings(&self) -> Result<ModelSettings, CommandError> {
        let defaults = Defaults {
            system: self.system.clone(),
            sampling: self.sampling.checked()?,
            max_tokens: self.sampling.max_tokens(),
            stop: self.sampling.stop.clone(),
        };
        Ok(ModelSettings {
            template: self.chat_template.clone(),
            defaults,
            max_slots: self.max_slots,
            kv_cache_budget: self.kv_cache_budget,
            truncate: self.truncate,
            keep_alive: self.idle_unload,
            ..self.model.settings()
        })
    }

    /// With those of its table in the config file, if it has one.
    fn settings_of(&self, name: &str) -> Result<ModelSettings, CommandError> {
        let Some(arguments) = models::find(name).and_then(|named| named.arguments.as_ref()) else {
            return self.settings();
        };
        let settings = Self::from_arg_matches(arguments)?.settings();
        settings.map_err(|error| CommandError::usage(format!("[models.{name}]: {}", error.message())))
    }

    /// For any model but the first, to which alone `--draft` and `--mmproj` belong.
    fn further_settings(&self, name: &str) -> Result<ModelSettings, CommandError> {
        let named = models::find(name);
        Ok(ModelSettings {
            draft: named
                .and_then(|named| named.draft.as_deref())
                .map(|draft| models::model_of(draft).to_owned()),
            projector: named.and_then(|named| named.projector.clone()),
            ..self.settings_of(name)?
        })
    }
}
