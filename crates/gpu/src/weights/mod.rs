//! Puts weights on the device, repacked or in their file's layout. `weights.wgsl` reads either.
//! A matrix that is larger than a buffer is cut into *pieces* of whole rows.

pub mod expert_cache;
pub mod formats;
pub mod in_place;
pub mod repacked;

use std::ops::Range;

use hf2q_graph::{Error, Weight};
use wgpu::Buffer;

use crate::device::context::Context;
use crate::device::{native, readback};

pub const SPAN: usize = 256;
pub const TILE_ROWS: usize = 16;
pub const WORD: usize = 16;
/// The most spans that a narrow matmul takes side by side.
pub const TURN_SPANS: usize = 16;
/// Every kernel's tile divides this, so that no workgroup straddles two pieces.
const PIECE_STEP: usize = 256;
/// How much is in the host's memory at a time.
const UPLOAD_BYTES: usize = 16 << 20;

pub fn packed_bytes(weight: &Weight, rows: usize) -> usize {
    rows.div_ceil(TILE_ROWS) * weight.columns().div_ceil(SPAN) * TILE_ROWS * weight.ty().row_bytes(SPAN)
}

/// The spans that it does take side by side, which decides the order of its sums. Turns have equal shares of a row.
pub fn fours_of(spans: usize) -> usize {
    spans.div_ceil(spans.div_ceil(TURN_SPANS))
}

/// The rows of as many whole tiles as fit in `bytes`, and of at least one.
fn rows_in(weight: &Weight, bytes: usize) -> usize {
    (bytes / packed_bytes(weight, TILE_ROWS)).max(1) * TILE_ROWS
}

/// The rows in each of the buffers that hold a matrix.
pub fn pieces(weight: &Weight, binding_bytes: u64) -> Vec<Range<usize>> {
    // A piece that is read in place has part of a page on each side.
    let room = binding_bytes.saturating_sub(2 * native::page_bytes() as u64);
    let steps = (room / packed_bytes(weight, PIECE_STEP) as u64) as usize;
    let rows = steps.max(1) * PIECE_STEP;
    (0..weight.rows()).step_by(rows).map(|first| first..weight.rows().min(first + rows)).collect()
}

/// Writes a piece's rows, and lets them leave the host's memory. `fill` makes a chunk of some, and returns its place.
pub fn write_in_chunks(
    context: &Context,
    weight: &Weight,
    buffer: &Buffer,
    piece: Range<usize>,
    fill: impl Fn(Range<usize>, &mut Vec<u8>) -> usize,
) -> Result<(), Error> {
    let chunk_rows = rows_in(weight, UPLOAD_BYTES);
    let mut chunk = Vec::new();
    for first in piece.clone().step_by(chunk_rows) {
        let rows = first..piece.end.min(first + chunk_rows);
        let place = fill(rows.clone(), &mut chunk);
        weight.release_rows(rows);
        context.checked(weight.name(), buffer.size(), || {
            // The last chunk was copied while this one was made.
            readback::confirm(context)?;
            context.queue.write(buffer, place as u64, &chunk);
            context.queue.submit_writes();
            Ok(())
        })?;
    }
    Ok(())
}

/// A gain, a bias or a small table, as f32.
pub fn upload_vector(context: &Context, weight: &Weight) -> Result<Buffer, Error> {
    context.filled(weight.name(), bytemuck::cast_slice(&weight.decode()))
}
