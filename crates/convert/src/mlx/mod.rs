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

use hf2q_formats::atomic::{self, AtomicFile};
use hf2q_formats::checkpoint::Checkpoint;
use hf2q_formats::safetensors::INDEX;
use hf2q_models::MlxLayout;
use plan::{Plan, Planned, SHARD_BYTES};
pub use recipe::Recipe;
use target::Target;
use tuned::Homes;

use crate::folder::{CONFIG, Folder};
use crate::found::{Found, Search};
use crate::hub::Fetch;
use crate::model::{Input, Model};
use crate::tuning::{Finished, Wish};
use crate::{ConvertOptions, Error, Location, Progress, Report, Result, Stage, Tuned, provenance};

/// The folder that was written, or that a dry run would write.
#[derive(Debug)]
pub struct Converted {
    pub path: PathBuf,
    /// Each file's name and size.
    pub files: Vec<(String, u64)>,
    pub tensors: Vec<Tensor>,
    /// The size of all the files together.
    pub bytes: u64,
    /// The bytes of weights that were still to be fetched at the start.
    pub download_bytes: u64,
    /// The output, and what is downloaded and kept.
    pub disk_bytes: u64,
    /// The quantized tensor with the largest relative error in the values that were sampled, and that error.
    pub worst: Option<(String, f64)>,
    pub tuned: Option<Tuned>,
}

/// A tensor as the model sees it. Its size includes its scales and biases.
#[derive(Debug)]
pub struct Tensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub form: Recipe,
    pub bytes: u64,
}

struct Request<'a> {
    folder: &'a Folder,
    model_type: &'static str,
    layout: MlxLayout,
    recipe: Recipe,
    target: Target,
    wish: Option<Wish<'a>>,
    options: &'a ConvertOptions,
    report: Report<'a>,
}

/// Of the `options`, those that choose a GGUF file's types and the random weights do not apply.
pub fn convert(
    source: &Location,
    recipe: Recipe,
    options: &ConvertOptions,
    report: Report,
) -> Result<Converted> {
    if options.tuning.fit.is_some() || options.tuning.recipe.is_some() {
        return Err(Error::Usage("`--fit` and `--recipe` apply only to `--format gguf`"));
    }
    let wish = Wish::of(options, report)?;
    if wish.is_some() && matches!(recipe, Recipe::Float(_)) {
        return Err(Error::Usage("`--tune` needs a folder that is quantized, such as with `--quant q4`"));
    }
    if (options.imatrix.is_some() && wish.is_none())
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
    let (revision, base) = (options.revision.as_deref(), options.base.as_ref());
    let found = Found::find(source, Search { revision, base, prefers_cached: false, report })?;
    let folder = &found.folder;
    let (model_type, layout) = hf2q_models::mlx_layout(&folder.config)?
        .ok_or(Error::Usage("mlx-lm does not have this family of models. Convert it with `--format gguf`"))?;
    let described = hf2q_models::describe_checkpoint(&folder.config, folder.settings(), None)?;
    layout.check(&folder.config, &described.metadata)?;
    let target = Target::find(&format!("{}-mlx-{recipe}", folder.name), folder, options)?;
    let request = Request { folder, model_type, layout, recipe, target, wish, options, report };

    let (fetch, download_bytes) = match &found.snapshot {
        Some(snapshot) if options.stream => (Fetch::Stream, snapshot.missing_bytes()?),
        Some(snapshot) => {
            (snapshot.how_to_fetch(&request.target.path, request.estimate()?)?, snapshot.missing_bytes()?)
        }
        None => (Fetch::Download, 0),
    };
    let reading = if options.dry_run { Fetch::Headers } else { fetch };
    let (converted, files, finished) =
        found.with_weights(reading, report, |checkpoint| request.make(checkpoint))?;
    if !options.dry_run {
        request.target.commit(files)?;
        finished.into_iter().for_each(Finished::tidy);
    }
    let kept = if fetch == Fetch::Stream { 0 } else { download_bytes };
    Ok(Converted { download_bytes, disk_bytes: converted.disk_bytes + kept, ..converted })
}

