//! Sums the Hessians of one layer's matrices over a text.

use std::iter::zip;

use hf2q_graph::Weight;
use hf2q_quant::BlockType;
use rayon::prelude::*;

use crate::gradient::{self, Backward};
use crate::hessian::Hessian;
use crate::layers::{Carried, LayerRunner, Pass, SharedInput};
use crate::tile::{VectorUnit, dot};
use crate::weight_rows::{WeightRows, encoded};
use crate::{Error, Result, TokenChunk, Tuner, longest};

/// What the text has shown of the matrices that share an input.
pub struct InputHessians {
    /// Of the input, for each expert.
    pub experts: Vec<Hessian>,
    /// Of each matrix's output, if it is wanted.
    pub outputs: Vec<Option<Hessian>>,
}

impl InputHessians {
    /// Adds one chunk, of which `gradients` has those of the matmuls' results.
    ///
    /// A row adds `g·gᵀ ⊗ x·xᵀ` to the true Hessian. Each side takes half of the gradient's squared length, so
    /// that neither is decided by a few rows.
    fn add<'v>(
        &mut self,
        input: &SharedInput,
        rows: impl Iterator<Item = (usize, &'v [f32])> + Send,
        gradients: &Carried,
        vectors: VectorUnit,
    ) {
        let known: Vec<_> = zip(&input.results, input.heights())
            .map(|(id, height)| Some((gradients.get(id)?, height)))
            .collect();
        let add_inputs = || {
            for (nth, (expert, row)) in rows.enumerate() {
                let runs =
                    known.iter().flatten().map(|(gradient, height)| &gradient[nth * height..][..*height]);
                let square = runs.map(|run| dot(run, run)).reduce(|a, b| a + b);
                self.experts[expert].add(row, square.map_or(1.0, |square| square.powf(0.25)), vectors);
            }
        };
        let add_outputs = |(hessian, known): (&mut Option<Hessian>, &Option<(&Vec<f32>, usize)>)| {
            let (Some(hessian), Some((gradient, height))) = (hessian, known) else { return };
            // The gradients of a row's experts differ only by their shares.
            for run in gradient.chunks(*height).step_by(input.chosen) {
                hessian.add(run, dot(run, run).max(1e-30).powf(-0.25), vectors);
            }
        };
        rayon::join(add_inputs, || self.outputs.par_iter_mut().zip(&known).for_each(add_outputs));
    }
}

fn check_finite<'a>(input: &SharedInput, hessians: impl IntoIterator<Item = &'a Hessian>) -> Result<()> {
    if hessians.into_iter().flat_map(|hessian| &hessian.diagonal).all(|sum| sum.is_finite()) {
        return Ok(());
    }
    Err(Error::NotFinite(input.matrices[0].name().to_owned()))
}

/// A large matrix of floats in a type that runs twice as fast, and hardly changes the statistics.
fn quicker(weight: &Weight) -> Option<Weight> {
    let ty = BlockType::Q8_0;
    let (rows, width) = (weight.rows(), weight.columns());
    let is_large = rows.min(width) >= 512 && width.is_multiple_of(ty.block_len());
    (is_large && weight.ty().is_float()).then(|| {
        let quicker = encoded(weight, ty, &|row, values| weight.decode_row(row, values));
        weight.release_rows(0..rows);
        quicker
    })
}

impl Tuner {
    /// Plans a layer that is run for its statistics.
    pub(crate) fn plan_quickly(
        &self,
        layer: usize,
        pass: Pass,
        chunks: &[TokenChunk],
    ) -> Result<LayerRunner<'_>> {
        let matrices = || self.layers.all[layer].inputs.iter().flat_map(|input| &input.matrices);
        let is_matrix = |weight: &Weight| matrices().any(|each| each.weight.identity() == weight.identity());
        let replacement = |weight: &Weight| if is_matrix(weight) { quicker(weight) } else { None };
        self.layers.plan_pass(layer, pass, &*self.device, longest(chunks), replacement)
    }

    fn empty_hessians(&self, input: &SharedInput) -> Vec<Hessian> {
        (0..input.experts).map(|_| Hessian::of_inputs(input.width(), self.options.feedback)).collect()
    }

    /// Moves the text through a layer, and gives the Hessian of each expert of each of its inputs.
    pub(crate) fn gather_inputs(
        &self,
        layer: usize,
        chunks: &[TokenChunk],
        carried: &mut [Carried],
    ) -> Result<Vec<Vec<Hessian>>> {
        let inputs = &self.layers.all[layer].inputs;
        let mut hessians: Vec<_> = inputs.iter().map(|input| self.empty_hessians(input)).collect();
        let vectors = self.vectors();
        let mut runner = self.plan_quickly(layer, Pass::Forward, chunks)?;
        for (chunk, carried) in zip(chunks, carried) {
            let mut add =
                |input: usize, expert: usize, row: &[f32]| hessians[input][expert].add(row, 1.0, vectors);
            *carried = runner.run(chunk, carried, Some(&mut add))?;
        }
        zip(inputs, &hessians).try_for_each(|(input, hessians)| check_finite(input, hessians))?;
        Ok(hessians)
    }

    /// Moves `gradients` back through a layer, which `carried` enters. They begin at the head.
    pub(crate) fn gather_both_sides(
        &self,
        layer: usize,
        chunks: &[TokenChunk],
        carried: Vec<Carried>,
        gradients: &mut [Carried],
    ) -> Result<Vec<InputHessians>> {
        let graph = self.layers.graph();
        let stage = &self.layers.all[layer];
        let is_head = layer + 1 == self.layers.all.len();
        let empty = |input: &SharedInput| {
            let output = |(matrix, result): (&WeightRows, _)| {
                // The head has far more rows than the text could tell apart.
                let is_wanted = self.options.feedback && !is_head && self.layers.has_one_output_space(result);
                is_wanted.then(|| Hessian::of_outputs(matrix.rows.len() / input.experts))
            };
            let outputs = zip(&input.matrices, input.results.iter().copied()).map(output).collect();
            InputHessians { experts: self.empty_hessians(input), outputs }
        };
        let mut hessians: Vec<_> = stage.inputs.iter().map(empty).collect();
        let vectors = self.vectors();
        let mut runner = self.plan_quickly(layer, Pass::Recorded, chunks)?;
        let mut backward = Backward::new(graph, stage.nodes.clone(), &*self.device, vectors);
        let mut tape = Carried::new();
        for (nth, (chunk, (carried, gradients))) in (0..).zip(zip(chunks, zip(carried, gradients))) {
            runner.record(chunk, &carried, &mut tape)?;
            if let Some(mut logits) = tape.remove(&graph.output()) {
                gradient::seed(&mut logits, graph.node(graph.output()).width, nth);
                gradients.insert(graph.output(), logits);
            }
            let value = |id| carried.get(&id).unwrap_or_else(|| &tape[&id]).as_slice();
            let of_results = backward.run(value, gradients)?;
            hessians.par_iter_mut().zip(&stage.inputs).for_each(|(hessians, input)| {
                let rows = input.rows(value(input.value), input.route.map(value));
                hessians.add(input, rows, &of_results, vectors);
            });
        }
        for (input, InputHessians { experts, outputs }) in zip(&stage.inputs, &hessians) {
            check_finite(input, experts.iter().chain(outputs.iter().flatten()))?;
        }
        Ok(hessians)
    }
}
