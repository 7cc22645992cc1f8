//! `hf2q convert --quant A,B,C`.

use std::path::PathBuf;

use hf2q_convert::{ConvertedSet, EvalText, SetOptions};
use hf2q_formats::folders::folder_of;
use indicatif::HumanBytes;
use serde_json::json;

use super::{forecast, json_of};
use crate::failure::CommandError;
use crate::{input, output};

const CARD: &str = "The model card of several presets";

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Measure each file's divergence on this text [default: a short built-in one, or what --tune holds out]
    #[arg(long, value_name = "FILE", help_heading = CARD)]
    eval_text: Option<PathBuf>,

    /// Write only the GGUF files, and measure nothing
    #[arg(long, conflicts_with = "eval_text", help_heading = CARD)]
    no_card: bool,
}

impl Args {
    /// `presets` has commas between its names. Without it there is no set.
    pub fn options(&self, presets: Option<&str>) -> Result<Option<SetOptions>, CommandError> {
        let Some(presets) = presets else {
            if self.eval_text.is_some() {
                return Err(CommandError::usage(
                    "`--eval-text` is for the card of several GGUF presets. `hf2q eval` measures one file",
                ));
            }
            return Ok(None);
        };
        let names = presets.split(',').map(str::trim).filter(|name| !name.is_empty());
        let presets = names.map(str::parse).collect::<Result<_, _>>().map_err(CommandError::usage)?;
        let mut eval_text = None;
        if let Some(path) = &self.eval_text {
            let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            eval_text = Some(EvalText { name, text: input::text_file(path)? });
        }
        Ok(Some(SetOptions { presets, no_card: self.no_card, eval_text }))
    }
}

pub fn print(made: &ConvertedSet, is_json: bool, is_dry_run: bool) -> Result<(), CommandError> {
    let first = &made.files[0];
    let folder = folder_of(&first.path);
    if let Some(card) = &made.card {
        tracing::info!("wrote the model card to {}", card.display());
    }
    if is_json {
        let mut files: Vec<_> = made.files.iter().map(|file| json_of(file, !is_dry_run)).collect();
        for (nth, file) in files.iter_mut().enumerate() {
            file["scores"] = json!(made.scores.get(nth));
        }
        let card = made.card.as_ref().map(|path| path.to_string_lossy());
        return output::json(&json!({ "folder": folder.to_string_lossy(), "card": card, "files": files }));
    }
    for file in &made.files {
        let size = if is_dry_run {
            format!(": {} bytes ({})", file.bytes, HumanBytes(file.bytes))
        } else {
            String::new()
        };
        output::line(format!("{}{size}", file.path.display()))?;
    }
    if is_dry_run {
        let bytes = made.files.iter().map(|file| file.bytes).sum();
        output::text(forecast(folder, 1, [bytes, first.download_bytes, first.disk_bytes]))?;
    }
    Ok(())
}
