//! The tiles for Intel's matrix unit, of 16 rows by two panels.
//!
//! The unit cannot scale a group's sum, so the multipliers go into the weights. Those then take 16 bits, and
//! are cut into two *planes* of signed bytes, whose products give the same integer total.

use std::marker::PhantomData;

use super::block::{add_scaled, multiplier};
use super::{PREFETCH_COLUMNS, Prefetch, Slab, TILE_PANELS, UNPACKED_VECTORS};
use crate::matmul::inputs::TILE_ROWS;
use crate::matmul::shapes::{BlockShape, IntVectors, MAX_FACTORS};
use crate::simd::amx::{Amx, ROWS, SumTile};
use crate::simd::{IsaDispatch, Kernel, LANES, Simd, unrolled};

/// With fewer, making the planes takes as long as they save.
const LEAST_ROWS: usize = 5 * ROWS;

/// A panel's planes are those of a block of 256 columns, or the one of a slab of smaller blocks.
const PANEL_VECTORS: usize = 128;

/// The planes, a block of rows, and the unit's sums.
pub const WORK_VECTORS: usize = TILE_PANELS * PANEL_VECTORS + 4 * ROWS + 4 * ROWS;

/// Multiplies as many of the first rows as fill the unit, if there is one, and returns their number.
/// `unpacked` ends with [`WORK_VECTORS`] to work in.
pub fn multiply<H: BlockShape>(
    dispatch: IsaDispatch,
    unpacked: &mut IntVectors,
    slab: &mut Slab,
    prefetch: &mut [Prefetch; TILE_PANELS],
) -> usize {
    if const { H::COLUMNS >= 32 }
        && slab.rows >= LEAST_ROWS
        && slab.panels == TILE_PANELS
        && let Some(amx) = Amx::open(dispatch, (H::COLUMNS / 4).min(16))
    {
        dispatch.run(Planes::<H> { amx: &amx, unpacked, slab, prefetch, shape: PhantomData });
        return slab.rows / ROWS * ROWS;
    }
    0
}

struct Planes<'a, 'b, H> {
    amx: &'a Amx,
    unpacked: &'a mut IntVectors,
    slab: &'a mut Slab<'b>,
    prefetch: &'a mut [Prefetch; TILE_PANELS],
    shape: PhantomData<H>,
}

impl<H: BlockShape> Kernel for Planes<'_, '_, H> {
    const USES_DOT: bool = true;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        if const { S::WIDE_DOT && S::ACCUMULATORS >= ROWS } {
            self.multiply(s);
        } else {
            unreachable!("AMX comes with AVX-512 VNNI");
        }
    }
}

/// The vectors of a block's planes.
const fn block_vectors<H: BlockShape>() -> usize {
    H::COLUMNS / 4 * if H::GROUPS > 1 { 2 } else { 1 }
}

impl<H: BlockShape> Planes<'_, '_, H> {
    /// While the unit multiplies a block of 16 rows, the vector units fetch the next and finish the last.
    #[inline(always)]
    fn multiply<S: Simd>(self, s: S) {
        let Self { amx, unpacked, slab, prefetch, .. } = self;
        let (unpacked, room) = unpacked.split_at_mut(TILE_PANELS * UNPACKED_VECTORS);
        let (planes, room) = room[..WORK_VECTORS].split_at_mut(TILE_PANELS * PANEL_VECTORS);
        let (staged, totals) = room.split_at_mut(4 * ROWS);
        let staged = staged.as_flattened_mut();
        let totals = totals.as_chunks_mut::<ROWS>().0;
        let vectors = H::UNPACKED_VECTORS;
        let block =
            |panel: usize, index: usize| &unpacked[panel * UNPACKED_VECTORS + index * vectors..][..vectors];
        let span = PANEL_VECTORS / block_vectors::<H>();
        let stride = slab.sums.len() / TILE_PANELS;

        for first in (0..slab.blocks).step_by(span) {
            let blocks = first..slab.blocks.min(first + span);
            for (panel, planes) in planes.chunks_exact_mut(PANEL_VECTORS).enumerate() {
                for (index, planes) in blocks.clone().zip(planes.chunks_exact_mut(block_vectors::<H>())) {
                    make_planes::<S, H>(s, block(panel, index), slab.offset, planes);
                }
            }
            let mut last = None;
            let mut current = Some((0, first));
            stage::<H>(inputs::<H>(slab, 0, first), staged);
            while last.is_some() || current.is_some() {
                let mut next = None;
                if let Some((row, index)) = current {
                    multiply_block::<H>(amx, staged, &planes[(index - first) * block_vectors::<H>()..]);
                    if index + 1 < blocks.end {
                        next = Some((row, index + 1));
                    } else if row + 2 * ROWS <= slab.rows {
                        next = Some((row + ROWS, first));
                    }
                }
                if let Some((row, index)) = next {
                    stage::<H>(inputs::<H>(slab, row, index), staged);
                }
                if let Some((row, index)) = last {
                    let inputs = inputs::<H>(slab, row, index);
                    for (panel, prefetch) in prefetch.iter_mut().enumerate() {
                        let lines = prefetch.lines.min(ROWS / TILE_ROWS * H::COLUMNS / PREFETCH_COLUMNS);
                        let start = prefetch.take(lines);
                        for line in 0..lines {
                            s.prefetch(start.wrapping_add(line * LANES));
                        }
                        let sums = &mut slab.sums[panel * stride + row..][..ROWS];
                        finish::<S, H>(s, &totals[2 * panel..][..2], block(panel, index), inputs, sums);
                    }
                }
                if current.is_some() {
                    amx.store_sums::<0>(&mut totals[0]);
                    amx.store_sums::<2>(&mut totals[2]);
                    if const { H::GROUPS > 1 } {
                        amx.store_sums::<1>(&mut totals[1]);
                        amx.store_sums::<3>(&mut totals[3]);
                    }
                }
                last = current;
                current = next;
            }
        }
    }
}

