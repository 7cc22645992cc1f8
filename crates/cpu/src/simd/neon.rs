//! The instruction set in NEON, as fours of registers, with and without its dot products.
//!
//! Rust's intrinsics for the int8 instructions and for f16 are unstable, so those are `asm!`.

use std::arch::aarch64::*;
use std::arch::asm;
use std::mem::transmute;

use hf2q_quant::Isa;

use super::{F8_FACTOR, IsaDispatch, Kernel, LANES, Simd};

/// `Neon<true>` is made only where the processor has dot products.
#[derive(Clone, Copy)]
pub struct Neon<const DOTPROD: bool>(());

pub type Int = [int32x4_t; 4];

/// Each level has a module of its own, which lets the compiler work on them in parallel.
pub(super) mod base {
    #[inline(never)]
    pub fn run(kernel: impl super::Kernel) {
        kernel.run(super::Neon::<false>(()));
    }
}

pub(super) mod dotprod {
    #[inline(never)]
    #[target_feature(enable = "dotprod")]
    pub fn run(kernel: impl super::Kernel) {
        kernel.run(super::Neon::<true>(()));
    }
}

/// Evaluates an expression for each of the four registers.
macro_rules! each {
    ($($arg:ident),+ => $body:expr) => {
        [
            { $(let $arg = $arg[0];)+ $body },
            { $(let $arg = $arg[1];)+ $body },
            { $(let $arg = $arg[2];)+ $body },
            { $(let $arg = $arg[3];)+ $body },
        ]
    };
}

/// An instruction that touches only its registers. It is not `pure`, which keeps a tile's in the order that they
/// were written. The compiler would finish one row first, and spill the weights for the others.
macro_rules! instruction {
    ($template:literal, $($operands:tt)+) => {
        // SAFETY: it has no effect but its result, and the function around it has its feature.
        unsafe { asm!($template, $($operands)+, options(nomem, nostack, preserves_flags)) }
    };
}

#[inline]
#[target_feature(enable = "dotprod")]
fn sdot<const NTH: usize>(mut sum: int32x4_t, codes: int32x4_t, inputs: int32x4_t) -> int32x4_t {
    instruction!("sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]", inout(vreg) sum, in(vreg) codes, in(vreg) inputs, const NTH);
    sum
}

#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sums: int32x4_t, codes: int32x4_t, inputs: int32x4_t) -> int32x4_t {
    instruction!("smmla {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) sums, in(vreg) codes, in(vreg) inputs);
    sums
}

#[inline(always)]
fn widen_halves([low, high]: [int16x8_t; 2]) -> [float32x4_t; 4] {
    let (a, b, c, d);
    instruction!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) a, in(vreg) low);
    instruction!("fcvtl2 {0:v}.4s, {1:v}.8h", lateout(vreg) b, in(vreg) low);
    instruction!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) c, in(vreg) high);
    instruction!("fcvtl2 {0:v}.4s, {1:v}.8h", lateout(vreg) d, in(vreg) high);
    [a, b, c, d]
}

#[inline(always)]
fn narrow_floats(low: float32x4_t, high: float32x4_t) -> int16x8_t {
    let halves;
    instruction!("fcvtn {0:v}.4h, {1:v}.4s\nfcvtn2 {0:v}.8h, {2:v}.4s", out(vreg) halves, in(vreg) low, in(vreg) high);
    halves
}

/// Without the instruction. Two products fit an i16, since no input is -128.
#[inline]
#[target_feature(enable = "neon")]
fn widening_dot(sum: int32x4_t, codes: int32x4_t, inputs: int32x4_t) -> int32x4_t {
    let codes = vreinterpretq_s8_s32(codes);
    let inputs = vreinterpretq_s8_s32(inputs);
    vpadalq_s16(
        sum,
        vpaddq_s16(vmull_s8(vget_low_s8(codes), vget_low_s8(inputs)), vmull_high_s8(codes, inputs)),
    )
}

