//! `hf2q convert --format mlx`.

use std::process::ExitCode;

use hf2q_convert::mlx::{self, Recipe};
use hf2q_convert::{ConvertOptions, ModelName};
use indicatif::HumanBytes;
use serde_json::json;

use super::{failure, forecast};
use crate::commands::info::{Listed, tensor_table};
use crate::failure::{Failure, Outcome};
use crate::{output, progress};

impl<'a> From<&'a mlx::Tensor> for Listed<'a> {
    fn from(mlx::Tensor { name, shape, form, bytes }: &'a mlx::Tensor) -> Self {
        Listed { name, ty: form.to_string(), shape, bytes: *bytes as usize }
    }
}

/// The bits come from `--quant` or from the model's name.
pub fn recipe(model: &ModelName, quant: Option<&str>, group: Option<usize>) -> Result<Recipe, Failure> {
    let read = |text| Recipe::parse(text, group).map_err(failure);
    let (recipe, named) = (read(quant.or(model.tag.as_deref()))?, read(model.tag.as_deref().or(quant))?);
    if named != recipe {
        return Err(Failure::usage(format!(
            "the model's name asks for {named} and `--quant` for {recipe}. Give only one"
        )));
    }
    Ok(recipe)
}

pub fn run(model: &ModelName, recipe: Recipe, options: &ConvertOptions, json: bool) -> Outcome {
    let made =
        progress::shown(|report| mlx::convert(&model.location, recipe, options, report)).map_err(failure)?;
    if !options.dry_run {
        let error = made
            .worst
            .as_ref()
            .map(|(name, error)| format!(", error at most {:.2}% ({name})", 100.0 * error));
        tracing::info!(
            "self-check passed: all tensors claimed and finite{}, tokenizer round-trips",
            error.unwrap_or_default()
        );
        tracing::info!("wrote {} tensors in {recipe}, {}", made.tensors.len(), HumanBytes(made.bytes));
    }
    made.tuned.iter().for_each(super::tuning::show);
    let tensors: Vec<_> = made.tensors.iter().map(Listed::from).collect();
    if json {
        let files: Vec<_> =
            made.files.iter().map(|(name, bytes)| json!({ "name": name, "bytes": bytes })).collect();
        output::json(&json!({
            "path": made.path.to_string_lossy(), "written": !options.dry_run, "preset": recipe.to_string(),
            "bytes": made.bytes, "files": files, "download_bytes": made.download_bytes,
            "disk_bytes": made.disk_bytes, "tensors": tensors, "tuned": made.tuned,
        }))?;
    } else if options.dry_run {
        output::text(tensor_table(&tensors))?;
        output::text(forecast(&made.path, 1, [made.bytes, made.download_bytes, made.disk_bytes]))?;
    } else {
        output::line(made.path.display())?;
    }
    Ok(ExitCode::SUCCESS)
}
