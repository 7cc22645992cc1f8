//! `hf2q convert --tune` and `--fit`.

use std::path::PathBuf;

use hf2q_convert::{Error, FitTarget, Tuned, Tuning};
use hf2q_engine::{DeviceKind, MAX_CONTEXT, Size};

use crate::model_args::count;

const TUNING: &str = "Better quality for the size, by running the model";
/// The rows between two layers are all in memory.
const MAX_TOKENS: usize = 1 << 20;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Round so that the model's predictions change the least, on --imatrix-corpus or on text that the model writes
    #[arg(long, help_heading = TUNING)]
    tune: bool,

    /// Measure each tensor, and choose the best types within a size such as 12GB. auto suits this machine
    #[arg(long, value_name = "SIZE", value_parser = fit, help_heading = TUNING)]
    fit: Option<FitTarget>,

    /// A recipe that --fit saved for this model or its base. It gives the types, or with --fit the measurements
    #[arg(long, value_name = "FILE", help_heading = TUNING)]
    recipe: Option<PathBuf>,

    /// The most tokens to calibrate on, taken from all over the text [default: 24576, or 8192 for --fit alone]
    #[arg(long, value_name = "TOKENS", value_parser = count(1..=MAX_TOKENS), help_heading = TUNING)]
    tune_tokens: Option<usize>,

    /// Where the model runs while it is tuned: auto, cpu or gpu [default: auto]
    #[arg(long, help_heading = TUNING)]
    device: Option<DeviceKind>,

    /// The context that --fit auto leaves room for [default: the trained length, up to 32768]
    #[arg(long, value_name = "TOKENS", value_parser = count(1..=MAX_CONTEXT), help_heading = TUNING)]
    ctx: Option<usize>,

    /// The memory that --fit auto plans for [default: from the device]
    #[arg(long, value_name = "SIZE", help_heading = TUNING)]
    memory: Option<Size>,
}

fn fit(text: &str) -> Result<FitTarget, String> {
    if text.trim().eq_ignore_ascii_case("auto") {
        return Ok(FitTarget::Auto { context: None, memory: None });
    }
    text.parse().map(|Size(bytes)| FitTarget::Within(bytes)).map_err(|error| format!("{error}, or auto"))
}

impl Args {
    /// Whether no preset gives the types.
    pub fn is_mix(&self) -> bool {
        self.fit.is_some() || self.recipe.is_some()
    }

    pub fn options(&self) -> Result<Tuning, Error> {
        let fit = match self.fit {
            Some(FitTarget::Auto { .. }) => {
                Some(FitTarget::Auto { context: self.ctx, memory: self.memory.map(|size| size.0) })
            }
            _ if self.ctx.is_some() || self.memory.is_some() => {
                return Err(Error::Usage("`--ctx` and `--memory` apply only to `--fit auto`"));
            }
            fit => fit,
        };
        if (self.tune_tokens.is_some() || self.device.is_some()) && !self.tune && fit.is_none() {
            return Err(Error::Usage("`--tune-tokens` and `--device` apply only to `--tune` and `--fit`"));
        }
        let device = self.device.unwrap_or_default();
        Ok(Tuning { tune: self.tune, fit, recipe: self.recipe.clone(), tokens: self.tune_tokens, device })
    }
}

pub fn show(Tuned { calibration_tokens, scores, sparse_matrices }: &Tuned) {
    if *sparse_matrices > 0 {
        tracing::warn!(
            "{sparse_matrices} matrices saw too little text for error feedback, and were rounded by importances. \
             A longer text, or more `--tune-tokens`, reaches more"
        );
    }
    let Some(divergence) = &scores.divergence else { return };
    tracing::info!(
        "calibrated on {calibration_tokens} tokens. On {} others: KL divergence {:.4} from the source, top-1 \
         agreement {:.1}%, perplexity {:.3} against {:.3}",
        scores.scored_tokens,
        divergence.kl_mean,
        100.0 * divergence.top1_agreement,
        scores.perplexity,
        divergence.base_perplexity
    );
}
