//! Weights repacked so that a lane is a weight row. A panel is 16 rows, and about as large as they were.

use std::iter::zip;
use std::ops::Range;

use half::{bf16, f16};
use hf2q_graph::{Error, Weight};
use hf2q_quant::BlockType;

use super::formats::{self, PanelFormat};
use super::inputs::{INT16_COLUMNS, INT16_ROUNDING, INT16_WORDS, InputRounding};
use super::quantized::Int8Kernels;
use super::{PanelMatmul, float, int16};
use crate::float_tile::{F8, TileElement};
use crate::memory::Region;
use crate::pool::ThreadPool;
use crate::simd::{IsaDispatch, LANES};

/// One matrix, or several of a size, each starting a new panel.
pub struct Panels {
    pub ty: BlockType,
    pub matrices: usize,
    /// Of each matrix.
    pub rows: usize,
    pub columns: usize,
    /// The bank and the place in it of a weight that the expert cache holds. There are then no panels here.
    pub cached: Option<(usize, usize)>,
    layout: &'static PanelLayout,
    words: Region,
}

/// Makes panels of a weight's rows.
#[derive(Clone, Copy)]
pub struct Packer {
    layout: &'static PanelLayout,
    ty: BlockType,
    columns: usize,
    /// The panels of each matrix.
    count: usize,
}

impl Packer {
    /// Where some panels of a matrix are.
    pub fn words_of(self, matrix: usize, panels: Range<usize>) -> Range<usize> {
        let start_of = |panel| (matrix * self.count + panel) * self.layout.words(self.columns);
        start_of(panels.start)..start_of(panels.end)
    }

    /// `rows` start a panel, and are all of one matrix.
    pub fn pack(self, rows: &[u8], panels: &mut [u32]) {
        let row_bytes = self.ty.row_bytes(self.columns);
        for (rows, panel) in
            zip(rows.chunks(LANES * row_bytes), panels.chunks_exact_mut(self.layout.words(self.columns)))
        {
            for (lane, row) in rows.chunks_exact(row_bytes).enumerate() {
                (self.layout.place_row)(row, self.ty.block_bytes(), lane, panel);
            }
            (self.layout.finish)(panel);
        }
    }
}

/// How a type is stored in a panel, and multiplied.
struct PanelLayout {
    block_columns: usize,
    block_words: usize,
    /// Takes a row, the bytes of its blocks, a lane and the panel.
    place_row: fn(&[u8], usize, usize, &mut [u32]),
    /// Takes a panel that has all its rows.
    finish: fn(&mut [u32]),
    method: Method,
}

pub(super) enum Method {
    Float(fn(IsaDispatch, PanelMatmul, &[f32], &[u32])),
    Int16,
    Quantized(Int8Kernels),
}

impl PanelLayout {
    fn of(ty: BlockType) -> Option<&'static Self> {
        macro_rules! layouts {
            ($($float:ident $element:ty),+; $($quantized:ident $format:ty),+) => {
                match ty {
                    $(BlockType::$float => Some(const { &Self::float::<$element>() }),)+
                    $(BlockType::$quantized => Some(const { &Self::quantized::<$format>() }),)+
                    BlockType::I32 => None,
                }
            };
        }
        use formats::*;
        layouts! {
            F32 f32, F16 f16, BF16 bf16, F8E4M3 F8;
            Q1_0 Q1_0, Q2_0 Q2_0, Q4_0 Q4_0, Q4_1 Q4_1, Q5_0 Q5_0, Q5_1 Q5_1, Q8_0 Q8_0,
            Q2K Q2K, Q3K Q3K, Q4K Q4K, Q5K Q5K, Q6K Q6K,
            IQ1S Indexed<Iq1S>, IQ1M Indexed<Iq1M>, IQ2XXS Indexed<Iq2Xxs>, IQ2XS Indexed<Iq2Xs>,
            IQ2S Indexed<Iq2S>, IQ3XXS Indexed<Iq3Xxs>, IQ3S Indexed<Iq3S>, IQ4NL Iq4Nl, IQ4XS Iq4Xs,
            TQ1_0 Tq1_0, TQ2_0 Tq2_0, MXFP4 Mxfp4, NVFP4 Nvfp4
        }
    }

    /// `None` unless the weight is in 16-bit floats, and its rows are whole blocks.
    fn in_int16(weight: &Weight) -> Option<&'static Self> {
        const fn layout(place_row: fn(&[u8], usize, usize, &mut [u32])) -> PanelLayout {
            let block_words = INT16_WORDS * LANES;
            PanelLayout {
                block_columns: INT16_COLUMNS,
                block_words,
                place_row,
                finish: |_| {},
                method: Method::Int16,
            }
        }
        match weight.ty() {
            _ if !weight.columns().is_multiple_of(INT16_COLUMNS) => None,
            BlockType::F16 => Some(const { &layout(int16::place_row::<f16>) }),
            BlockType::BF16 => Some(const { &layout(int16::place_row::<bf16>) }),
            _ => None,
        }
    }

    fn choose(weight: &Weight, allows_int16: bool) -> Option<&'static Self> {
        match Self::in_int16(weight) {
            Some(layout) if allows_int16 => Some(layout),
            _ => Self::of(weight.ty()),
        }
    }

    const fn float<E: TileElement>() -> Self {
        Self {
            block_columns: 1,
            block_words: size_of::<[E; LANES]>() / 4,
            place_row: place_floats::<E>,
            finish: |_| {},
            method: Method::Float(float::multiply::<E>),
        }
    }

    const fn quantized<F: PanelFormat>() -> Self {
        Self {
            block_columns: F::COLUMNS,
            block_words: F::BLOCK_WORDS,
            place_row: formats::place_row::<F>,
            finish: formats::finish::<F>,
            method: Method::Quantized(Int8Kernels::of::<F, F::Shape>()),
        }
    }

    fn words(&self, columns: usize) -> usize {
        columns / self.block_columns * self.block_words
    }
}

