//! `--tune` for an MLX folder. The model is tuned as a GGUF file has it, and each row then goes back to the
//! place that it has in the checkpoint, over the plain one.

use std::collections::HashMap;
use std::ops::Range;

use hf2q_formats::atomic::AtomicFile;
use hf2q_models::{Transform, WeightSpec};
use hf2q_quant::BlockType;
use hf2q_quant::mlx::Affine;
use hf2q_tune::{RoundedModel, TargetFormat, TargetFormats};

use super::plan::{FolderTensor, MlxPlan};
use crate::Result;
use crate::source::SourceModel;

/// Neighbouring rows of a GGUF tensor that are neighbours in a tensor of the folder too.
struct RowRun<'a> {
    to: &'a FolderTensor,
    rows: Range<usize>,
}

/// A GGUF tensor whose rows all have places, in tensors of one form.
struct TunedPlace<'a> {
    spec: &'a WeightSpec,
    affine: Affine,
    /// The type of the scales and the biases.
    float: BlockType,
    runs: Vec<RowRun<'a>>,
    columns: Transform,
}

/// Some values of a checkpoint's tensor, and the value of a folder's tensor at which they start.
struct CopiedRange<'a> {
    values: &'a Range<usize>,
    to: &'a FolderTensor,
    start: usize,
}

/// By the name of the checkpoint's tensor.
type CopiedRanges<'a> = HashMap<&'a str, Vec<CopiedRange<'a>>>;

impl<'a> TunedPlace<'a> {
    fn find(spec: &'a WeightSpec, copied: &CopiedRanges<'a>) -> Option<Self> {
        let (sources, columns) = spec.source_rows()?;
        let width = spec.width();
        let mut runs = Vec::new();
        for (name, ranges) in &sources {
            for mut rows in ranges.iter().cloned() {
                while !rows.is_empty() {
                    let at = rows.start * width;
                    let range = copied.get(&**name)?.iter().find(|range| range.values.contains(&at))?;
                    let first = (range.start + at - range.values.start) / width;
                    let count = rows.len().min((range.values.end - at) / width);
                    if count == 0 || range.to.view.shape.last() != Some(&width) {
                        return None;
                    }
                    runs.push(RowRun { to: range.to, rows: first..first + count });
                    rows.start += count;
                }
            }
        }
        let affine = runs.first()?.to.affine?;
        let float = runs[0].to.float;
        let is_alike = runs.iter().all(|run| run.to.affine == Some(affine) && run.to.float == float);
        let keeps_groups =
            (0..width).all(|column| columns.source_row(column) % affine.group() == column % affine.group());
        (is_alike && keeps_groups).then_some(TunedPlace { spec, affine, float, runs, columns })
    }
}

pub struct TunedPlaces<'a>(Vec<TunedPlace<'a>>);

impl<'a> TunedPlaces<'a> {
    pub fn new(model: &'a SourceModel, plan: &'a MlxPlan) -> Self {
        let mut copied = CopiedRanges::new();
        for tensor in &plan.tensors {
            let mut start = 0;
            for (name, values) in &tensor.view.parts {
                copied.entry(name).or_default().push(CopiedRange { values, to: tensor, start });
                start += values.len();
            }
        }
        Self(model.specs().iter().filter_map(|spec| TunedPlace::find(spec, &copied)).collect())
    }

    pub fn formats(&self) -> TargetFormats {
        self.0
            .iter()
            .map(|place| (place.spec.name.clone(), TargetFormat::Affine(place.affine, place.float)))
            .collect()
    }

    /// `files` are the plan's shards.
    pub fn write(&self, rounded: &RoundedModel, files: &[AtomicFile]) -> Result<()> {
        for TunedPlace { spec, affine: ty, float, runs, columns } in &self.0 {
            // A group's codes, scale and bias each go to an array of their own.
            let sizes = [ty.group() / 8 * ty.bits(), float.block_bytes(), float.block_bytes()];
            let group_bytes: usize = sizes.iter().sum();
            let groups = spec.width() / ty.group();
            let mut offset = 0;
            for RowRun { to, rows } in runs {
                let mut bytes = vec![0; rows.len() * groups * group_bytes];
                if !rounded.read(&spec.name, offset, &mut bytes)? {
                    break;
                }
                offset += bytes.len();
                let mut within = 0;
                for (size, start) in sizes.into_iter().zip(&to.starts) {
                    let mut array = vec![0; rows.len() * groups * size];
                    for (nth, group) in bytes.chunks_exact(group_bytes).enumerate() {
                        let place =
                            nth - nth % groups + columns.source_row(nth % groups * ty.group()) / ty.group();
                        array[place * size..][..size].copy_from_slice(&group[within..][..size]);
                    }
                    files[to.shard].write_at(start + (rows.start * groups * size) as u64, &array)?;
                    within += size;
                }
            }
        }
        Ok(())
    }
}
