//! The one pass over a model: pieces of tensors are encoded in parallel, and written in order.
//!
//! Invariant: at most two batches of pieces are in memory, whatever the model's size. The pieces do
//! not depend on the thread count, so neither do the bytes.

use std::ops::Range;
use std::path::Path;

use hf2q_formats::Error as FileError;
use hf2q_formats::atomic::AtomicFile;
use hf2q_models::Origin;
use hf2q_quant::Isa;
use rayon::prelude::*;

use crate::plan::{Plan, Planned};
use crate::{Progress, Report, Result, Stage};

/// A piece of about this many values stays in a core's cache from decoding to encoding.
const PIECE_VALUES: usize = 1 << 16;
/// A batch has this many pieces for each thread, to even out their lengths.
const PIECES_PER_THREAD: usize = 32;
const MAX_BATCH: usize = 512;

/// What a conversion may use of the processor.
#[derive(Clone, Copy, Debug, Default)]
pub struct Workers {
    /// One for each core, if not given.
    pub threads: Option<usize>,
    /// A cap on the instruction set.
    pub isa: Option<Isa>,
}

/// Some whole rows of a tensor, which its transform maps onto themselves.
pub struct Piece<'a> {
    pub tensor: &'a Planned,
    pub rows: Range<usize>,
}

/// Where the trained tensors' values come from.
pub trait Source: Sync {
    /// Fills `out` with the piece, in its tensor's type. `source` is the tensor's name in a checkpoint.
    fn encode(&self, piece: &Piece, source: &str, isa: Option<Isa>, out: &mut [u8]) -> Result<()>;

    /// Says that the tensor's rows up to the end of this piece will not be read again.
    fn release(&self, _piece: &Piece, _source: &str) {}
}

fn pieces(tensor: &Planned) -> impl Iterator<Item = Piece<'_>> {
    let rows = tensor.values() / tensor.width();
    let step = PIECE_VALUES.div_ceil(tensor.width()).next_multiple_of(tensor.row.origin.transform().period());
    (0..rows).step_by(step).map(move |start| Piece { tensor, rows: start..rows.min(start + step) })
}

fn encode(piece: &Piece, source: &dyn Source, isa: Option<Isa>) -> Result<Vec<u8>> {
    let Planned { row, ty } = piece.tensor;
    let width = piece.tensor.width();
    let mut out = vec![0; ty.row_bytes(piece.rows.len() * width)];
    match &row.origin {
        Origin::Checkpoint { name, .. } => source.encode(piece, name, isa, &mut out)?,
        Origin::Computed(values) => {
            ty.encode(&values[piece.rows.start * width..piece.rows.end * width], &mut out)
        }
    }
    Ok(out)
}

fn encode_batch(batch: &[Piece], source: &dyn Source, isa: Option<Isa>) -> Result<Vec<Vec<u8>>> {
    let encoded = batch.par_iter().with_max_len(1).map(|piece| encode(piece, source, isa)).collect();
    for last in batch.chunk_by(|a, b| std::ptr::eq(a.tensor, b.tensor)).filter_map(<[Piece]>::last) {
        if let Origin::Checkpoint { name, .. } = &last.tensor.row.origin {
            source.release(last, name);
        }
    }
    encoded
}

/// Writes the planned file to `target`, which changes only if all goes well.
pub fn run(plan: &Plan, source: &dyn Source, target: &Path, workers: Workers, report: Report) -> Result<()> {
    let failed = FileError::writing(target);
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = workers.threads.unwrap_or(cores).clamp(1, MAX_BATCH);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build()?;
    if let Some(folder) = target.parent() {
        std::fs::create_dir_all(folder).map_err(&failed)?;
    }
    let mut writer = plan.start(AtomicFile::create(target)?).map_err(&failed)?;
    let total = writer.size();
    let progress = |done| report(Progress { stage: Stage::Convert, name: &plan.name, done, total });

    let mut remaining = plan.tensors.iter().flat_map(pieces);
    let mut ready: Vec<Vec<u8>> = Vec::new();
    loop {
        progress(writer.written());
        let batch: Vec<_> = remaining.by_ref().take(MAX_BATCH.min(threads * PIECES_PER_THREAD)).collect();
        let (written, encoded) = pool.join(
            || ready.iter().try_for_each(|bytes| writer.write(bytes)),
            || encode_batch(&batch, source, workers.isa),
        );
        written.map_err(&failed)?;
        ready = encoded?;
        if ready.is_empty() {
            break;
        }
    }
    writer.finish().map_err(&failed)?.commit()?;
    progress(total);
    Ok(())
}
