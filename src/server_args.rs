//! The arguments of the commands that run a server.

use std::path::PathBuf;

use hf2q_engine::{ChatTemplate, Defaults, EngineOptions, Persistence, STEP_ROWS, Size};
use hf2q_library::{InputKind, ModelToServe, Named, ServedModels};
use hf2q_server::{AccessPolicy, AllowedOrigin, ImageHost, Server};

use crate::failure::CommandError;
use crate::model_args::{ModelArgs, Opened, count};
use crate::sampling_args::SamplingArgs;

const CACHE: &str = "The prefix cache";

#[derive(clap::Args)]
#[group(skip)]
pub struct ServerArgs {
    #[command(flatten)]
    model: ModelArgs,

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
    ) -> Result<(Server, ServedModels), CommandError> {
        let defaults = Defaults {
            system: self.system.clone(),
            sampling: self.sampling.checked()?,
            max_tokens: self.sampling.max_tokens(),
            stop: self.sampling.stop.clone(),
        };
        let template = self.chat_template.as_deref().map(ChatTemplate::from_file).transpose()?;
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
        let options = EngineOptions {
            template,
            persistence,
            defaults,
            speculation: self.model.speculation(),
            ..EngineOptions::default()
        };
        Ok((server, self.start_models(options)?))
    }

    fn start_models(&self, options: EngineOptions) -> Result<ServedModels, CommandError> {
        let Opened { compute, model, id } = self.model.open_for(InputKind::Images)?;
        let name = self.model.name().unwrap_or_default();
        let mut models = vec![ModelToServe { name, opened: Named { id, model }, is_embedder: false }];
        for (names, is_embedder) in [(&self.more_models, false), (&self.embedding_model, true)] {
            for name in names {
                let opened = self.model.open_named(name, &compute, InputKind::Images)?;
                models.push(ModelToServe { name, opened, is_embedder });
            }
        }
        ServedModels::start(models, compute, options, self.kv_cache_budget, self.max_slots)
            .map_err(CommandError::classified)
    }
}
