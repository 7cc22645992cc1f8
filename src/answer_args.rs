//! The arguments that `generate` and `chat` share: what is asked, and how the answer is drawn.

use std::path::PathBuf;

use hf2q_engine::{ChatTemplate, Engine, EngineOptions, Request, Sampling};

use crate::failure::Failure;
use crate::model_args::{ModelArgs, Opened, count};

#[derive(clap::Args)]
#[group(skip)]
pub struct AnswerArgs {
    /// The prompt. For `generate` the default is standard input, and for `chat` it is the first message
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

    /// The most tokens to generate [default: until the model ends or the context is full]
    #[arg(long, short = 'n', value_name = "N", value_parser = count(1..=u32::MAX as usize))]
    pub max_tokens: Option<usize>,

    /// Stop before this text; may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub stop: Vec<String>,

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
    pub fn request(&self) -> Result<Request, Failure> {
        let (sampling, max_tokens, stop) = (self.sampling.checked()?, self.max_tokens, self.stop.clone());
        Ok(Request { max_tokens, sampling, stop, ..Request::default() })
    }

    /// Starts the model for one request at a time, and gives its id. It loads its projector if it `may_see`.
    pub fn start(&self, may_see: bool, options: EngineOptions) -> Result<(Engine, String), Failure> {
        let template = self.chat_template.as_deref().map(ChatTemplate::from_file).transpose()?;
        let Opened { compute, model, id } = self.model.open_for(may_see)?;
        if !self.image.is_empty() {
            model.projector()?;
        }
        let options = EngineOptions { slots: 1, template, speculation: self.model.speculation(), ..options };
        Ok((Engine::start(&model, &compute, options)?, id))
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (by default, as the model recommends)")]
struct SamplingArgs {
    /// 0 always takes the likeliest token, and higher values take more chances
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,

    /// Draw from the K likeliest tokens; 0 for all
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,

    /// Draw from the likeliest tokens that together hold this share of the probability
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    top_p: Option<f32>,

    /// Draw from the tokens that have at least this share of the likeliest one's probability
    #[arg(long, value_name = "P", allow_negative_numbers = true)]
    min_p: Option<f32>,

    /// Above 1, discourages the tokens of the prompt and the output
    #[arg(long, alias = "repeat-penalty", value_name = "X", allow_negative_numbers = true)]
    repetition_penalty: Option<f32>,

    /// Taken from the logit of each token in the output, from -2 to 2
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,

    /// Taken from a token's logit for each time that it is in the output, from -2 to 2
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,

    /// The same seed gives the same text [default: random]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

impl SamplingArgs {
    fn checked(&self) -> Result<Sampling, Failure> {
        let sampling = Sampling {
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            seed: self.seed,
        };
        sampling.check().map(|()| sampling).map_err(|error| {
            Failure::usage(format!(
                "--{} is {}, but must be {}",
                error.name.replace('_', "-"),
                error.value,
                error.range
            ))
        })
    }
}