/// A block of the two tiles of rows from `row` on.
#[inline(always)]
fn inputs<'a, H: BlockShape>(slab: &Slab<'a>, row: usize, index: usize) -> [&'a [u32]; 2] {
    let words = TILE_ROWS * H::INPUT_WORDS;
    let tile = |row: usize| &slab.inputs.of::<H>(row)[index * words..][..words];
    [tile(row), tile(row + TILE_ROWS)]
}

/// Writes the low bytes of a block's weights, and if it has multipliers then their high bytes.
#[inline(always)]
fn make_planes<S: Simd, H: BlockShape>(s: S, block: &IntVectors, offset: u8, planes: &mut IntVectors) {
    let (low, high) = planes.split_at_mut(H::COLUMNS / 4);
    for (group, quads) in block[H::FACTORS..].chunks_exact(H::QUADS).enumerate() {
        let multiplier = s.and(multiplier::<S, H>(s, block, group), s.int_splat(0xffff));
        let multipliers: [u16; 2 * LANES] =
            bytemuck::cast(s.int_store(s.or(multiplier, s.shift_left(multiplier, 16))));
        for (quad, codes) in (group * H::QUADS..).zip(quads) {
            if const { H::GROUPS == 1 } {
                let mut bytes: [u8; 4 * LANES] = bytemuck::cast(*codes);
                for byte in bytes.iter_mut() {
                    *byte = byte.wrapping_sub(offset);
                }
                low[quad] = bytemuck::cast(bytes);
                continue;
            }
            let codes: [u16; 2 * LANES] = bytemuck::cast(*codes);
            let mut bytes = [[0u16; 2 * LANES]; 2];
            for lane in 0..2 * LANES {
                let weight = |code: u16| code.wrapping_sub(offset.into()).wrapping_mul(multipliers[lane]);
                let even = weight(codes[lane] & 0xff);
                let odd = weight(codes[lane] >> 8);
                bytes[0][lane] = even & 0xff | odd << 8;
                // The low byte is read as signed, so the high one is rounded.
                bytes[1][lane] = even.wrapping_add(128) >> 8 | odd.wrapping_add(128) & 0xff00;
            }
            [low[quad], high[quad]] = bytemuck::cast(bytes);
        }
    }
}

/// Copies the rows' codes to whole tiles, which the unit loads far sooner than rows that straddle cache lines.
#[inline(always)]
fn stage<H: BlockShape>(inputs: [&[u32]; 2], staged: &mut [u32]) {
    let quads = (H::COLUMNS / 4).min(16);
    let staged = &mut staged[..ROWS * H::COLUMNS / 4];
    unrolled!(half in 2, 2 => {
        for row in 0..TILE_ROWS {
            let codes = &inputs[half][row * H::INPUT_WORDS..][..H::COLUMNS / 4];
            for (tile, codes) in codes.chunks_exact(quads).enumerate() {
                staged[(tile * ROWS + half * TILE_ROWS + row) * quads..][..quads].copy_from_slice(codes);
            }
        }
    });
}

/// Leaves the first panel's totals with its planes in tiles 0 and 1, and the second's in 2 and 3.
#[inline(always)]
fn multiply_block<H: BlockShape>(amx: &Amx, staged: &[u32], planes: &IntVectors) {
    amx.clear_sums::<0>();
    amx.clear_sums::<2>();
    if const { H::GROUPS == 1 } {
        return add_tile::<H, 4>(amx, staged, planes);
    }
    amx.clear_sums::<1>();
    amx.clear_sums::<3>();
    for quad in [0, 32] {
        add_tile::<H, 4>(amx, &staged[quad * ROWS..], &planes[quad..]);
        add_tile::<H, 5>(amx, &staged[(quad + 16) * ROWS..], &planes[quad + 16..]);
    }
}

#[inline(always)]
fn add_tile<H: BlockShape, const INPUTS: usize>(amx: &Amx, staged: &[u32], planes: &IntVectors) {
    amx.load_inputs::<INPUTS>(staged);
    amx.load_weights::<6>(planes);
    amx.multiply::<0, INPUTS, 6>();
    amx.load_weights::<7>(&planes[PANEL_VECTORS..]);
    amx.multiply::<2, INPUTS, 7>();
    if const { H::GROUPS > 1 } {
        amx.load_weights::<6>(&planes[H::COLUMNS / 4..]);
        amx.multiply::<1, INPUTS, 6>();
        amx.load_weights::<7>(&planes[PANEL_VECTORS + H::COLUMNS / 4..]);
        amx.multiply::<3, INPUTS, 7>();
    }
}

#[inline(always)]
fn finish<S: Simd, H: BlockShape>(
    s: S,
    totals: &[SumTile],
    block: &IntVectors,
    inputs: [&[u32]; 2],
    sums: &mut [[f32; LANES]],
) {
    // A copy can stay in registers, since no store can change it.
    let mut factors = [[0; LANES]; MAX_FACTORS];
    factors[..H::FACTORS].copy_from_slice(&block[..H::FACTORS]);
    unrolled!(half in 2, 2 => {
        for (row, input) in (half * TILE_ROWS..ROWS).zip(inputs[half].chunks_exact(H::INPUT_WORDS)) {
            let mut total = s.int_load(&totals[0][row]);
            if const { H::GROUPS > 1 } {
                total = s.int_add(total, s.shift_left(s.int_load(&totals[1][row]), 8));
            }
            sums[row] = s.store(add_scaled::<S, H>(s, total, &factors, input, s.load(&sums[row])));
        }
    });
}
