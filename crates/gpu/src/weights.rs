//! Repacks matrices so that every load is 16 aligned bytes and neighbouring threads read neighbouring
//! bytes. No bit changes: a matrix grows only by its padding to whole spans and tiles.
//!
//! A span is 256 values of a row, with each field of its blocks gathered together. A tile is one span
//! of 16 rows: their first 16-byte words, then their second, and so on, then any bytes left over, four at a time.

use std::collections::HashSet;
use std::ops::Range;
use std::thread;

use hf2q_graph::{Error, Graph, Op, Weight};
use wgpu::Buffer;

use crate::context::Context;
use crate::format::format_of;
use crate::fuse::is_uploaded;
use crate::native;

pub const SPAN: usize = 256;
pub const TILE_ROWS: usize = 16;
pub const WORD: usize = 16;
/// Every kernel's tile divides this, so that no workgroup straddles two pieces.
const PIECE_STEP: usize = 256;
/// How much is in the host's memory at a time.
const UPLOAD_BYTES: usize = 16 << 20;
/// How much of that one thread repacks.
const THREAD_BYTES: usize = 2 << 20;

fn packed_bytes(weight: &Weight, rows: usize) -> usize {
    rows.div_ceil(TILE_ROWS) * weight.columns().div_ceil(SPAN) * TILE_ROWS * weight.ty().row_bytes(SPAN)
}

/// What a graph's weights take on the device. The tables that the host reads are not there.
pub fn device_bytes(graph: &Graph) -> u64 {
    let mut seen = HashSet::new();
    let held = graph.nodes().iter().filter(|node| !is_uploaded(&node.op)).flat_map(|node| {
        let is_matrix = matches!(node.op, Op::Matmul { .. } | Op::RoutedMatmul { .. });
        node.op.weights().into_iter().map(move |weight| (weight, is_matrix))
    });
    let bytes = |(weight, is_matrix): (&Weight, bool)| match is_matrix {
        true => packed_bytes(weight, weight.rows()) as u64,
        false => 4 * (weight.rows() * weight.columns()) as u64,
    };
    held.filter(|(weight, is_matrix)| seen.insert((weight.identity(), *is_matrix))).map(bytes).sum()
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

pub fn upload_piece(context: &Context, weight: &Weight, piece: Range<usize>) -> Result<Buffer, Error> {
    let fields = format_of(weight)?.fields;
    let buffer = context.storage(weight.name(), packed_bytes(weight, piece.len()) as u64)?;
    write_in_chunks(context, weight, &buffer, piece.clone(), |rows, chunk| {
        pack(weight, fields, rows.clone(), chunk);
        packed_bytes(weight, rows.start - piece.start)
    })?;
    Ok(buffer)
}

/// Writes a piece's rows, and lets them leave the host's memory. `fill` makes a chunk of some, and returns its place.
pub fn write_in_chunks(
    context: &Context,
    weight: &Weight,
    buffer: &Buffer,
    piece: Range<usize>,
    fill: impl Fn(Range<usize>, &mut Vec<u8>) -> usize,
) -> Result<(), Error> {
    let (chunk_rows, mut chunk) = (rows_in(weight, UPLOAD_BYTES), Vec::new());
    for first in piece.clone().step_by(chunk_rows) {
        let rows = first..piece.end.min(first + chunk_rows);
        let place = fill(rows.clone(), &mut chunk);
        weight.release_rows(rows);
        context.checked(weight.name(), buffer.size(), || {
            // The last chunk was copied while this one was made.
            context.wait()?;
            context.queue.write_buffer(buffer, place as u64, &chunk);
            context.queue.submit([]);
            Ok(())
        })?;
    }
    Ok(())
}

/// A gain, a bias or a small table, as f32.
pub fn upload_vector(context: &Context, weight: &Weight) -> Result<Buffer, Error> {
    context.filled(weight.name(), bytemuck::cast_slice(&weight.decode()))
}

fn pack(weight: &Weight, fields: &[(usize, usize)], rows: Range<usize>, packed: &mut Vec<u8>) {
    packed.clear();
    packed.resize(packed_bytes(weight, rows.len()), 0);
    let each = rows_in(weight, THREAD_BYTES);
    if rows.len() <= each {
        return pack_tiles(weight, fields, rows, packed);
    }
    thread::scope(|scope| {
        for (first, packed) in rows.clone().step_by(each).zip(packed.chunks_mut(packed_bytes(weight, each))) {
            let own = first..rows.end.min(first + each);
            scope.spawn(move || pack_tiles(weight, fields, own, packed));
        }
    });
}

fn pack_tiles(weight: &Weight, fields: &[(usize, usize)], rows: Range<usize>, packed: &mut [u8]) {
    let ty = weight.ty();
    let (span_bytes, spans) = (ty.row_bytes(SPAN), weight.columns().div_ceil(SPAN));
    let mut gathered = vec![0; span_bytes];
    for (nth, row) in rows.enumerate() {
        let (lane, tile_bytes) = (nth % TILE_ROWS, TILE_ROWS * span_bytes);
        let tiles = packed[nth / TILE_ROWS * spans * tile_bytes..].chunks_exact_mut(tile_bytes);
        for (span, tile) in weight.row(row).chunks(span_bytes).zip(tiles) {
            let (words, rest) = gather(ty.block_bytes(), fields, span, &mut gathered).as_chunks::<WORD>();
            let (word_lines, rest_line) = tile.split_at_mut(TILE_ROWS * WORD * words.len());
            for (word, line) in
                words.iter().zip(word_lines.as_chunks_mut::<WORD>().0.chunks_exact_mut(TILE_ROWS))
            {
                line[lane] = *word;
            }
            for (bytes, line) in rest.chunks(4).zip(rest_line.chunks_mut(4 * TILE_ROWS)) {
                line[lane * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
            }
        }
    }
}

/// A whole span, field after field. Missing blocks are zero.
fn gather<'a>(
    block_bytes: usize,
    fields: &[(usize, usize)],
    span: &'a [u8],
    gathered: &'a mut [u8],
) -> &'a [u8] {
    if fields.is_empty() && span.len() == gathered.len() {
        return span;
    }
    gathered.fill(0);
    if fields.is_empty() {
        gathered[..span.len()].copy_from_slice(span);
    }
    let (blocks, mut offset) = (gathered.len() / block_bytes, 0);
    for &(start, end) in fields {
        for (block, place) in
            span.chunks_exact(block_bytes).zip(gathered[offset..].chunks_exact_mut(end - start))
        {
            place.copy_from_slice(&block[start..end]);
        }
        offset += blocks * (end - start);
    }
    gathered
}
