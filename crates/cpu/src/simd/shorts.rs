//! Products of whole bytes, for AVX2 without VNNI.

use std::arch::x86_64::*;

use hf2q_quant::Isa;

use super::x86::{Avx2, avx2, both, together};
use super::{IsaDispatch, Kernel, Simd};

pub type Shorts = Avx2<false>;

/// The runs of 32 inputs that are split at once.
pub const RUNS: usize = 4;
pub const RUN_QUADS: usize = 8;

/// A quad of weights as it is, and with its second, its fourth or both complemented.
pub const COMPLEMENTS: [u32; VARIANTS] = [0, 0xff00, 0xff00_0000, 0xff00_ff00];
pub const VARIANTS: usize = 4;

/// A variant's number is stored times this, which leaves an address only a scale to apply.
const VARIANT_UNIT: u8 = 16;

/// Some runs of a row, with their signs apart.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct SignedInputs {
    magnitudes: [[u32; RUN_QUADS]; RUNS],
    /// Of each pair's first, as an i16 of 1 or -1.
    signs: [[u32; RUN_QUADS]; RUNS],
    /// For each run's first four quads, and then for its last four.
    variants: [[[u8; 4]; RUNS]; 2],
    pub starts: [u32; RUNS],
    pub scales: [f32; RUNS],
}

impl SignedInputs {
    #[inline(always)]
    pub fn variant(&self, run: usize, quad: usize) -> usize {
        usize::from(self.variants[quad / 4][run][quad % 4] / VARIANT_UNIT) % VARIANTS
    }
}

type Int = <Shorts as Simd>::Int;

impl Shorts {
    pub fn of(dispatch: IsaDispatch) -> Option<Self> {
        (dispatch.0 == Isa::Avx2).then_some(Self(()))
    }

    /// Compiles the kernel for this level alone.
    pub fn run(self, kernel: impl Kernel) {
        // SAFETY: `self` proves the target features.
        unsafe { avx2::run(kernel) }
    }

    primitives! {
        /// A [`multiplier`](Simd::multiplier) as an i32.
        pub widen(multiplier: Int) -> Int { both!(multiplier => _mm256_srai_epi32::<16>(multiplier)) }
        /// Writes all but the scales.
        pub split_signs(runs: [&[u32; RUN_QUADS]; RUNS], target: &mut SignedInputs) -> () {
            let unit = -i16::from(VARIANT_UNIT);
            let mut variants = [_mm256_setzero_si256(); RUNS];
            let mut starts = variants;
            for run in 0..RUNS {
                let bytes = _mm256_loadu_si256(runs[run].as_ptr().cast());
                let firsts = _mm256_slli_epi16::<8>(bytes);
                let differs = _mm256_srai_epi16::<15>(_mm256_xor_si256(firsts, bytes));
                target.magnitudes[run] = bytemuck::cast(_mm256_abs_epi8(bytes));
                target.signs[run] = bytemuck::cast(_mm256_or_si256(_mm256_srai_epi16::<15>(firsts), _mm256_set1_epi16(1)));
                variants[run] = _mm256_madd_epi16(differs, bytemuck::cast([[unit, 2 * unit]; RUN_QUADS]));
                starts[run] = _mm256_madd_epi16(differs, _mm256_srai_epi16::<8>(bytes));
            }
            let [a, b, c, d] = variants;
            target.variants = bytemuck::cast(_mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d)));
            let [a, b, c, d] = starts;
            let [low, high] = bytemuck::cast(_mm256_hadd_epi32(_mm256_hadd_epi32(a, b), _mm256_hadd_epi32(c, d)));
            target.starts = bytemuck::cast(_mm_add_epi32(low, high));
        }
        /// Adds to each lane's i32 the products of a quad of `inputs` with the variant of the `weights` that it names.
        pub add_signed(total: Int, weights: Int, inputs: &SignedInputs, run: usize, quad: usize) -> Int {
            let magnitudes = _mm256_set1_epi32(inputs.magnitudes[run][quad] as i32);
            let signs = _mm256_set1_epi32(inputs.signs[run][quad] as i32);
            let partials = together(both!(weights => _mm256_maddubs_epi16(magnitudes, weights)));
            let products = together(both!(partials => _mm256_madd_epi16(partials, signs)));
            together(both!(total, products => _mm256_add_epi32(total, products)))
        }
    }
}
