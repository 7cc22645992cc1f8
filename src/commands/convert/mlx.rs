//! `hf2q convert --format mlx`.

use std::process::ExitCode;

use hf2q_convert::ConvertOptions;
use hf2q_convert::mlx::{self, ConvertedTensor, MlxRecipe};
use hf2q_library::ModelName;
use indicatif::HumanBytes;
use serde_json::json;

use super::{forecast, log_self_check};
use crate::commands::info::{ListedTensor, tensor_table};
use crate::failure::{CommandError, CommandResult};
use crate::{output, progress};

impl<'a> From<&'a ConvertedTensor> for ListedTensor<'a> {
    fn from(ConvertedTensor { name, shape, form, bytes }: &'a ConvertedTensor) -> Self {
        ListedTensor { name, ty: form.to_string(), shape, bytes: *bytes as usize }
    }
}

/// The bits come from `--quant` or from the model's name.
pub fn recipe(
    model: &ModelName,
    quant: Option<&str>,
    group: Option<usize>,
) -> Result<MlxRecipe, CommandError> {
    let read = |text| MlxRecipe::parse(text, group).map_err(CommandError::classified);
    let recipe = read(quant.or(model.tag.as_deref()))?;
    let named = read(model.tag.as_deref().or(quant))?;
    if named != recipe {
        return Err(CommandError::usage(format!(
            "the model's name asks for {named} and `--quant` for {recipe}. Give only one"
        )));
    }
    Ok(recipe)
}

pub fn run(model: &ModelName, recipe: MlxRecipe, options: &ConvertOptions, json: bool) -> CommandResult {
    let made = progress::shown(|report| mlx::convert(&model.location, recipe, options, report));
    let made = made.map_err(CommandError::classified)?;
    if let Some(checked) = &made.checked {
        log_self_check(checked);
        tracing::info!("wrote {} tensors in {recipe}, {}", made.tensors.len(), HumanBytes(made.bytes));
    }
    if let Some(tuned) = &made.tuned {
        super::tuning::show(tuned);
    }
    let tensors: Vec<_> = made.tensors.iter().map(ListedTensor::from).collect();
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
