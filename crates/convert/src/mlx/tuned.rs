//! `--tune` for an MLX folder. The model is tuned as a GGUF file has it, and each row then goes back to the
//! place that it has in the checkpoint, over the plain one.

use std::collections::HashMap;
use std::ops::Range;

use hf2q_formats::atomic::AtomicFile;
use hf2q_models::{Transform, WeightSpec};
use hf2q_quant::BlockType;
use hf2q_quant::mlx::Affine;
use hf2q_tune::{Format, Formats, Rounded};

use super::plan::{Plan, Planned};
use crate::Result;
use crate::model::Model;

/// Neighbouring rows of a GGUF tensor that are neighbours in a tensor of the folder too.
struct Run<'a> {
    to: &'a Planned,
    rows: Range<usize>,
}

/// A GGUF tensor whose rows all have places, in tensors of one form.
struct Home<'a> {
    spec: &'a WeightSpec,
    form: (Affine, BlockType),
    runs: Vec<Run<'a>>,
    columns: Transform,
}

pub struct Homes<'a>(Vec<Home<'a>>);

impl<'a> Homes<'a> {
    pub fn new(model: &'a Model, plan: &'a Plan) -> Self {
        // For each tensor of the checkpoint: some of its values, and the tensor and the value where they go.
        let mut places = HashMap::<&str, Vec<_>>::new();
        for tensor in &plan.tensors {
            let mut start = 0;
            for (name, values) in &tensor.view.parts {
                places.entry(name).or_default().push((values, tensor, start));
                start += values.len();
            }
        }
        let home = |spec: &'a WeightSpec| {
            let ((sources, columns), width, mut runs) = (spec.source_rows()?, spec.width(), Vec::new());
            for (name, mut rows) in
                sources.iter().flat_map(|(name, runs)| runs.iter().map(move |run| (name, run.clone())))
            {
                while !rows.is_empty() {
                    let at = rows.start * width;
                    let &(values, to, start) =
                        places.get(&**name)?.iter().find(|place| place.0.contains(&at))?;
                    let (first, count) =
                        ((start + at - values.start) / width, rows.len().min((values.end - at) / width));
                    (count > 0 && to.view.shape.last() == Some(&width)).then_some(())?;
                    runs.push(Run { to, rows: first..first + count });
                    rows.start += count;
                }
            }
            let form = (runs.first()?.to.affine?, runs[0].to.float);
            let is_alike = runs.iter().all(|run| (run.to.affine, run.to.float) == (Some(form.0), form.1));
            let keeps_groups = (0..width)
                .all(|column| columns.source_row(column) % form.0.group() == column % form.0.group());
            (is_alike && keeps_groups).then_some(Home { spec, form, runs, columns })
        };
        Self(model.specs().iter().filter_map(home).collect())
    }

    pub fn formats(&self) -> Formats {
        self.0.iter().map(|home| (home.spec.name.clone(), Format::Affine(home.form.0, home.form.1))).collect()
    }

    /// `files` are the plan's shards.
    pub fn write(&self, rounded: &Rounded, files: &[AtomicFile]) -> Result<()> {
        for Home { spec, form: (ty, float), runs, columns } in &self.0 {
            // A group's codes, scale and bias each go to an array of their own.
            let sizes = [ty.group() / 8 * ty.bits(), float.block_bytes(), float.block_bytes()];
            let (groups, group_bytes, mut offset) =
                (spec.width() / ty.group(), sizes.iter().sum::<usize>(), 0);
            for Run { to, rows } in runs {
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
