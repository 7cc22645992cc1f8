//! Writes planned files' tensors. Models, projectors, drafters and scratch copies all go this way.

use std::collections::HashMap;
use std::ops::Range;

use hf2q_formats::atomic::Existing;
use hf2q_formats::gguf::{GgufLayout, Metadata, Output};
use hf2q_formats::imatrix::{Imatrix, ImatrixEntry};
use hf2q_quant::Distortion;
use hf2q_tune::RoundedModel;

use super::encoder::{RowEncoder, piece_rows};
use super::plan::{GgufPlan, PlannedTensor};
use super::replacing::Replaced;
use crate::Result;
use crate::options::Workers;
use crate::pass::{
    Checked, Encoding, Measure, RUN_VALUES, SourceStretch, TensorError, TensorRun, TextCheck, WeightPass,
    worst_error,
};
use crate::progress::Reporter;
use crate::source::ModelInput;

/// Takes bytes at an offset within the tensor of an index.
pub type TensorSink<'a> = Box<dyn Fn(usize, usize, &[u8]) -> Result<()> + Sync + 'a>;

pub struct GgufWrite<'a> {
    pub plan: &'a GgufPlan<'a>,
    pub imatrix: Option<&'a Imatrix>,
    /// The tensors that tuning has rounded already, which are only checked.
    pub rounded: Option<&'a RoundedModel>,
    /// The keys whose tokenizer and template are to be checked.
    pub metadata: Option<&'a Metadata>,
    pub workers: Workers,
    pub report: Reporter<'a>,
}

impl<'a> GgufWrite<'a> {
    /// With no calibration, and no text to check.
    pub fn plain(plan: &'a GgufPlan<'a>, workers: Workers, report: Reporter<'a>) -> Self {
        GgufWrite { plan, imatrix: None, rounded: None, metadata: None, workers, report }
    }

    /// The file is not yet committed.
    pub fn to_file(
        &self,
        layout: GgufLayout,
        existing: Existing,
        replaced: &Replaced,
    ) -> Result<(Output, Checked)> {
        let output = Output::create(layout, existing)?;
        let checked = self.to_sink(self.file_sink(&output, replaced))?;
        Ok((output, checked))
    }

    pub fn file_sink<'s>(&'s self, output: &'s Output, replaced: &'s Replaced) -> TensorSink<'s> {
        Box::new(|tensor, offset, bytes| {
            replaced.check_bytes(&self.plan.tensors[tensor].spec.name, offset, bytes)?;
            Ok(output.write_at(tensor, offset, bytes)?)
        })
    }

    pub fn to_sink(&self, sink: TensorSink) -> Result<Checked> {
        Ok(write_together(&[(self, sink)], &self.plan.name())?.remove(0))
    }

    fn importances(&self, tensor: &PlannedTensor) -> Option<&'a ImatrixEntry> {
        tensor.importances(self.imatrix?)
    }
}

/// Writes several files of one model in one pass over it. The first has the keys whose text is checked.
pub fn write_together(files: &[(&GgufWrite, TensorSink)], name: &str) -> Result<Vec<Checked>> {
    let (first, _) = files[0];
    let text_check = match (first.metadata, first.plan.model.input) {
        (None, _) => TextCheck::None,
        (Some(keys), ModelInput::Gguf(_)) => TextCheck::Advisory(keys),
        (Some(keys), _) => TextCheck::Required(keys),
    };
    let encoding = &GgufEncoding { files, versions: versions_of(files) };
    let bytes = files.iter().map(|(write, _)| write.plan.bytes()).sum();
    let pass = WeightPass { encoding, name, bytes, text_check, workers: first.workers, report: first.report };
    let (checked, errors) = pass.run_with_errors()?;
    let checked_in = |file: usize| {
        let is_used =
            |(version, _): &(usize, f64)| encoding.versions[*version].places.iter().any(|at| at.file == file);
        let worst = worst_error(encoding, errors.iter().copied().enumerate().filter(is_used));
        Checked { worst, ..checked.clone() }
    };
    Ok((0..files.len()).map(checked_in).collect())
}

/// A tensor's index in one of the files.
#[derive(Clone, Copy)]
struct TensorPlace {
    file: usize,
    index: usize,
}

/// One encoding of a source's tensor, and the places that get its bytes.
struct TensorVersion<'a> {
    write: &'a GgufWrite<'a>,
    tensor: &'a PlannedTensor<'a>,
    places: Vec<TensorPlace>,
    /// All the versions of that tensor.
    siblings: Range<usize>,
}

impl TensorVersion<'_> {
    fn has_the_bytes_of(&self, write: &GgufWrite, tensor: &PlannedTensor) -> bool {
        (self.tensor.ty, self.tensor.reading) == (tensor.ty, tensor.reading)
            && self.write.importances(self.tensor) == write.importances(tensor)
            && self.write.rounded.or(write.rounded).is_none()
    }
}

