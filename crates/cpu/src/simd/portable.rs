//! The instruction set as loops over arrays, which the compiler vectorises for its target.

use std::array::from_fn;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{F8_FACTOR, Kernel, LANES, Simd};

#[derive(Clone, Copy)]
struct Portable;

#[inline(never)]
pub fn run(kernel: impl Kernel) {
    kernel.run(Portable);
}

/// Without the instruction, `mul_add` is a slow library call.
const HAS_FMA: bool = cfg!(target_feature = "fma");

#[inline(never)]
fn lookup(table: &[u8; 16], mut bytes: [[u8; 16]; 4]) -> [[u8; 16]; 4] {
    for byte in bytes.as_flattened_mut().iter_mut() {
        *byte = table[usize::from(*byte & 0xf)];
    }
    bytes
}

#[inline(always)]
fn fold_halves(mut values: [f32; LANES], combine: impl Fn(f32, f32) -> f32) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            values[lane] = combine(values[lane], values[lane + half]);
        }
    }
    values[0]
}

macro_rules! lane_wise {
    ($($name:ident($($arg:ident: $ty:ident),+) -> $out:ident $body:block)+) => {$(
        #[inline(always)]
        fn $name(self, $($arg: Self::$ty),+) -> Self::$out {
            let mut result = [Default::default(); LANES];
            for (lane, result) in result.iter_mut().enumerate() {
                $(let $arg = $arg[lane];)+
                *result = $body;
            }
            result
        }
    )+};
}

impl Simd for Portable {
    type F32 = [f32; LANES];
    type Int = [u32; LANES];

    const ACCUMULATORS: usize = 4;
    const WIDE_DOT: bool = false;
    /// The registers of SSE hold only four vectors.
    const IS_CRAMPED: bool = cfg!(target_arch = "x86_64");

    lane_wise! {
        add(a: F32, b: F32) -> F32 { a + b }
        sub(a: F32, b: F32) -> F32 { a - b }
        mul(a: F32, b: F32) -> F32 { a * b }
        div(a: F32, b: F32) -> F32 { a / b }
        max(a: F32, b: F32) -> F32 { if a > b { a } else { b } }
        min(a: F32, b: F32) -> F32 { if a < b { a } else { b } }
        mul_add(a: F32, b: F32, c: F32) -> F32 { if HAS_FMA { a.mul_add(b, c) } else { a * b + c } }
        to_f32(lanes: Int) -> F32 { lanes as i32 as f32 }
        round(lanes: F32) -> Int { lanes.round_ties_even() as i32 as u32 }
        as_f32(bits: Int) -> F32 { f32::from_bits(bits) }
        int_add(a: Int, b: Int) -> Int { a.wrapping_add(b) }
        int_mul(a: Int, b: Int) -> Int { a.wrapping_mul(b) }
        and(a: Int, b: Int) -> Int { a & b }
        or(a: Int, b: Int) -> Int { a | b }
        xor(a: Int, b: Int) -> Int { a ^ b }
        dot2(sum: Int, a: Int, b: Int) -> Int {
            let low = i32::from(a as i16) * i32::from(b as i16);
            sum.wrapping_add_signed(low.wrapping_add((a as i32 >> 16) * (b as i32 >> 16)))
        }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::F32 {
        [value; LANES]
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Self::F32 {
        *values
    }

    #[inline(always)]
    fn store(self, lanes: Self::F32) -> [f32; LANES] {
        lanes
    }

    #[inline(always)]
    fn sum_lanes(self, lanes: Self::F32) -> f32 {
        fold_halves(lanes, |a, b| a + b)
    }

    #[inline(always)]
    fn max_lanes(self, lanes: Self::F32) -> f32 {
        fold_halves(lanes, |a, b| if a > b { a } else { b })
    }

    #[inline(always)]
    fn load_f16(self, bits: &[u16; LANES]) -> Self::F32 {
        let mut values = [0.0; LANES];
        bits.map(f16::from_bits).convert_to_f32_slice(&mut values);
        values
    }

    #[inline(always)]
    fn load_bf16(self, bits: &[u16; LANES]) -> Self::F32 {
        from_fn(|lane| f32::from_bits(u32::from(bits[lane]) << 16))
    }

    #[inline(always)]
    fn load_f8(self, e4m3: &[u8; LANES]) -> Self::F32 {
        let half = |byte: u8| {
            if byte & 0x7f == 0x7f { f16::NAN.to_bits() } else { (byte as i8 as u16) << 7 & !0x4000 }
        };
        self.mul(self.load_f16(&e4m3.map(half)), self.splat(F8_FACTOR))
    }

    #[inline(always)]
    fn load_i8(self, codes: &[i8; LANES]) -> Self::F32 {
        codes.map(f32::from)
    }

    #[inline(always)]
    fn load_bytes(self, bytes: &[u8; LANES]) -> Self::Int {
        bytes.map(u32::from)
    }

    #[inline(always)]
    fn lookup(self, table: &[u8; 16], bytes: Self::Int) -> Self::Int {
        bytemuck::cast(lookup(table, bytemuck::cast(bytes)))
    }

    #[inline(always)]
    fn store_f16(self, lanes: Self::F32) -> [u16; LANES] {
        lanes.map(|value| f16::from_f32(value).to_bits())
    }

    #[inline(always)]
    fn int_splat(self, word: u32) -> Self::Int {
        [word; LANES]
    }

    #[inline(always)]
    fn int_load(self, words: &[u32; LANES]) -> Self::Int {
        *words
    }

    #[inline(always)]
    fn int_store(self, lanes: Self::Int) -> [u32; LANES] {
        lanes
    }

    #[inline(always)]
    fn store_i8(self, lanes: Self::Int) -> [i8; LANES] {
        lanes.map(|lane| lane as i8)
    }

    #[inline(always)]
    fn shift_left(self, lanes: Self::Int, bits: usize) -> Self::Int {
        from_fn(|lane| lanes[lane] << bits)
    }

    #[inline(always)]
    fn shift_right(self, lanes: Self::Int, bits: usize) -> Self::Int {
        from_fn(|lane| lanes[lane] >> bits)
    }

    /// In 16-bit lanes, which every vector unit can multiply.
    #[inline(always)]
    fn dot4(self, partial: Self::Int, codes: Self::Int, inputs: &[u32; 4], nth: usize) -> Self::Int {
        let inputs = self.int_splat(inputs[nth]);
        let [mut sums, codes, inputs]: [[i16; 2 * LANES]; 3] = bytemuck::cast([partial, codes, inputs]);
        for (lane, sum) in sums.iter_mut().enumerate() {
            let low = (codes[lane] << 8 >> 8).wrapping_mul(inputs[lane] << 8 >> 8);
            *sum = sum.wrapping_add(low).wrapping_add((codes[lane] >> 8).wrapping_mul(inputs[lane] >> 8));
        }
        bytemuck::cast(sums)
    }

    #[inline(always)]
    fn multiplier(self, lanes: Self::Int, byte: usize) -> Self::Int {
        from_fn(|lane| u32::from((lanes[lane] >> (8 * byte)) as i8 as u16) * 0x1_0001)
    }

    #[inline(always)]
    fn prefetch<T>(self, _address: *const T) {}
}
