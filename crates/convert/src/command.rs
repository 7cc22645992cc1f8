//! `convert`: finds the checkpoint, settles the preset and the output's path, and runs the pipeline.
//!
//! Invariant: whatever can be refused without the weights is refused before they are downloaded.

use std::path::{Path, PathBuf, is_separator};

use hf2q_formats::Error as FileError;
use hf2q_formats::gguf::{Metadata, TensorSpec};

use crate::folder::Folder;
use crate::hub::{Hub, Snapshot};
use crate::pipeline::{self, Workers};
use crate::plan::Plan;
use crate::random::RandomWeights;
use crate::weights::Weights;
use crate::{Error, Location, ModelName, Preset, Report, Result};

#[derive(Clone, Debug, Default)]
pub struct ConvertOptions {
    /// q8_0, if neither this nor the model's name gives one.
    pub preset: Option<Preset>,
    /// A file, or a folder for `NAME-PRESET.gguf`. The current folder, if not given.
    pub output: Option<PathBuf>,
    /// A branch, tag or commit on the Hub.
    pub revision: Option<String>,
    pub random_weights: bool,
    /// Replaces the config's number of layers, for random weights.
    pub layers: Option<usize>,
    /// Plans the file, and neither writes it nor downloads weights.
    pub dry_run: bool,
    pub no_clobber: bool,
    pub workers: Workers,
}

/// The file that was written, or that a dry run would write.
#[derive(Debug)]
pub struct Converted {
    pub path: PathBuf,
    pub preset: Preset,
    pub metadata: Metadata,
    pub tensors: Vec<TensorSpec>,
    pub bytes: u64,
}

pub fn convert(model: &ModelName, options: &ConvertOptions, report: Report) -> Result<Converted> {
    let preset = match (model.preset()?, options.preset) {
        (Some(named), Some(flagged)) if named != flagged => return Err(Error::TwoPresets { named, flagged }),
        (named, flagged) => named.or(flagged).unwrap_or(Preset::Q8_0),
    };
    if options.layers.is_some() && !options.random_weights {
        return Err(Error::Usage("`--layers` needs `--random-weights`: a trained model cannot lose layers"));
    }
    let (mut folder, snapshot) = find(&model.location, options.revision.as_deref(), report)?;
    if let (Some(layers), Some(config)) = (options.layers, folder.config.as_object_mut()) {
        config.insert("num_hidden_layers".into(), layers.into());
    }
    let path = output_path(&folder, preset, options)?;

    let config_decides = options.random_weights || options.dry_run && snapshot.is_some();
    let reads_weights = !config_decides;
    if let Some(snapshot) = snapshot.filter(|_| reads_weights) {
        snapshot.fetch_weights(report)?;
    }
    let checkpoint = reads_weights.then(|| folder.weights()).transpose()?;
    let plan = Plan::new(&folder, checkpoint.as_ref(), preset)?;
    let bytes = plan.start(std::io::sink()).map_err(FileError::writing(&path))?.size();
    match &checkpoint {
        _ if options.dry_run => {}
        Some(checkpoint) => {
            pipeline::run(&plan, &Weights::new(checkpoint, preset), &path, options.workers, report)?
        }
        None => pipeline::run(&plan, &RandomWeights::new(&plan), &path, options.workers, report)?,
    }
    Ok(Converted { path, preset, tensors: plan.specs(), metadata: plan.metadata, bytes })
}

fn find(location: &Location, revision: Option<&str>, report: Report) -> Result<(Folder, Option<Snapshot>)> {
    match location {
        Location::Hub(repo) => {
            let snapshot = Hub::from_env()?.latest(repo, revision)?;
            Ok((snapshot.fetch_folder(report)?, Some(snapshot)))
        }
        _ if revision.is_some() => {
            Err(Error::Usage("`--revision` applies to a Hub name, not to a local path"))
        }
        Location::Folder(path) => Ok((Folder::open(path)?, None)),
        Location::File(path)
            if path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json")) =>
        {
            Ok((Folder::of_config(path)?, None))
        }
        Location::File(path) => {
            let remedy =
                "name the folder that holds config.json and the safetensors files. A GGUF file runs as it is";
            Err(Error::NotACheckpoint { path: path.clone(), remedy })
        }
    }
}

fn output_path(folder: &Folder, preset: Preset, options: &ConvertOptions) -> Result<PathBuf> {
    let name = format!("{}-{preset}.gguf", folder.name);
    let is_folder = |path: &Path| path.is_dir() || path.to_string_lossy().ends_with(is_separator);
    let path = match &options.output {
        None => name.into(),
        Some(path) if is_folder(path) => path.join(name),
        Some(path) => path.clone(),
    };
    if let Ok(real) = path.canonicalize()
        && folder.inputs().iter().any(|input| input.canonicalize().is_ok_and(|input| input == real))
    {
        return Err(Error::OutputIsSource { path });
    }
    if options.no_clobber && path.symlink_metadata().is_ok() {
        return Err(Error::OutputExists { path });
    }
    Ok(path)
}
