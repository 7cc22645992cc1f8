//! Converts a checkpoint to a folder that mlx-lm loads.
//!
//! Invariant: the tensors have the bytes of mlx-lm's own conversion unless they are tuned, and the folder appears only after
//! the self-check and the download's hashes have passed.

mod encode;
mod plan;
mod recipe;
mod settings;
mod target;
mod tuned;

use std::path::PathBuf;

use hf2q_formats::atomic::AtomicFile;
use hf2q_formats::checkpoint::Checkpoint;
use hf2q_formats::safetensors::INDEX;
use hf2q_hub::Fetch;
use hf2q_models::MlxLayout;
use plan::{FolderTensor, MlxPlan, SHARD_BYTES};
pub use recipe::MlxRecipe;
use target::OutputFolder;
use tuned::TunedPlaces;

use crate::calibrate::{TuneRequest, TuneResult, Tuned};
use crate::metadata::{self, provenance};
use crate::options::ConvertOptions;
use crate::pass::{Checked, TextCheck, WeightPass};
use crate::progress::Reporter;
use crate::source::{CONFIG, Folder, FoundCheckpoint, Location, ModelInput, SourceModel};
use crate::{Error, Result};

/// The folder that was written, or that a dry run would write.
#[derive(Debug)]
pub struct ConvertedMlx {
    pub path: PathBuf,
    /// Each file's name and size.
    pub files: Vec<(String, u64)>,
    pub tensors: Vec<ConvertedTensor>,
    /// The size of all the files together.
    pub bytes: u64,
    /// The bytes of weights that were still to be fetched at the start.
    pub download_bytes: u64,
    /// The output, and what is downloaded and kept.
    pub disk_bytes: u64,
    /// A dry run has none.
    pub checked: Option<Checked>,
    pub tuned: Option<Tuned>,
}

/// A tensor as the model sees it. Its size includes its scales and biases.
#[derive(Debug)]
pub struct ConvertedTensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub form: MlxRecipe,
    pub bytes: u64,
}

struct MlxConversion<'a> {
    folder: &'a Folder,
    model_type: &'static str,
    layout: MlxLayout,
    recipe: MlxRecipe,
    target: OutputFolder,
    tune_request: Option<TuneRequest<'a>>,
    options: &'a ConvertOptions,
    report: Reporter<'a>,
}

/// A folder's files, which do not have their names yet. A dry run has none.
struct StagedMlx {
    converted: ConvertedMlx,
    /// The config is the first.
    files: Vec<AtomicFile>,
    tune_result: Option<TuneResult>,
}

/// Of the `options`, those that choose a GGUF file's types and the random weights do not apply.
pub fn convert(
    source: &Location,
    recipe: MlxRecipe,
    options: &ConvertOptions,
    report: Reporter,
) -> Result<ConvertedMlx> {
    if options.tuning.fit.is_some() || options.tuning.recipe.is_some() {
        return Err(Error::Usage("`--fit` and `--recipe` apply only to `--format gguf`"));
    }
    if !options.edits.is_empty() {
        return Err(Error::Usage("`--name`, `--license` and `--set` apply only to `--format gguf`"));
    }
    let tune_request = TuneRequest::of(options, report)?;
    if tune_request.is_some() && matches!(recipe, MlxRecipe::Float(_)) {
        return Err(Error::Usage("`--tune` needs a folder that is quantized, such as with `--quant q4`"));
    }
    if (options.imatrix.is_some() && tune_request.is_none())
        || !options.tensor_types.is_empty()
        || options.random_weights
        || options.target.is_some()
    {
        return Err(Error::Usage(
            "importance matrices, `--tensor-type`, `--target` and `--random-weights` apply only to `--format gguf`",
        ));
    }
    if matches!(source, Location::File(_)) {
        return Err(Error::Usage(
            "an MLX folder is made from a checkpoint's folder or a Hub name, not from a file",
        ));
    }
    let found = FoundCheckpoint::find(source, options.find_options(report))?;
    let folder = &found.folder;
    let described = hf2q_models::describe_checkpoint(&folder.config, folder.settings(), None)?;
    let Some((model_type, layout)) = hf2q_models::mlx_layout(&folder.config)? else {
        let architecture = described.metadata.get("general.architecture").and_then(|name| name.as_str());
        return Err(Error::NoMlxLayout(architecture.unwrap_or_default().to_owned()));
    };
    layout.check(&folder.config, &described.metadata)?;
    let target = OutputFolder::find(&format!("{}-mlx-{recipe}", folder.name), folder, options)?;
    let conversion =
        MlxConversion { folder, model_type, layout, recipe, target, tune_request, options, report };

    let mut fetch = Fetch::Download;
    let mut download_bytes = 0;
    if let Some(snapshot) = &found.snapshot {
        fetch = if options.stream {
            Fetch::Stream
        } else {
            snapshot.how_to_fetch(&conversion.target.path, conversion.estimate()?)?
        };
        download_bytes = snapshot.missing_bytes()?;
    }
    let reading = if options.dry_run { Fetch::Headers } else { fetch };
    let StagedMlx { converted, files, tune_result } =
        found.with_weights(reading, report, |checkpoint| conversion.stage(checkpoint))?;
    if !options.dry_run {
        conversion.target.commit(files)?;
    }
    if let Some(result) = tune_result {
        result.tidy();
    }
    let kept = if fetch == Fetch::Stream { 0 } else { download_bytes };
    Ok(ConvertedMlx { download_bytes, disk_bytes: converted.disk_bytes + kept, ..converted })
}