#[inline]
#[target_feature(enable = "neon")]
fn widen_shorts([low, high]: [int16x8_t; 2]) -> Int {
    [vmovl_s16(vget_low_s16(low)), vmovl_high_s16(low), vmovl_s16(vget_low_s16(high)), vmovl_high_s16(high)]
}

#[inline]
#[target_feature(enable = "neon")]
fn widen_bytes(bytes: int8x16_t) -> [int16x8_t; 2] {
    [vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes)]
}

/// Moves each number's bits to an f16's places. A NaN, whose bits are all set, carries into the exponent.
#[inline]
#[target_feature(enable = "neon")]
fn f8_as_f16(widened: int16x8_t) -> int16x8_t {
    let bits = vbicq_s16(vshlq_n_s16::<7>(widened), vdupq_n_s16(0x4000));
    vorrq_s16(bits, vandq_s16(vaddq_s16(bits, vdupq_n_s16(0x80)), vdupq_n_s16(0x4000)))
}

impl<const DOTPROD: bool> Simd for Neon<DOTPROD> {
    type F32 = [float32x4_t; 4];
    type Int = Int;

    const ACCUMULATORS: usize = 4;
    const WIDE_DOT: bool = true;

    primitives! {
        splat(value: f32) -> Self::F32 { [vdupq_n_f32(value); 4] }
        load(values: &[f32; LANES]) -> Self::F32 {
            let values = values.as_chunks::<4>().0;
            each!(values => transmute::<[f32; 4], float32x4_t>(values))
        }
        store(lanes: Self::F32) -> [f32; LANES] { transmute::<Self::F32, [f32; LANES]>(lanes) }
        load_f16(bits: &[u16; LANES]) -> Self::F32 { widen_halves(transmute::<[u16; LANES], [int16x8_t; 2]>(*bits)) }
        load_bf16(bits: &[u16; LANES]) -> Self::F32 {
            let [low, high] = transmute::<[u16; LANES], [int16x8_t; 2]>(*bits);
            let zero = vdupq_n_s16(0);
            let bits = [vzip1q_s16(zero, low), vzip2q_s16(zero, low), vzip1q_s16(zero, high), vzip2q_s16(zero, high)];
            each!(bits => vreinterpretq_f32_s16(bits))
        }
        load_f8(e4m3: &[u8; LANES]) -> Self::F32 {
            let [low, high] = widen_bytes(vld1q_s8(e4m3.as_ptr().cast()));
            let small = widen_halves([f8_as_f16(low), f8_as_f16(high)]);
            each!(small => vmulq_n_f32(small, F8_FACTOR))
        }
        load_i8(codes: &[i8; LANES]) -> Self::F32 { Self(()).to_f32(widen_shorts(widen_bytes(vld1q_s8(codes.as_ptr())))) }
        load_bytes(bytes: &[u8; LANES]) -> Int {
            let bytes = vld1q_u8(bytes.as_ptr());
            widen_shorts(transmute::<[uint16x8_t; 2], [int16x8_t; 2]>([vmovl_u8(vget_low_u8(bytes)), vmovl_high_u8(bytes)]))
        }
        store_f16(lanes: Self::F32) -> [u16; LANES] {
            transmute::<[int16x8_t; 2], [u16; LANES]>([narrow_floats(lanes[0], lanes[1]), narrow_floats(lanes[2], lanes[3])])
        }
        add(a: Self::F32, b: Self::F32) -> Self::F32 { each!(a, b => vaddq_f32(a, b)) }
        sub(a: Self::F32, b: Self::F32) -> Self::F32 { each!(a, b => vsubq_f32(a, b)) }
        mul(a: Self::F32, b: Self::F32) -> Self::F32 { each!(a, b => vmulq_f32(a, b)) }
        div(a: Self::F32, b: Self::F32) -> Self::F32 { each!(a, b => vdivq_f32(a, b)) }
        max(a: Self::F32, b: Self::F32) -> Self::F32 { each!(a, b => vmaxq_f32(a, b)) }
        min(a: Self::F32, b: Self::F32) -> Self::F32 { each!(a, b => vminq_f32(a, b)) }
        mul_add(a: Self::F32, b: Self::F32, c: Self::F32) -> Self::F32 { each!(a, b, c => vfmaq_f32(c, a, b)) }
        sum_lanes(lanes: Self::F32) -> f32 {
            let four = vaddq_f32(vaddq_f32(lanes[0], lanes[2]), vaddq_f32(lanes[1], lanes[3]));
            vpadds_f32(vadd_f32(vget_low_f32(four), vget_high_f32(four)))
        }
        max_lanes(lanes: Self::F32) -> f32 { vmaxvq_f32(vmaxq_f32(vmaxq_f32(lanes[0], lanes[2]), vmaxq_f32(lanes[1], lanes[3]))) }
        to_f32(lanes: Int) -> Self::F32 { each!(lanes => vcvtq_f32_s32(lanes)) }
        round(lanes: Self::F32) -> Int { each!(lanes => vcvtnq_s32_f32(lanes)) }
        as_f32(bits: Int) -> Self::F32 { each!(bits => vreinterpretq_f32_s32(bits)) }
        int_splat(word: u32) -> Int { [vdupq_n_s32(word as i32); 4] }
        int_load(words: &[u32; LANES]) -> Int {
            let words = words.as_chunks::<4>().0;
            each!(words => transmute::<[u32; 4], int32x4_t>(words))
        }
        int_store(lanes: Int) -> [u32; LANES] { transmute::<Int, [u32; LANES]>(lanes) }
        store_i8(lanes: Int) -> [i8; LANES] {
            let [a, b, c, d] = each!(lanes => vreinterpretq_s16_s32(lanes));
            let low = vreinterpretq_s8_s16(vuzp1q_s16(a, b));
            let high = vreinterpretq_s8_s16(vuzp1q_s16(c, d));
            transmute::<int8x16_t, [i8; LANES]>(vuzp1q_s8(low, high))
        }
        int_add(a: Int, b: Int) -> Int { each!(a, b => vaddq_s32(a, b)) }
        int_mul(a: Int, b: Int) -> Int { each!(a, b => vmulq_s32(a, b)) }
        and(a: Int, b: Int) -> Int { each!(a, b => vandq_s32(a, b)) }
        or(a: Int, b: Int) -> Int { each!(a, b => vorrq_s32(a, b)) }
        xor(a: Int, b: Int) -> Int { each!(a, b => veorq_s32(a, b)) }
        shift_left(lanes: Int, bits: usize) -> Int { each!(lanes => vshlq_s32(lanes, vdupq_n_s32(bits as i32))) }
        shift_right(lanes: Int, bits: usize) -> Int {
            each!(lanes => vreinterpretq_s32_u32(vshlq_u32(vreinterpretq_u32_s32(lanes), vdupq_n_s32(-(bits as i32)))))
        }
        byte_bits(lanes: Int, shift: usize, mask: u8) -> Int {
            each!(lanes => {
                let bytes = vreinterpretq_u8_s32(lanes);
                let shifted = if shift == 0 { bytes } else { vshlq_u8(bytes, vdupq_n_s8(-(shift as i8))) };
                vreinterpretq_s32_u8(if mask == 0xff >> shift { shifted } else { vandq_u8(shifted, vdupq_n_u8(mask)) })
            })
        }
        lookup(table: &[u8; 16], bytes: Int) -> Int {
            each!(bytes => vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_s32(bytes))))
        }
        dot4(partial: Int, codes: Int, inputs: &[u32; 4], nth: usize) -> Int {
            let all = vld1q_s32(inputs.as_ptr().cast());
            each!(partial, codes => match nth {
                _ if !DOTPROD => widening_dot(partial, codes, vdupq_n_s32(inputs[nth] as i32)),
                0 => sdot::<0>(partial, codes, all),
                1 => sdot::<1>(partial, codes, all),
                2 => sdot::<2>(partial, codes, all),
                _ => sdot::<3>(partial, codes, all),
            })
        }
        dot2(sum: Int, a: Int, b: Int) -> Int {
            each!(sum, a, b => {
                let a = vreinterpretq_s16_s32(a);
                let b = vreinterpretq_s16_s32(b);
                vaddq_s32(sum, vpaddq_s32(vmull_s16(vget_low_s16(a), vget_low_s16(b)), vmull_high_s16(a, b)))
            })
        }
        /// The first and the second i16 of eight lanes, and then those of the other eight.
        load_pairs(words: &[u32; LANES]) -> Int {
            let halves = [vld2q_s16(words.as_ptr().cast()), vld2q_s16(words[8..].as_ptr().cast())];
            transmute::<[int16x8x2_t; 2], Int>(halves)
        }
        dot_pair(sum: Int, pairs: Int, word: u32) -> Int {
            let inputs = vreinterpret_s16_u32(vdup_n_u32(word));
            let [a, b, c, d] = transmute::<Int, [int16x8_t; 4]>(pairs);
            [
                vmlal_lane_s16::<1>(vmlal_lane_s16::<0>(sum[0], vget_low_s16(a), inputs), vget_low_s16(b), inputs),
                vmlal_high_lane_s16::<1>(vmlal_high_lane_s16::<0>(sum[1], a, inputs), b, inputs),
                vmlal_lane_s16::<1>(vmlal_lane_s16::<0>(sum[2], vget_low_s16(c), inputs), vget_low_s16(d), inputs),
                vmlal_high_lane_s16::<1>(vmlal_high_lane_s16::<0>(sum[3], c, inputs), d, inputs),
            ]
        }
        multiplier(lanes: Int, byte: usize) -> Int {
            let on_top = Self(()).shift_left(lanes, 24 - 8 * byte);
            each!(on_top => vshrq_n_s32::<24>(on_top))
        }
    }

    #[inline(always)]
    fn prefetch<T>(self, address: *const T) {
        // SAFETY: a prefetch never faults, and changes nothing that a program can see.
        unsafe {
            asm!("prfm pldl1keep, [{0}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags))
        };
    }
}

