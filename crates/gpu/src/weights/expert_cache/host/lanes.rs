//! Eight rows of a repacked tile, one in each lane of AVX2.
//!
//! Invariant: every value here comes from a [`Rows`], which proves that the processor has AVX2, FMA and F16C. Code
//! that uses them must be `#[inline(always)]` and outside any closure, or it is compiled without those features.

#![allow(unsafe_code)]

use std::arch::x86_64::*;

use crate::weights::{TILE_ROWS, WORD};

pub const LANES: usize = 8;

macro_rules! primitives {
    ($($(#[$doc:meta])* $vis:vis fn $name:ident($($parameters:tt)*) -> $out:ty $body:block)+) => {$(
        $(#[$doc])*
        #[inline(always)]
        $vis fn $name($($parameters)*) -> $out {
            // SAFETY: `self` proves the features, and each load is of a slice that was just cut to its size.
            unsafe { $body }
        }
    )+};
}

/// An array with `body` for each index. A closure would lose the target features.
macro_rules! four {
    ($nth:ident => $body:expr) => { four!($nth => $body, 0 1 2 3) };
    ($nth:ident => $body:expr, $($each:literal)+) => { [$({ let $nth: usize = $each; $body }),+] };
}
pub(super) use four;

#[derive(Clone, Copy)]
pub struct Ints(__m256i);

#[derive(Clone, Copy)]
pub struct Floats(__m256);

/// Sixteen bytes of each row, as the `vec4<u32>` of the card's kernels.
#[derive(Clone, Copy)]
pub struct Word(pub [Ints; 4]);

/// One span of the first or the last eight rows of a tile.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    span: &'a [u8],
    first: usize,
}

impl<'a> Rows<'a> {
    #[target_feature(enable = "avx2,fma,f16c")]
    #[inline]
    pub fn new(span: &'a [u8], half: usize) -> Self {
        Self { span, first: half % 2 * LANES }
    }

    primitives! {
        /// A row's word, and that of the row four after it.
        fn pair(self, nth: usize, row: usize) -> __m256i {
            let bytes = &self.span[(nth * TILE_ROWS + self.first + row) * WORD..][..5 * WORD];
            _mm256_loadu2_m128i(bytes[4 * WORD..].as_ptr().cast(), bytes.as_ptr().cast())
        }

        pub fn word(self, nth: usize) -> Word {
            let [a, b, c, d] = four!(row => self.pair(nth, row));
            let early = [_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d)];
            let late = [_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d)];
            Word([
                Ints(_mm256_unpacklo_epi64(early[0], early[1])),
                Ints(_mm256_unpackhi_epi64(early[0], early[1])),
                Ints(_mm256_unpacklo_epi64(late[0], late[1])),
                Ints(_mm256_unpackhi_epi64(late[0], late[1])),
            ])
        }

        /// Four of the bytes that follow a span's whole words, or its last two.
        pub fn rest(self, nth: usize) -> Ints {
            let line = &self.span[self.span.len() / (TILE_ROWS * WORD) * TILE_ROWS * WORD + 4 * TILE_ROWS * nth..];
            Ints(if line.len() >= 4 * TILE_ROWS {
                _mm256_loadu_si256(line[4 * self.first..][..32].as_ptr().cast())
            } else {
                _mm256_cvtepu16_epi32(_mm_loadu_si128(line[2 * self.first..][..16].as_ptr().cast()))
            })
        }

        pub fn splat(self, value: f32) -> Floats { Floats(_mm256_set1_ps(value)) }
    }
}