fn versions_of<'a>(files: &'a [(&'a GgufWrite<'a>, TensorSink<'a>)]) -> Vec<TensorVersion<'a>> {
    let mut by_spec: Vec<Vec<TensorVersion>> = Vec::new();
    // Plans borrow the model's specs, so an address tells which tensor is meant.
    let mut numbers = HashMap::new();
    for (file, (write, _)) in files.iter().enumerate() {
        for (index, tensor) in write.plan.tensors.iter().enumerate() {
            let number = *numbers.entry(std::ptr::from_ref(&*tensor.spec)).or_insert(by_spec.len());
            by_spec.resize_with(numbers.len(), Vec::new);
            let place = TensorPlace { file, index };
            match by_spec[number].iter_mut().find(|version| version.has_the_bytes_of(write, tensor)) {
                Some(version) => version.places.push(place),
                None => {
                    by_spec[number].push(TensorVersion { write, tensor, places: vec![place], siblings: 0..0 })
                }
            }
        }
    }
    let mut versions = Vec::new();
    for own in by_spec {
        let siblings = versions.len()..versions.len() + own.len();
        versions
            .extend(own.into_iter().map(|version| TensorVersion { siblings: siblings.clone(), ..version }));
    }
    versions
}

/// The pass's tensors are the versions. A run is whole rows, and its part is the expert that they belong to.
struct GgufEncoding<'a> {
    files: &'a [(&'a GgufWrite<'a>, TensorSink<'a>)],
    versions: Vec<TensorVersion<'a>>,
}

struct GgufBuffers<'a> {
    encoder: RowEncoder<'a>,
    encoded: Vec<u8>,
}

impl<'a> Encoding for GgufEncoding<'a> {
    type Buffers = GgufBuffers<'a>;
    const REMEDY: &'static str = "Give it a wider type with `--tensor-type`";

    fn buffers(&self) -> GgufBuffers<'a> {
        let (first, _) = self.files[0];
        GgufBuffers {
            encoder: RowEncoder::new(&*first.plan.model.source, first.workers.isa),
            encoded: Vec::new(),
        }
    }

    fn tensor_count(&self) -> usize {
        self.versions.len()
    }

    fn stretches(&self) -> Vec<SourceStretch> {
        let mut placed = Vec::new();
        for (index, TensorVersion { write, tensor, siblings, .. }) in self.versions.iter().enumerate() {
            if index != siblings.start {
                continue;
            }
            let height = tensor.spec.height() / tensor.experts();
            let run_length = (RUN_VALUES / tensor.spec.width()).max(1).next_multiple_of(piece_rows(tensor));
            let positions = write.plan.model.source.positions(&tensor.spec, tensor.experts());
            for (expert, position) in positions.into_iter().enumerate() {
                let whole =
                    TensorRun { tensor: index, part: expert, range: expert * height..(expert + 1) * height };
                placed.push((position, SourceStretch { whole, run_length }));
            }
        }
        placed.sort_by_key(|(position, stretch)| (*position, stretch.whole.part));
        placed.into_iter().map(|(_, stretch)| stretch).collect()
    }

    fn versions(&self, tensor: usize) -> Range<usize> {
        self.versions[tensor].siblings.clone()
    }

    fn read_ahead(&self, run: &TensorRun) {
        let TensorVersion { write, tensor, .. } = self.versions[run.tensor];
        write.plan.model.source.read_ahead(&tensor.spec, run.range.clone());
    }

    fn encode(&self, run: &TensorRun, measure: Measure, buffers: &mut GgufBuffers<'a>) -> Result<Distortion> {
        let TensorVersion { write, tensor, .. } = self.versions[run.tensor];
        buffers.encoded.resize(tensor.ty.row_bytes(run.range.len() * tensor.spec.width()), 0);
        buffers.encoder.encode(
            tensor,
            write.importances(tensor),
            write.rounded,
            run,
            measure,
            &mut buffers.encoded,
        )
    }

    fn write(&self, run: &TensorRun, buffers: &GgufBuffers<'a>) -> Result<u64> {
        let TensorVersion { tensor, places, .. } = &self.versions[run.tensor];
        let offset = tensor.ty.row_bytes(run.range.start * tensor.spec.width());
        for place in places {
            let (_, sink) = &self.files[place.file];
            sink(place.index, offset, &buffers.encoded)?;
        }
        Ok((places.len() * buffers.encoded.len()) as u64)
    }

    fn release(&self, run: &TensorRun) {
        let TensorVersion { write, tensor, .. } = self.versions[run.tensor];
        write.plan.model.source.release(&tensor.spec, run.range.clone());
    }

    fn error_limit(&self, tensor: usize) -> f64 {
        self.versions[tensor].tensor.ty.max_error()
    }

    fn describe_error(&self, tensor: usize, error: f64) -> TensorError {
        let tensor = self.versions[tensor].tensor;
        TensorError { tensor: tensor.spec.name.clone(), form: tensor.ty.to_string(), error }
    }
}