impl Request<'_> {
    /// The folder's size, or somewhat more, from the config alone.
    fn estimate(&self) -> Result<u64> {
        let bits = match self.recipe {
            Recipe::Float(ty) => 8 * ty.block_bytes(),
            Recipe::Quantized(ty) => ty.bits() + 1,
        };
        let specs = Model::open(Input::Config(self.folder))?.description.specs;
        Ok(specs.iter().map(|spec| (spec.height() * spec.width() / 8 * bits) as u64).sum())
    }

    fn plan(&self, model: &Model, checkpoint: &Checkpoint) -> Plan {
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
            tensors.into_iter().map(|tensor| Planned::new(tensor, self.recipe, declared, checkpoint));
        Plan::new(planned.collect(), self.options.split_size.unwrap_or(SHARD_BYTES))
    }

    /// Gives the files uncommitted, the config first. A dry run has none.
    fn make(&self, checkpoint: &Checkpoint) -> Result<(Converted, Vec<AtomicFile>, Option<Finished>)> {
        let model = Model::open(Input::Checkpoint(self.folder, checkpoint))?;
        let (plan, mut keys, path) = (self.plan(&model, checkpoint), model.metadata()?, &self.target.path);
        if let Some(wish) = &self.wish {
            wish.check(&model, &keys)?;
            keys.set(provenance::TUNED_ON, wish.text_name());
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
        converted.disk_bytes +=
            self.wish.as_ref().map_or(Ok(0), |wish| wish.work_bytes(&model, converted.bytes))?;

        if let (Some(source), Recipe::Quantized(_)) = (model.quantization(), self.recipe) {
            tracing::warn!("the source is already {source}, so the errors of two quantizations add up");
        }
        if let Some(free) = atomic::free_space(path).filter(|free| *free < converted.disk_bytes) {
            let error =
                Error::DiskTooSmall { path: path.clone(), needed: converted.disk_bytes, free, flag: "-o" };
            if !self.options.dry_run {
                return Err(error);
            }
            tracing::warn!("{error}");
        }
        if self.options.dry_run {
            return Ok((converted, Vec::new(), None));
        }
        hf2q_text::self_check(&keys)?;
        let mut tuned = None;
        if let Some(wish) = &self.wish {
            let homes = Homes::new(&model, &plan);
            tuned = Some((wish.begin(&model, &keys, path)?.finish(&homes.formats())?, homes));
        }
        drop(keys);

        let starts = small.iter().map(|(name, bytes)| (name, bytes));
        let starts = starts.chain(plan.shards.iter().map(|shard| (&shard.name, &shard.header)));
        let files =
            starts.map(|(name, start)| self.target.create(name, start)).collect::<Result<Vec<_>>>()?;
        let (name, total) = (
            path.file_name().unwrap_or_default().to_string_lossy(),
            plan.tensors.iter().map(Planned::bytes).sum(),
        );
        let progress = |done| (self.report)(Progress { stage: Stage::Convert, name: &name, done, total });
        let pass = encode::Pass {
            plan: &plan,
            checkpoint,
            files: &files[small.len()..],
            workers: self.options.workers,
            progress: &progress,
        };
        converted.worst = encode::check(&plan, &pass.run()?, path)?;
        if let Some((finished, homes)) = &tuned {
            homes.write(&finished.rounded, pass.files)?;
            converted.tuned = Some(finished.tuned.clone());
        }
        Ok((converted, files, tuned.map(|(finished, _)| finished)))
    }
}

fn summary(path: PathBuf, plan: &Plan, small: &[(String, Vec<u8>)]) -> Converted {
    let small = small.iter().map(|(name, bytes)| (name.clone(), bytes.len() as u64));
    let files: Vec<_> =
        small.chain(plan.shards.iter().map(|shard| (shard.name.clone(), shard.size))).collect();
    let listed = |tensor: &Planned| Tensor {
        name: tensor.view.name.clone(),
        shape: tensor.view.shape.clone(),
        form: tensor.affine.map_or(Recipe::Float(tensor.float), Recipe::Quantized),
        bytes: tensor.bytes(),
    };
    let (bytes, tensors) =
        (files.iter().map(|(_, size)| size).sum(), plan.tensors.iter().map(listed).collect());
    Converted { path, files, tensors, bytes, download_bytes: 0, disk_bytes: bytes, worst: None, tuned: None }
}
