//! Intel's matrix unit, which multiplies 16 rows with a panel in one instruction.
//!
//! Rust's intrinsics for it are unstable, so this is `asm!`. The compiler never uses the tile registers,
//! so what one block leaves in them is there for the next.

use std::arch::asm;

use hf2q_quant::Isa;

use super::{IsaDispatch, LANES};

/// The rows of a tile of inputs or of sums.
pub const ROWS: usize = 16;

/// A vector for each row.
pub type SumTile = [[u32; LANES]; ROWS];

/// The tile registers, while this thread has them set up to take `quads` quads at a time: tiles 0 to 3
/// hold sums, 4 and 5 inputs, and 6 and 7 weights.
pub struct Amx {
    quads: usize,
}

#[repr(C, align(64))]
struct TileConfig {
    palette: [u8; 16],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

impl Amx {
    /// `None` unless the processor has it. A thread must hold one at most.
    #[inline(always)]
    pub fn open(dispatch: IsaDispatch, quads: usize) -> Option<Self> {
        assert!((1..=16).contains(&quads));
        if dispatch.isa() != Isa::Amx {
            return None;
        }
        let mut config = TileConfig { palette: [0; 16], row_bytes: [0; 16], rows: [0; 16] };
        config.palette[0] = 1;
        config.row_bytes[..8].fill(4 * LANES as u16);
        config.row_bytes[4..6].fill(4 * quads as u16);
        config.rows[..6].fill(ROWS as u8);
        config.rows[6..8].fill(quads as u8);
        // SAFETY: the level proves the instruction and the system's permission, and the shapes are valid.
        unsafe {
            asm!("ldtilecfg [{0}]", in(reg) &raw const config, options(readonly, nostack, preserves_flags))
        };
        Some(Self { quads })
    }

    #[inline(always)]
    pub fn clear_sums<const TILE: usize>(&self) {
        // SAFETY: the tiles are set up.
        unsafe { asm!("tilezero tmm{0}", const TILE, options(nomem, nostack, preserves_flags)) };
    }

    /// Each row's quads, row after row.
    #[inline(always)]
    pub fn load_inputs<const TILE: usize>(&self, rows: &[u32]) {
        const { assert!(TILE == 4 || TILE == 5) };
        // SAFETY: the slice has all the tile's rows.
        unsafe { load::<TILE>(rows[..ROWS * self.quads].as_ptr(), 4 * self.quads) };
    }

    /// A vector for each quad.
    #[inline(always)]
    pub fn load_weights<const TILE: usize>(&self, quads: &[[u32; LANES]]) {
        const { assert!(TILE == 6 || TILE == 7) };
        // SAFETY: the slice has all the tile's rows.
        unsafe { load::<TILE>(quads[..self.quads].as_ptr().cast(), 4 * LANES) };
    }

    /// Adds the products of signed bytes.
    #[inline(always)]
    pub fn multiply<const SUMS: usize, const INPUTS: usize, const WEIGHTS: usize>(&self) {
        const { assert!(SUMS < 4 && INPUTS / 2 == 2 && WEIGHTS / 2 == 3) };
        // SAFETY: the tiles are set up with shapes that match.
        unsafe {
            asm!("tdpbssd tmm{0}, tmm{1}, tmm{2}", const SUMS, const INPUTS, const WEIGHTS, options(nomem, nostack, preserves_flags));
        }
    }

    #[inline(always)]
    pub fn store_sums<const TILE: usize>(&self, sums: &mut SumTile) {
        const { assert!(TILE < 4) };
        // SAFETY: the target is as large as the tile.
        unsafe {
            asm!("tilestored [{0} + {1}], tmm{2}", in(reg) sums.as_mut_ptr(), in(reg) 4 * LANES, const TILE, options(nostack, preserves_flags));
        }
    }
}

/// # Safety
/// The tiles must be set up, and each of this one's rows must be readable.
#[inline(always)]
unsafe fn load<const TILE: usize>(first: *const u32, stride: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        asm!("tileloadd tmm{2}, [{0} + {1}]", in(reg) first, in(reg) stride, const TILE, options(readonly, nostack, preserves_flags));
    }
}

impl Drop for Amx {
    /// Otherwise each switch of threads would save 8 KiB more.
    fn drop(&mut self) {
        // SAFETY: `self` proves the instruction.
        unsafe { asm!("tilerelease", options(nomem, nostack, preserves_flags)) };
    }
}
