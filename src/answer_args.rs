//! The arguments that `generate` and `chat` share: what is asked, and how the answer is drawn.

use std::path::PathBuf;

use hf2q_engine::{ChatTemplate, Engine, EngineOptions, Request};
use hf2q_library::{InputKind, Named};

use crate::failure::CommandError;
use crate::model_args::{ModelArgs, Opened};
use crate::sampling_args::SamplingArgs;
use crate::server_partner::ServerPartner;

#[derive(clap::Args)]
#[group(skip)]
pub struct AnswerArgs {
    /// The prompt. `generate` puts piped text before it, and for `chat` it is the first message
    #[arg(long, short, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,

    /// A PNG, JPEG, WebP or GIF file to put before the prompt; may be given several times
    #[arg(long, value_name = "FILE", conflicts_with = "text_only")]
    pub image: Vec<PathBuf>,

    /// A system message to put before the prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,

    /// Continue the prompt as it is, with no chat template
    #[arg(long, conflicts_with_all = ["system", "chat_template"])]
    pub raw: bool,

    /// A Jinja chat template to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<PathBuf>,

    /// Use a running server, and load no model. MODEL is then optional, and names one of its models
    #[arg(long, value_name = "URL", conflicts_with_all = ["raw", "chat_template"])]
    url: Option<String>,

    /// The server's key, with --url
    #[arg(long, value_name = "KEY", env = "HF2Q_AUTH_TOKEN", hide_env_values = true)]
    auth_token: Option<String>,

    /// Print one JSON value
    #[arg(long)]
    pub json: bool,

    #[command(flatten)]
    pub model: ModelArgs,

    #[command(flatten)]
    sampling: SamplingArgs,
}

impl AnswerArgs {
    /// A request with everything but its prompt and its images.
    pub fn request(&self) -> Result<Request, CommandError> {
        Ok(Request {
            max_tokens: self.sampling.max_tokens(),
            sampling: self.sampling.checked()?,
            stop: self.sampling.stop.clone(),
            ..Request::default()
        })
    }

    /// The server that is to answer, if one is named.
    pub fn server(&self) -> Result<Option<ServerPartner>, CommandError> {
        let connect = |url| ServerPartner::connect(url, self.auth_token.as_deref(), self.model.name());
        self.url.as_deref().map(connect).transpose()
    }

    /// Starts the model for one request at a time.
    pub fn start(&self, input: InputKind, options: EngineOptions) -> Result<Named<Engine>, CommandError> {
        self.start_opened(self.open(input)?, options)
    }

    /// Downloads and converts the model if need be. A wrong template fails before that.
    pub fn open(&self, input: InputKind) -> Result<Opened, CommandError> {
        self.template()?;
        self.model.open_to_decode(input)
    }

    fn template(&self) -> Result<Option<ChatTemplate>, CommandError> {
        Ok(self.chat_template.as_deref().map(ChatTemplate::from_file).transpose()?)
    }

    pub fn start_opened(
        &self,
        opened: Opened,
        options: EngineOptions,
    ) -> Result<Named<Engine>, CommandError> {
        let Opened { compute, model, id } = opened;
        let template = self.template()?;
        if !self.image.is_empty() {
            model.projector()?;
        }
        let options = EngineOptions { slots: 1, template, speculation: self.model.speculation(), ..options };
        Ok(Named { id, model: Engine::start(&model, &compute, options)? })
    }
}