fn place_floats<E: TileElement>(row: &[u8], _block_bytes: usize, lane: usize, panel: &mut [u32]) {
    for (stored, line) in
        zip(row.chunks_exact(size_of::<E>()), bytemuck::cast_slice_mut::<_, [E; LANES]>(panel))
    {
        line[lane] = bytemuck::pod_read_unaligned(stored);
    }
}

impl Panels {
    /// Room for so many `matrices` like those of a weight that has this many `experts`.
    pub fn empty(
        weight: &Weight,
        experts: usize,
        matrices: usize,
        allows_int16: bool,
    ) -> Result<Self, Error> {
        let ty = weight.ty();
        let rows = weight.rows() / experts;
        let layout = PanelLayout::choose(weight, allows_int16)
            .ok_or_else(|| Error::Unsupported(format!("a matmul with {weight:?}")))?;
        let words = matrices * rows.div_ceil(LANES) * layout.words(weight.columns());
        let words = Region::for_streaming::<u32>(words, weight.name())?;
        Ok(Self { ty, matrices, rows, columns: weight.columns(), cached: None, layout, words })
    }

    /// What a plan knows of a weight at this place in the expert cache.
    pub fn of_cached(
        weight: &Weight,
        matrices: usize,
        allows_int16: bool,
        place: (usize, usize),
    ) -> Result<Self, Error> {
        Ok(Self { matrices, cached: Some(place), ..Self::empty(weight, matrices, 0, allows_int16)? })
    }

    pub fn pack(
        weight: &Weight,
        matrices: usize,
        allows_int16: bool,
        pool: &ThreadPool,
    ) -> Result<Self, Error> {
        // The source is released after each piece, so that the two copies are never both in memory.
        const PIECE_WORDS: usize = 1 << 19;
        let mut packed = Self::empty(weight, matrices, matrices, allows_int16)?;
        let rows = packed.rows;
        let (packer, words) = packed.packing();
        let panel_words = packer.words_of(0, 0..1).len();
        let first_row = |panel: usize| panel / packer.count * rows + panel % packer.count * LANES;
        let piece_panels = PIECE_WORDS.div_ceil(panel_words);
        pool.for_each_chunk(words, piece_panels * panel_words, |piece, targets| {
            let panels = piece * piece_panels..piece * piece_panels + targets.len() / panel_words;
            for (panel, target) in zip(panels.clone(), targets.chunks_exact_mut(panel_words)) {
                packer.pack(weight.bytes_of(first_row(panel)..first_row(panel + 1)), target);
            }
            weight.release_rows(first_row(panels.start)..first_row(panels.end));
        });
        // Reading one piece may have mapped the edges of its neighbours again.
        weight.release_rows(0..weight.rows());
        Ok(packed)
    }

    pub fn packing(&mut self) -> (Packer, &mut [u32]) {
        let packer = Packer { layout: self.layout, ty: self.ty, columns: self.columns, count: self.count() };
        (packer, self.words.view_mut())
    }

    /// What so many rows of a weight take.
    pub fn bytes(weight: &Weight, rows: usize, allows_int16: bool) -> usize {
        PanelLayout::choose(weight, allows_int16)
            .map_or(0, |layout| 4 * rows.div_ceil(LANES) * layout.words(weight.columns()))
    }

    /// The panels of each matrix.
    pub fn count(&self) -> usize {
        self.rows.div_ceil(LANES)
    }

    pub(super) fn method(&self) -> &Method {
        &self.layout.method
    }

    /// What its inputs need, unless they stay floats.
    pub(super) fn rounding(&self) -> Option<InputRounding> {
        match self.method() {
            Method::Float(_) => None,
            Method::Int16 => Some(INT16_ROUNDING),
            Method::Quantized(kernels) => Some(kernels.rounding),
        }
    }

    /// Panels are numbered through all the matrices.
    pub fn panels(&self, panels: Range<usize>) -> &[u32] {
        let panel_words = self.layout.words(self.columns);
        &self.words.view()[panels.start * panel_words..panels.end * panel_words]
    }

    /// Where a slab starts, for prefetching. It may lie past the last panel.
    pub fn address(&self, panel: usize, column: usize) -> *const u32 {
        let words = panel * self.layout.words(self.columns) + self.layout.words(column);
        self.words.view::<u32>().as_ptr().wrapping_add(words)
    }

    pub fn slab(&self, panel: usize, columns: Range<usize>) -> &[u32] {
        &self.panels(panel..panel + 1)[self.layout.words(columns.start)..self.layout.words(columns.end)]
    }
}
