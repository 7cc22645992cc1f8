//! Arithmetic in 16 bits, for AVX2 without VNNI.

use std::arch::x86_64::*;

use hf2q_quant::Isa;

use super::x86::{Avx2, avx2, both, pin_256};
use super::{IsaDispatch, Kernel, Simd};

pub type Shorts = Avx2<false>;

type Int = <Shorts as Simd>::Int;

impl Shorts {
    pub fn of(dispatch: IsaDispatch) -> Option<Self> {
        (dispatch.0 == Isa::Avx2).then_some(Self(()))
    }

    pub fn dispatch(self) -> IsaDispatch {
        IsaDispatch(Isa::Avx2)
    }

    /// Compiles the kernel for this level alone.
    pub fn run(self, kernel: impl Kernel) {
        // SAFETY: `self` proves the target features.
        unsafe { avx2::run(kernel) }
    }

    primitives! {
        pub int_sub(a: Int, b: Int) -> Int { both!(a, b => _mm256_sub_epi32(a, b)) }
        pub short_mul(a: Int, b: Int) -> Int { both!(a, b => _mm256_mullo_epi16(a, b)) }
        /// The even bytes and the odd ones, less 128.
        pub split_offset_bytes(bytes: Int) -> [Int; 2] {
            let bytes = both!(bytes => _mm256_xor_si256(bytes, _mm256_set1_epi8(i8::MIN)));
            let odd = both!(bytes => _mm256_srai_epi16::<8>(bytes));
            [both!(bytes => _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(bytes))), odd]
        }
        /// Writes the even signed bytes and the odd ones, and gives the sum of their products.
        pub split_inputs(runs: &[[u32; 8]], targets: &mut [[[u32; 8]; 2]]) -> u32 {
            let mut sums = _mm256_setzero_si256();
            for (quads, target) in runs.iter().zip(targets) {
                let bytes = _mm256_loadu_si256(quads.as_ptr().cast());
                let [even, odd] = [_mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(bytes)), _mm256_srai_epi16::<8>(bytes)];
                *target = bytemuck::cast([even, odd]);
                sums = _mm256_add_epi32(sums, _mm256_madd_epi16(even, odd));
            }
            bytemuck::cast::<_, [u32; 8]>(sums).into_iter().fold(0, u32::wrapping_add)
        }
        /// Adds to each lane's i32, for both its i16, `(even weight + odd input) · (odd weight + even input)`.
        pub add_crossed(total: Int, weights: [Int; 2], inputs: [u32; 2]) -> Int {
            let [even, odd] = weights;
            let even_input = _mm256_set1_epi32(inputs[0] as i32);
            let odd_input = _mm256_set1_epi32(inputs[1] as i32);
            both!(total, even, odd => {
                let product = _mm256_madd_epi16(_mm256_add_epi16(even, odd_input), _mm256_add_epi16(odd, even_input));
                pin_256(_mm256_add_epi32(total, product))
            })
        }
    }
}
