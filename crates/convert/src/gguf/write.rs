//! Writes a planned file's tensors. Models, projectors, drafters and scratch copies all go this way.

use hf2q_formats::atomic::Existing;
use hf2q_formats::gguf::{GgufLayout, Metadata, Output};
use hf2q_formats::imatrix::Imatrix;
use hf2q_quant::Distortion;
use hf2q_tune::RoundedModel;

use super::encoder::{RowEncoder, piece_rows};
use super::plan::GgufPlan;
use super::replacing::Replaced;
use crate::Result;
use crate::options::Workers;
use crate::pass::{
    Checked, Encoding, Measure, RUN_VALUES, SourceStretch, TensorError, TensorRun, TextCheck, WeightPass,
};
use crate::progress::Reporter;
use crate::source::ModelInput;

/// Takes bytes at an offset within the tensor of an index.
pub type TensorSink<'a> = &'a (dyn Fn(usize, usize, &[u8]) -> Result<()> + Sync);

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
        let checked = self.to_sink(&|tensor, offset, bytes| {
            replaced.check_bytes(&self.plan.tensors[tensor].spec.name, offset, bytes)?;
            Ok(output.write_at(tensor, offset, bytes)?)
        })?;
        Ok((output, checked))
    }

    pub fn to_sink(&self, sink: TensorSink) -> Result<Checked> {
        let text_check = match (self.metadata, self.plan.model.input) {
            (None, _) => TextCheck::None,
            (Some(keys), ModelInput::Gguf(_)) => TextCheck::Advisory(keys),
            (Some(keys), _) => TextCheck::Required(keys),
        };
        let pass = WeightPass {
            encoding: &GgufEncoding { write: self, sink },
            name: &self.plan.name(),
            bytes: self.plan.bytes(),
            text_check,
            workers: self.workers,
            report: self.report,
        };
        pass.run()
    }
}

/// A run is whole rows, and its part is the expert that they belong to.
struct GgufEncoding<'a> {
    write: &'a GgufWrite<'a>,
    sink: TensorSink<'a>,
}

struct GgufBuffers<'a> {
    encoder: RowEncoder<'a>,
    encoded: Vec<u8>,
}

impl<'a> Encoding for GgufEncoding<'a> {
    type Buffers = GgufBuffers<'a>;
    const REMEDY: &'static str = "Give it a wider type with `--tensor-type`";

    fn buffers(&self) -> GgufBuffers<'a> {
        let GgufWrite { plan, rounded, workers, .. } = *self.write;
        GgufBuffers {
            encoder: RowEncoder::new(&*plan.model.source, rounded, workers.isa),
            encoded: Vec::new(),
        }
    }

    fn tensor_count(&self) -> usize {
        self.write.plan.tensors.len()
    }

    fn stretches(&self) -> Vec<SourceStretch> {
        let GgufPlan { model, tensors, .. } = self.write.plan;
        let mut placed = Vec::new();
        for (index, tensor) in tensors.iter().enumerate() {
            let height = tensor.spec.height() / tensor.experts();
            let run_length = (RUN_VALUES / tensor.spec.width()).max(1).next_multiple_of(piece_rows(tensor));
            let positions = model.source.positions(&tensor.spec, tensor.experts());
            for (expert, position) in positions.into_iter().enumerate() {
                let whole =
                    TensorRun { tensor: index, part: expert, range: expert * height..(expert + 1) * height };
                placed.push((position, SourceStretch { whole, run_length }));
            }
        }
        placed.sort_by_key(|(position, stretch)| (*position, stretch.whole.part));
        placed.into_iter().map(|(_, stretch)| stretch).collect()
    }

    fn encode(&self, run: &TensorRun, measure: Measure, buffers: &mut GgufBuffers<'a>) -> Result<Distortion> {
        let tensor = &self.write.plan.tensors[run.tensor];
        let importances = self.write.imatrix.and_then(|imatrix| tensor.importances(imatrix));
        buffers.encoded.resize(tensor.ty.row_bytes(run.range.len() * tensor.spec.width()), 0);
        buffers.encoder.encode(tensor, importances, run, measure, &mut buffers.encoded)
    }

    fn write(&self, run: &TensorRun, buffers: &GgufBuffers<'a>) -> Result<u64> {
        let tensor = &self.write.plan.tensors[run.tensor];
        let offset = tensor.ty.row_bytes(run.range.start * tensor.spec.width());
        (self.sink)(run.tensor, offset, &buffers.encoded)?;
        Ok(buffers.encoded.len() as u64)
    }

    fn release(&self, run: &TensorRun) {
        let GgufPlan { model, tensors, .. } = self.write.plan;
        model.source.release(&tensors[run.tensor].spec, run.range.clone());
    }

    fn error_limit(&self, tensor: usize) -> f64 {
        self.write.plan.tensors[tensor].ty.max_error()
    }

    fn describe_error(&self, tensor: usize, error: f64) -> TensorError {
        let tensor = &self.write.plan.tensors[tensor];
        TensorError { tensor: tensor.spec.name.clone(), form: tensor.ty.to_string(), error }
    }
}
