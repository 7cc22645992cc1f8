//! The int8 matmuls. A few rows stream a panel as it is stored. More rows unpack it a slab at a time.
//!
//! Invariant: a lane is a weight row, sums within a block are integers, and blocks are added in order.
//! So a result does not depend on the tile that it was in, or on whether its weights were unpacked first.

mod block;
mod packed;
#[cfg(target_arch = "aarch64")]
mod pairs;
#[cfg(target_arch = "x86_64")]
mod planes;
#[cfg(target_arch = "x86_64")]
mod signs;
mod stream;
mod tiles;

pub use self::stream::STREAMS;
use super::formats::PanelFormat;
use super::inputs::{InputRounding, InputSums, TILE_ROWS};
use super::shapes::{BlockShape, IntVectors};
use super::{PanelMatmul, PanelSums};
use crate::simd::{IsaDispatch, LANES};

/// A panel is unpacked this many columns at a time, which leaves room for the inputs in a first-level cache.
const SLAB_COLUMNS: usize = 512;

/// Vectors in an unpacked slab. The most is for the shortest blocks: 4 of codes and 2 of factors for 16 columns.
const UNPACKED_VECTORS: usize = SLAB_COLUMNS / 16 * 6;

/// A tile asks for one cache line of the next slab for each this many columns.
const PREFETCH_COLUMNS: usize = 16;

/// The most panels that are unpacked at once.
pub const TILE_PANELS: usize = 2;

/// What a thread needs for its slabs.
#[cfg(target_arch = "x86_64")]
pub const SCRATCH_VECTORS: usize =
    TILE_PANELS * UNPACKED_VECTORS + planes::WORK_VECTORS + signs::WORK_VECTORS;
#[cfg(not(target_arch = "x86_64"))]
pub const SCRATCH_VECTORS: usize = UNPACKED_VECTORS;

/// Rows with no more values than this stay in cache whole, and then each panel is read from start to end.
const CACHED_VALUES: usize = 1 << 17;

type UnpackFn = fn(IsaDispatch, &[u32], &mut IntVectors, Prefetch);

/// One type's kernels.
#[derive(Clone, Copy)]
pub struct Int8Kernels {
    pub rounding: InputRounding,
    unpack: UnpackFn,
    tiles: fn(IsaDispatch, &mut IntVectors, Slab, [Prefetch; TILE_PANELS]),
    stream: Option<fn(IsaDispatch, PanelMatmul, TiledInputs)>,
    streamed_rows: usize,
    #[cfg(target_arch = "x86_64")]
    signs: Option<signs::SignsFn>,
}

/// Some blocks of the rows that panels are multiplied with, and each panel's equal share of sums.
struct Slab<'a> {
    panels: usize,
    /// What the codes have above the weights.
    #[cfg(target_arch = "x86_64")]
    offset: u8,
    blocks: usize,
    rows: usize,
    inputs: TiledInputs<'a>,
    sums: &'a mut PanelSums,
}

/// Rounded rows, from a slab's first block on.
#[derive(Clone, Copy)]
struct TiledInputs<'a> {
    words: &'a [u32],
    tile_words: usize,
}

impl<'a> TiledInputs<'a> {
    #[inline(always)]
    fn of<H: BlockShape>(self, row: usize) -> &'a [u32] {
        &self.words[row / TILE_ROWS * self.tile_words + row % TILE_ROWS * H::INPUT_WORDS..]
    }
}

/// Cache lines of the next slab. Kernels ask for them as they work, so that memory is never idle.
#[derive(Clone, Copy)]
struct Prefetch {
    start: *const u32,
    lines: usize,
}

impl Prefetch {
    /// The start of the next `lines`. When none are left it stays put, so asking again costs no traffic.
    #[inline(always)]
    fn take(&mut self, lines: usize) -> *const u32 {
        let start = self.start;
        let taken = lines.min(self.lines);
        *self = Self { start: start.wrapping_add(taken * LANES), lines: self.lines - taken };
        start
    }
}

