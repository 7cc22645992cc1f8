//! How an answer is drawn, and where it ends. For a server these are the defaults of its requests.

use std::num::NonZeroUsize;
use std::str::FromStr;

use hf2q_engine::Sampling;

use crate::failure::CommandError;

/// A number, or the -1 with which llama.cpp's users ask for none.
#[derive(Clone, Copy)]
struct OrNone<T>(Option<T>);

fn number_or_none<T: FromStr>(text: &str) -> Result<OrNone<T>, T::Err> {
    if text == "-1" { Ok(OrNone(None)) } else { text.parse().map(|number| OrNone(Some(number))) }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (by default, as the model recommends)")]
pub struct SamplingArgs {
    /// The most tokens to generate; -1 for no limit [default: until the model ends or the context is full]
    #[arg(long, short = 'n', value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = number_or_none::<NonZeroUsize>)]
    max_tokens: Option<OrNone<NonZeroUsize>>,

    /// Stop before this text; may be given several times
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub stop: Vec<String>,

    /// 0 always takes the likeliest token, and higher values take more chances
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f32>,

    /// Draw from the K likeliest tokens; 0 or -1 for all
    #[arg(long, value_name = "K", allow_negative_numbers = true, value_parser = number_or_none::<usize>)]
    top_k: Option<OrNone<usize>>,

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

    /// The same seed gives the same text; -1 for a random one [default: random]
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = number_or_none::<u64>)]
    seed: Option<OrNone<u64>>,
}

impl SamplingArgs {
    pub fn max_tokens(&self) -> Option<usize> {
        self.max_tokens?.0.map(usize::from)
    }

    pub fn checked(&self) -> Result<Sampling, CommandError> {
        let sampling = Sampling {
            temperature: self.temperature,
            top_k: self.top_k.map(|k| k.0.unwrap_or(0)),
            top_p: self.top_p,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty,
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            seed: self.seed.and_then(|seed| seed.0),
        };
        sampling.check().map_err(|error| {
            CommandError::usage(format!(
                "--{} is {}, but must be {}",
                error.name.replace('_', "-"),
                error.value,
                error.range
            ))
        })?;
        Ok(sampling)
    }
}