/// Products of two rows with two, eight columns at a time. A value proves that the processor has i8mm.
///
/// A *pair* of vectors holds two numbers for each of the 16 lanes, side by side: the first vector those of
/// the even lanes, and the second those of the odd ones.
#[derive(Clone, Copy)]
pub struct Matrices(());

/// Work for [`Matrices`].
pub trait MatrixKernel {
    /// Must be `#[inline(always)]`.
    fn run(self, s: Neon<true>, matrices: Matrices);
}

impl Matrices {
    pub fn of(dispatch: IsaDispatch) -> Option<Self> {
        (dispatch.isa() == Isa::NeonI8mm).then_some(Self(()))
    }

    pub fn run(self, kernel: impl MatrixKernel) {
        #[inline(never)]
        #[target_feature(enable = "dotprod,i8mm")]
        fn enabled(kernel: impl MatrixKernel) {
            kernel.run(Neon(()), Matrices(()));
        }
        // SAFETY: `self` proves both features.
        unsafe { enabled(kernel) }
    }

    primitives! {
        /// Makes a pair of two vectors, or the two vectors of a pair.
        pub transpose(a: Int, b: Int) -> [Int; 2] { [each!(a, b => vtrn1q_s32(a, b)), each!(a, b => vtrn2q_s32(a, b))] }
        /// Either vector of the pair that has these two numbers in every lane.
        pub splat_two(a: u32, b: u32) -> Int { [vzip1q_s32(vdupq_n_s32(a as i32), vdupq_n_s32(b as i32)); 4] }
        /// Adds to each lane's sums for two rows the products of its two quads with the rows' `nth` two.
        pub dot8(partials: Int, codes: Int, rows: [&[u32; 4]; 2], nth: usize) -> Int {
            let a = transmute::<[u32; 4], int64x2_t>(*rows[0]);
            let b = transmute::<[u32; 4], int64x2_t>(*rows[1]);
            let inputs = vreinterpretq_s32_s64(if nth == 0 { vzip1q_s64(a, b) } else { vzip2q_s64(a, b) });
            each!(partials, codes => smmla(partials, codes, inputs))
        }
    }
}