impl Ints {
    primitives! {
        pub fn and(self, mask: u32) -> Self { Self(_mm256_and_si256(self.0, _mm256_set1_epi32(mask as i32))) }
        pub fn or(self, other: Self) -> Self { Self(_mm256_or_si256(self.0, other.0)) }
        pub fn plus(self, term: i32) -> Self { Self(_mm256_add_epi32(self.0, _mm256_set1_epi32(term))) }
        pub fn times(self, factor: i32) -> Self { Self(_mm256_mullo_epi32(self.0, _mm256_set1_epi32(factor))) }
        pub fn left(self, bits: usize) -> Self { Self(_mm256_sll_epi32(self.0, _mm_cvtsi32_si128(bits as i32))) }
        pub fn right(self, bits: usize) -> Self { Self(_mm256_srl_epi32(self.0, _mm_cvtsi32_si128(bits as i32))) }
        pub fn signed_byte(self, nth: usize) -> Self { Self(_mm256_srai_epi32(self.left(24 - 8 * nth).0, 24)) }
        pub fn float(self) -> Floats { Floats(_mm256_cvtepi32_ps(self.0)) }
        pub fn as_bits(self) -> Floats { Floats(_mm256_castsi256_ps(self.0)) }

        /// The low or the high f16.
        pub fn half(self, nth: usize) -> Floats {
            let Self(bits) = self.right(16 * nth).and(0xffff);
            Floats(_mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1))))
        }

        /// The table's entry for each byte, which must be below 16.
        pub fn lookup(self, table: &[i8; 16]) -> Self {
            Self(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), self.0))
        }
    }

    #[inline(always)]
    pub fn field(self, first_bit: usize, bits: usize) -> Self {
        self.right(first_bit).and((1 << bits) - 1)
    }
}

impl Word {
    /// From each byte, so many bits from `first_bit` up, moved to start at `to`.
    #[inline(always)]
    pub fn fields(self, first_bit: usize, bits: usize, to: usize) -> Self {
        let mask = 0x0101_0101 * ((1 << bits) - 1);
        Self(four!(nth => self.0[nth].right(first_bit).and(mask).left(to)))
    }

    #[inline(always)]
    pub fn or(self, other: Self) -> Self {
        Self(four!(nth => self.0[nth].or(other.0[nth])))
    }

    #[inline(always)]
    pub fn lookup(self, table: &[i8; 16]) -> Self {
        Self(four!(nth => self.0[nth].lookup(table)))
    }

    #[inline(always)]
    pub fn half(self, nth: usize) -> Floats {
        self.0[nth / 2].half(nth % 2)
    }

    primitives! {
        /// The dot product with sixteen signed bytes, none of which is -128. Codes of eight `bits` are signed, and
        /// others have at most six, so that two pairs of products fit an i16.
        pub fn dot(self, bits: usize, inputs: &[u32]) -> Ints {
            let pairs = four!(nth => {
                let Ints(codes) = self.0[nth];
                let input = _mm256_set1_epi32(inputs[nth] as i32);
                if bits == 8 {
                    _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(input, codes))
                } else {
                    _mm256_maddubs_epi16(codes, input)
                }
            });
            let ones = _mm256_set1_epi16(1);
            let [early, late] = [_mm256_add_epi16(pairs[0], pairs[1]), _mm256_add_epi16(pairs[2], pairs[3])];
            Ints(match bits {
                ..6 => _mm256_madd_epi16(_mm256_add_epi16(early, late), ones),
                6 => _mm256_add_epi32(_mm256_madd_epi16(early, ones), _mm256_madd_epi16(late, ones)),
                _ => {
                    let [a, b, c, d] = four!(nth => _mm256_madd_epi16(pairs[nth], ones));
                    _mm256_add_epi32(_mm256_add_epi32(a, b), _mm256_add_epi32(c, d))
                }
            })
        }
    }
}

impl Floats {
    primitives! {
        pub fn plus(self, other: Self) -> Self { Self(_mm256_add_ps(self.0, other.0)) }
        pub fn times(self, other: Self) -> Self { Self(_mm256_mul_ps(self.0, other.0)) }
        pub fn scaled(self, factor: f32) -> Self { self.times(Self(_mm256_set1_ps(factor))) }
        pub fn to_array(self) -> [f32; LANES] { std::mem::transmute(self.0) }
        pub fn mul_add(self, factor: Self, term: Self) -> Self { Self(_mm256_fmadd_ps(self.0, factor.0, term.0)) }
    }
}
