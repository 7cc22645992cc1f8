//! Repacks matrices so that every load is 16 aligned bytes and neighbouring threads read neighbouring
//! bytes. No bit changes: a matrix grows only by its padding to whole spans and tiles.
//!
//! A span is 256 values of a row, with each field of its blocks gathered together. A tile is one span
//! of 16 rows: their first 16-byte words, then their second, and so on, then any bytes left over, four at a time.

use std::ops::Range;
use std::thread;

use hf2q_graph::{Error, Weight};
use wgpu::Buffer;

use super::formats::format_of;
use super::{SPAN, TILE_ROWS, WORD, packed_bytes, rows_in, write_in_chunks};
use crate::device::context::Context;

/// How much of a chunk one thread repacks.
const THREAD_BYTES: usize = 2 << 20;

pub fn upload_piece(context: &Context, weight: &Weight, piece: Range<usize>) -> Result<Buffer, Error> {
    let buffer = context.storage(weight.name(), packed_bytes(weight, piece.len()) as u64)?;
    write_piece(context, weight, piece, &buffer)?;
    Ok(buffer)
}

pub fn write_piece(
    context: &Context,
    weight: &Weight,
    piece: Range<usize>,
    buffer: &Buffer,
) -> Result<(), Error> {
    let fields = format_of(weight)?.fields;
    write_in_chunks(context, weight, buffer, piece.clone(), |rows, chunk| {
        pack(weight, fields, rows.clone(), chunk);
        packed_bytes(weight, rows.start - piece.start)
    })
}

#[cfg(all(test, target_os = "linux"))]
pub fn whole(weight: &Weight) -> Result<Vec<u8>, Error> {
    let mut packed = Vec::new();
    pack(weight, format_of(weight)?.fields, 0..weight.rows(), &mut packed);
    Ok(packed)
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
    let span_bytes = ty.row_bytes(SPAN);
    let spans = weight.columns().div_ceil(SPAN);
    let mut gathered = vec![0; span_bytes];
    for (nth, row) in rows.enumerate() {
        let lane = nth % TILE_ROWS;
        let tile_bytes = TILE_ROWS * span_bytes;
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
    let blocks = gathered.len() / block_bytes;
    let mut offset = 0;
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