impl MlxConversion<'_> {
    /// The folder's size, or somewhat more, from the config alone.
    fn estimate(&self) -> Result<u64> {
        let bits = match self.recipe {
            MlxRecipe::Float(ty) => 8 * ty.block_bytes(),
            MlxRecipe::Quantized(ty) => ty.bits() + 1,
        };
        let specs = SourceModel::open(ModelInput::Config(self.folder))?.description.specs;
        Ok(specs.iter().map(|spec| (spec.height() * spec.width() / 8 * bits) as u64).sum())
    }

    fn plan(&self, model: &SourceModel, checkpoint: &Checkpoint) -> MlxPlan {
        let config = &self.folder.config;
        let mut tensors = self.layout.tensors(self.model_type, &model.description, checkpoint);
        // A tied head may have been saved all the same. An adapter may have trained it apart.
        let tied = config["text_config"]["tie_word_embeddings"]
            .as_bool()
            .or(config["tie_word_embeddings"].as_bool());
        if tied == Some(true) && self.folder.adapter.is_none() {
            tensors.retain(|tensor| !tensor.view.name.ends_with("lm_head.weight"));
        }
        let declared = settings::declared_float(config);
        let planned =
            tensors.into_iter().map(|tensor| FolderTensor::new(tensor, self.recipe, declared, checkpoint));
        MlxPlan::new(planned.collect(), self.options.split_size.unwrap_or(SHARD_BYTES))
    }

    fn stage(&self, checkpoint: &Checkpoint) -> Result<StagedMlx> {
        let model = SourceModel::open(ModelInput::Checkpoint(self.folder, checkpoint))?;
        let plan = self.plan(&model, checkpoint);
        let path = &self.target.path;
        let mut keys = metadata::of_model(&model)?;
        if let Some(tune_request) = &self.tune_request {
            tune_request.check(&model, &keys)?;
            keys.set(provenance::TUNED_ON, tune_request.text_name());
        }
        let config = settings::config(
            &self.folder.config,
            self.layout.model_type(self.model_type),
            self.recipe,
            &plan,
            &keys,
        );
        let mut small = vec![
            (CONFIG.to_owned(), settings::pretty(&config)),
            (INDEX.to_owned(), settings::pretty(&plan.index())),
        ];
        small.extend(settings::text_files(self.folder)?);
        let mut converted = summary(path.clone(), &plan, &small);
        if let Some(tune_request) = &self.tune_request {
            converted.disk_bytes += tune_request.work_bytes(&model, converted.bytes)?;
        }

        if matches!(self.recipe, MlxRecipe::Quantized(_))
            && let Some(source) = model.quantization()
        {
            tracing::warn!("the source is already {source}, so the errors of two quantizations add up");
        }
        self.options.check_free_space(path, converted.disk_bytes)?;
        if self.options.dry_run {
            return Ok(StagedMlx { converted, files: Vec::new(), tune_result: None });
        }
        let mut tuned = None;
        if let Some(tune_request) = &self.tune_request {
            let places = TunedPlaces::new(&model, &plan);
            let result = tune_request.begin(&model, &keys, path)?.round(&[places.formats()])?.remove(0);
            tuned = Some((places, result));
        }

        let mut files = Vec::new();
        for (name, bytes) in &small {
            files.push(self.target.create(name, bytes)?);
        }
        for shard in &plan.shards {
            files.push(self.target.create(&shard.name, &shard.header)?);
        }
        let shards = &files[small.len()..];
        let pass = WeightPass {
            encoding: &encode::MlxEncoding { plan: &plan, checkpoint, shards, isa: self.options.workers.isa },
            name: &path.file_name().unwrap_or_default().to_string_lossy(),
            bytes: plan.tensors.iter().map(FolderTensor::bytes).sum(),
            text_check: TextCheck::Required(&keys),
            workers: self.options.workers,
            report: self.report,
        };
        converted.checked = Some(pass.run()?);
        if let Some((places, result)) = &tuned {
            places.write(&result.rounded, shards)?;
            converted.tuned = Some(result.tuned.clone());
        }
        Ok(StagedMlx { converted, files, tune_result: tuned.map(|(_, result)| result) })
    }
}

fn summary(path: PathBuf, plan: &MlxPlan, small: &[(String, Vec<u8>)]) -> ConvertedMlx {
    let small = small.iter().map(|(name, bytes)| (name.clone(), bytes.len() as u64));
    let files: Vec<_> =
        small.chain(plan.shards.iter().map(|shard| (shard.name.clone(), shard.size))).collect();
    let listed = |tensor: &FolderTensor| ConvertedTensor {
        name: tensor.view.name.clone(),
        shape: tensor.view.shape.clone(),
        form: tensor.form(),
        bytes: tensor.bytes(),
    };
    let bytes = files.iter().map(|(_, size)| size).sum();
    let tensors = plan.tensors.iter().map(listed).collect();
    ConvertedMlx {
        path,
        files,
        tensors,
        bytes,
        download_bytes: 0,
        disk_bytes: bytes,
        checked: None,
        tuned: None,
    }
}