impl Int8Kernels {
    pub const fn of<F: PanelFormat<Shape = H>, H: BlockShape>() -> Self {
        let sums = if H::HAS_MINS { InputSums::Plain } else { InputSums::Starts { offset: F::OFFSET } };
        Self {
            rounding: InputRounding { columns: H::COLUMNS, group_columns: 4 * H::QUADS, sums },
            unpack: packed::unpack::<F>,
            tiles: tiles::multiply::<H>,
            stream: if const { F::STREAMED_ROWS > 0 } { Some(stream::multiply::<F>) } else { None },
            streamed_rows: F::STREAMED_ROWS,
            #[cfg(target_arch = "x86_64")]
            signs: if const { H::HAS_BYTES } { Some(signs::multiply::<F>) } else { None },
        }
    }

    /// `inputs` starts at the tile of the matmul's first row.
    pub(super) fn multiply(
        &self,
        dispatch: IsaDispatch,
        matmul: PanelMatmul,
        inputs: &[u32],
        unpacked: &mut IntVectors,
    ) {
        let tile_words = self.rounding.tile_words(matmul.weights.columns);
        #[cfg(target_arch = "x86_64")]
        if let Some(signs) = self.signs
            && let Some(shorts) = crate::simd::shorts::Shorts::of(dispatch)
            && matmul.rows >= signs::LEAST_ROWS
        {
            return signs(shorts, matmul, TiledInputs { words: inputs, tile_words }, unpacked);
        }
        if let Some(stream) = self.stream
            && matmul.rows <= self.streamed_rows
            && !dispatch.is_cramped()
        {
            return stream(dispatch, matmul, TiledInputs { words: inputs, tile_words });
        }
        let PanelMatmul { weights, panels, rows, sums } = matmul;
        let columns = weights.columns;
        let rounding = self.rounding;
        let tile_panels = if rows >= TILE_ROWS { dispatch.tile_panels() } else { 1 };
        let sweep_columns = if rows * columns <= CACHED_VALUES { columns } else { SLAB_COLUMNS };
        let stride = sums.len() / panels.len();

        let slabs = (0..columns).step_by(sweep_columns).flat_map(|sweep| {
            let firsts = (sweep..columns.min(sweep + sweep_columns)).step_by(SLAB_COLUMNS);
            let each_slab = move |panel| firsts.clone().map(move |first| (panel, first));
            panels.clone().step_by(tile_panels).flat_map(each_slab)
        });
        let mut slabs = slabs.peekable();
        while let Some((panel, first)) = slabs.next() {
            let count = tile_panels.min(panels.end - panel);
            let own = first..columns.min(first + SLAB_COLUMNS);
            let slab = Slab {
                panels: count,
                #[cfg(target_arch = "x86_64")]
                offset: if let InputSums::Starts { offset } = rounding.sums { offset } else { 0 },
                blocks: own.len() / rounding.columns,
                rows,
                inputs: TiledInputs { words: &inputs[rounding.tile_words(first)..], tile_words },
                sums: &mut sums[(panel - panels.start) * stride..][..count * stride],
            };
            // After the last slab comes the next item's first.
            let (next_panel, next_first) = slabs.peek().copied().unwrap_or((panels.end, 0));
            let by_tiles = rows.div_ceil(dispatch.tile_rows()) * own.len() / PREFETCH_COLUMNS;
            let mut prefetches = [Prefetch { start: std::ptr::null(), lines: 0 }; TILE_PANELS];
            for (nth, prefetch) in prefetches[..count].iter_mut().enumerate() {
                let packed = weights.slab(panel + nth, own.clone());
                *prefetch = Prefetch {
                    start: weights.address(next_panel + nth, next_first),
                    lines: packed.len().div_ceil(LANES),
                };
                let lines = prefetch.lines.saturating_sub(by_tiles);
                let target = &mut unpacked[nth * UNPACKED_VECTORS..];
                (self.unpack)(dispatch, packed, target, Prefetch { start: prefetch.take(lines), lines });
            }
            (self.tiles)(dispatch, unpacked, slab, prefetches);
        }
    }
}
