//! The instruction set in AVX2, as pairs of registers, and in AVX-512, each with and without VNNI.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::{F8_FACTOR, Kernel, LANES, Simd};

/// Only code that is sure of the features makes these. Those of `Avx512` include those of `Avx2<false>`.
#[derive(Clone, Copy)]
pub struct Avx2<const VNNI: bool>(pub(super) ());

#[derive(Clone, Copy)]
struct Avx512<const VNNI: bool>;

/// Has the caller's spilled registers lie within cache lines. One that straddles two stalls when it is loaded again.
#[inline(always)]
fn align_frame() {
    #[repr(align(64))]
    struct Line(u8);
    std::hint::black_box(&mut Line(0).0);
}

/// Each level has a module of its own, which lets the compiler work on them in parallel.
macro_rules! levels {
    ($($name:ident: $simd:expr, $features:literal;)+) => {$(
        pub mod $name {
            #[inline(never)]
            #[target_feature(enable = $features)]
            pub fn run(kernel: impl super::Kernel) {
                super::align_frame();
                kernel.run($simd);
            }
        }
    )+};
}

levels! {
    avx2: super::Avx2::<false>(()), "avx2,fma,f16c,bmi1";
    avx2_vnni: super::Avx2::<true>(()), "avx2,fma,f16c,bmi1,avxvnni";
    avx512: super::Avx512::<false>, "avx2,fma,f16c,bmi1,avx512f,avx512bw,avx512vl";
    avx512_vnni: super::Avx512::<true>, "avx2,fma,f16c,bmi1,avx512f,avx512bw,avx512vl,avx512vnni";
}

/// Evaluates an expression for each of AVX2's two registers.
macro_rules! both {
    ($($arg:ident),+ => $body:expr) => {
        [{ $(let $arg = $arg[0];)+ $body }, { $(let $arg = $arg[1];)+ $body }]
    };
}
pub(super) use both;

/// Combines the upper half of two registers' lanes with the lower, until one is left.
macro_rules! fold_halves {
    ($halves:expr, $eights:ident, $fours:ident) => {{
        let [low, high]: [__m256; 2] = $halves;
        let eight = $eights(low, high);
        let four = $fours(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
        let two = $fours(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32($fours(two, _mm_movehdup_ps(two)))
    }};
}

/// Keeps a chain of sums as it was written. The compiler would make it a tree, which needs more
/// registers than there are.
macro_rules! pin {
    ($name:ident, $feature:literal, $vector:ty, $class:ident) => {
        #[inline]
        #[target_feature(enable = $feature)]
        pub(super) fn $name(mut sum: $vector) -> $vector {
            // SAFETY: the template is a comment.
            unsafe { asm!("/* {0} */", inout($class) sum, options(nomem, nostack, preserves_flags)) };
            sum
        }
    };
}

pin!(pin_512, "avx512f", __m512i, zmm_reg);

/// Pins both halves at once. Zen 3 spreads two multiplies and then two additions over its units a tenth better
/// than the same in turn.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn together([mut low, mut high]: [__m256i; 2]) -> [__m256i; 2] {
    // SAFETY: the template is a comment.
    unsafe {
        asm!("/* {} {} */", inout(ymm_reg) low, inout(ymm_reg) high, options(nomem, nostack, preserves_flags))
    };
    [low, high]
}

/// The compiler would split this instruction in two, to shorten a chain that is not the bottleneck.
macro_rules! dpwssd {
    ($name:ident, $feature:literal, $vector:ty, $class:ident, $template:literal) => {
        #[inline]
        #[target_feature(enable = $feature)]
        fn $name(mut sum: $vector, a: $vector, b: $vector) -> $vector {
            // SAFETY: it touches only these registers, and the feature includes it.
            unsafe {
                asm!($template, inout($class) sum, in($class) a, in($class) b, options(pure, nomem, nostack, preserves_flags))
            };
            sum
        }
    };
}

dpwssd!(dpwssd_256, "avxvnni", __m256i, ymm_reg, "{{vex}} vpdpwssd {0}, {1}, {2}");
dpwssd!(dpwssd_512, "avx512vnni", __m512i, zmm_reg, "vpdpwssd {0}, {1}, {2}");

/// Moves each number's bits to an f16's places. A NaN, whose bits are all set, carries into the exponent.
#[inline]
#[target_feature(enable = "avx2")]
fn f8_as_f16(e4m3: &[u8; LANES]) -> __m256i {
    let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(bytemuck::cast(*e4m3)));
    let bits = _mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted);
    _mm256_or_si256(
        bits,
        _mm256_and_si256(_mm256_add_epi16(bits, _mm256_set1_epi16(0x80)), _mm256_set1_epi16(0x4000)),
    )
}

/// Two instructions for each entry. The compiler's take four, and on Zen a gather takes as long as those.
#[inline]
#[target_feature(enable = "avx2,bmi1")]
fn gather(table: &[u32], fields: [u64; 4]) -> [__m256i; 2] {
    let width = u64::from(table.len().ilog2());
    let (a, b, c, d);
    // SAFETY: it only reads the table, and no index has more bits than the table's length allows.
    unsafe {
        asm!(
            "bextr {index}, {w}, {place}", "vmovd {a}, dword ptr [{table} + 4*{index}]",
            "bextr {index}, {x}, {place}", "vmovd {b}, dword ptr [{table} + 4*{index}]",
            "bextr {index}, {y}, {place}", "vmovd {c}, dword ptr [{table} + 4*{index}]",
            "bextr {index}, {z}, {place}", "vmovd {d}, dword ptr [{table} + 4*{index}]",
            ".irp lane, 1, 2, 3",
            "add {place}, {width}",
            "bextr {index}, {w}, {place}", r"vpinsrd {a}, {a}, dword ptr [{table} + 4*{index}], \lane",
            "bextr {index}, {x}, {place}", r"vpinsrd {b}, {b}, dword ptr [{table} + 4*{index}], \lane",
            "bextr {index}, {y}, {place}", r"vpinsrd {c}, {c}, dword ptr [{table} + 4*{index}], \lane",
            "bextr {index}, {z}, {place}", r"vpinsrd {d}, {d}, dword ptr [{table} + 4*{index}], \lane",
            ".endr",
            w = in(reg) fields[0], x = in(reg) fields[1], y = in(reg) fields[2], z = in(reg) fields[3],
            a = out(xmm_reg) a, b = out(xmm_reg) b, c = out(xmm_reg) c, d = out(xmm_reg) d,
            table = in(reg) table.as_ptr(), width = in(reg) width, place = inout(reg) width << 8 => _, index = out(reg) _,
            options(pure, readonly, nostack),
        );
    }
    [_mm256_set_m128i(b, a), _mm256_set_m128i(d, c)]
}

/// For `pshufb`: copies a lane's `byte` to the high half of both its i16, and clears the low halves.
const fn spread_byte(byte: usize) -> [u32; LANES] {
    let mut pattern = [0; LANES];
    let mut lane = 0;
    while lane < LANES {
        pattern[lane] = 0x0080_0080 | (0x0100_0100 * (lane % 4 * 4 + byte) as u32);
        lane += 1;
    }
    pattern
}

const SPREAD_BYTE: [[u32; LANES]; 4] = [spread_byte(0), spread_byte(1), spread_byte(2), spread_byte(3)];

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type F32 = [__m256; 2];
    type Int = [__m256i; 2];

    const ACCUMULATORS: usize = 4;
    const WIDE_DOT: bool = VNNI;

    primitives! {
        splat(value: f32) -> Self::F32 { [_mm256_set1_ps(value); 2] }
        load(values: &[f32; LANES]) -> Self::F32 { [_mm256_loadu_ps(values.as_ptr()), _mm256_loadu_ps(values[8..].as_ptr())] }
        store(lanes: Self::F32) -> [f32; LANES] { transmute::<Self::F32, [f32; LANES]>(lanes) }
        load_f16(bits: &[u16; LANES]) -> Self::F32 {
            let bits = [bits.as_ptr(), bits[8..].as_ptr()];
            both!(bits => _mm256_cvtph_ps(_mm_loadu_si128(bits.cast())))
        }
        load_bf16(bits: &[u16; LANES]) -> Self::F32 {
            let bits = [bits.as_ptr(), bits[8..].as_ptr()];
            both!(bits => _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(bits.cast())))))
        }
        load_f8(e4m3: &[u8; LANES]) -> Self::F32 {
            let halves = transmute::<__m256i, [__m128i; 2]>(f8_as_f16(e4m3));
            both!(halves => _mm256_mul_ps(_mm256_cvtph_ps(halves), _mm256_set1_ps(F8_FACTOR)))
        }
        load_i8(codes: &[i8; LANES]) -> Self::F32 {
            let codes = [codes.as_ptr(), codes[8..].as_ptr()];
            both!(codes => _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(codes.cast()))))
        }
        load_bytes(bytes: &[u8; LANES]) -> Self::Int {
            let bytes = [bytes.as_ptr(), bytes[8..].as_ptr()];
            both!(bytes => _mm256_cvtepu8_epi32(_mm_loadl_epi64(bytes.cast())))
        }
        store_f16(lanes: Self::F32) -> [u16; LANES] {
            transmute::<[__m128i; 2], [u16; LANES]>(both!(lanes => _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(lanes)))
        }
        add(a: Self::F32, b: Self::F32) -> Self::F32 { both!(a, b => _mm256_add_ps(a, b)) }
        sub(a: Self::F32, b: Self::F32) -> Self::F32 { both!(a, b => _mm256_sub_ps(a, b)) }
        mul(a: Self::F32, b: Self::F32) -> Self::F32 { both!(a, b => _mm256_mul_ps(a, b)) }
        div(a: Self::F32, b: Self::F32) -> Self::F32 { both!(a, b => _mm256_div_ps(a, b)) }
        max(a: Self::F32, b: Self::F32) -> Self::F32 { both!(a, b => _mm256_max_ps(a, b)) }
        min(a: Self::F32, b: Self::F32) -> Self::F32 { both!(a, b => _mm256_min_ps(a, b)) }
        mul_add(a: Self::F32, b: Self::F32, c: Self::F32) -> Self::F32 { both!(a, b, c => _mm256_fmadd_ps(a, b, c)) }
        sum_lanes(lanes: Self::F32) -> f32 { fold_halves!(lanes, _mm256_add_ps, _mm_add_ps) }
        max_lanes(lanes: Self::F32) -> f32 { fold_halves!(lanes, _mm256_max_ps, _mm_max_ps) }
        to_f32(lanes: Self::Int) -> Self::F32 { both!(lanes => _mm256_cvtepi32_ps(lanes)) }
        round(lanes: Self::F32) -> Self::Int { both!(lanes => _mm256_cvtps_epi32(lanes)) }
        as_f32(bits: Self::Int) -> Self::F32 { both!(bits => _mm256_castsi256_ps(bits)) }
        int_splat(word: u32) -> Self::Int { [_mm256_set1_epi32(word as i32); 2] }
        int_load(words: &[u32; LANES]) -> Self::Int {
            [_mm256_loadu_si256(words.as_ptr().cast()), _mm256_loadu_si256(words[8..].as_ptr().cast())]
        }
        int_store(lanes: Self::Int) -> [u32; LANES] { transmute::<Self::Int, [u32; LANES]>(lanes) }
        store_i8(lanes: Self::Int) -> [i8; LANES] {
            let shorts = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packs_epi32(lanes[0], lanes[1]));
            let bytes = _mm_packs_epi16(_mm256_castsi256_si128(shorts), _mm256_extracti128_si256::<1>(shorts));
            transmute::<__m128i, [i8; LANES]>(bytes)
        }
        int_add(a: Self::Int, b: Self::Int) -> Self::Int { both!(a, b => _mm256_add_epi32(a, b)) }
        int_mul(a: Self::Int, b: Self::Int) -> Self::Int { both!(a, b => _mm256_mullo_epi32(a, b)) }
        lookup(table: &[u8; 16], bytes: Self::Int) -> Self::Int {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            both!(bytes => _mm256_shuffle_epi8(table, bytes))
        }
        gather(table: &[u32], fields: [u64; 4]) -> Self::Int { gather(table, fields) }
        and(a: Self::Int, b: Self::Int) -> Self::Int { both!(a, b => _mm256_and_si256(a, b)) }
        or(a: Self::Int, b: Self::Int) -> Self::Int { both!(a, b => _mm256_or_si256(a, b)) }
        xor(a: Self::Int, b: Self::Int) -> Self::Int { both!(a, b => _mm256_xor_si256(a, b)) }
        shift_left(lanes: Self::Int, bits: usize) -> Self::Int {
            both!(lanes => _mm256_sll_epi32(lanes, _mm_cvtsi32_si128(bits as i32)))
        }
        shift_right(lanes: Self::Int, bits: usize) -> Self::Int {
            both!(lanes => _mm256_srl_epi32(lanes, _mm_cvtsi32_si128(bits as i32)))
        }
        dot4(partial: Self::Int, codes: Self::Int, inputs: &[u32; 4], nth: usize) -> Self::Int {
            let inputs = Self(()).int_splat(inputs[nth]);
            if VNNI {
                both!(partial, codes, inputs => _mm256_dpbusd_avx_epi32(partial, codes, inputs))
            } else {
                let products = together(both!(codes, inputs => _mm256_maddubs_epi16(codes, inputs)));
                together(both!(partial, products => _mm256_add_epi16(partial, products)))
            }
        }
        add_signed_quad(total: Self::Int, bytes: Self::Int, input: u32, multiplier: Self::Int) -> Self::Int {
            let input = _mm256_set1_epi32(input as i32);
            let partials = together(both!(bytes => _mm256_maddubs_epi16(_mm256_abs_epi8(bytes), _mm256_sign_epi8(input, bytes))));
            let products = together(both!(partials, multiplier => _mm256_madd_epi16(partials, multiplier)));
            together(both!(total, products => _mm256_add_epi32(total, products)))
        }
        dot2(sum: Self::Int, a: Self::Int, b: Self::Int) -> Self::Int {
            if VNNI {
                both!(sum, a, b => dpwssd_256(sum, a, b))
            } else {
                let products = together(both!(a, b => _mm256_madd_epi16(a, b)));
                together(both!(sum, products => _mm256_add_epi32(sum, products)))
            }
        }
        multiplier(lanes: Self::Int, byte: usize) -> Self::Int {
            if VNNI {
                let on_top = Self(()).shift_left(lanes, 24 - 8 * byte);
                both!(on_top => _mm256_srai_epi32::<24>(on_top))
            } else {
                let pattern = Self(()).int_load(&SPREAD_BYTE[byte])[0];
                both!(lanes => _mm256_srai_epi16::<8>(_mm256_shuffle_epi8(lanes, pattern)))
            }
        }
    }

    #[inline(always)]
    fn prefetch<T>(self, address: *const T) {
        prefetch(address);
    }
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    type F32 = __m512;
    type Int = __m512i;

    const ACCUMULATORS: usize = 16;
    const WIDE_DOT: bool = VNNI;

    primitives! {
        splat(value: f32) -> __m512 { _mm512_set1_ps(value) }
        load(values: &[f32; LANES]) -> __m512 { _mm512_loadu_ps(values.as_ptr()) }
        store(lanes: __m512) -> [f32; LANES] { transmute::<__m512, [f32; LANES]>(lanes) }
        load_f16(bits: &[u16; LANES]) -> __m512 { _mm512_cvtph_ps(_mm256_loadu_si256(bits.as_ptr().cast())) }
        load_bf16(bits: &[u16; LANES]) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(bits.as_ptr().cast()))))
        }
        load_f8(e4m3: &[u8; LANES]) -> __m512 { _mm512_mul_ps(_mm512_cvtph_ps(f8_as_f16(e4m3)), _mm512_set1_ps(F8_FACTOR)) }
        load_i8(codes: &[i8; LANES]) -> __m512 { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(codes.as_ptr().cast()))) }
        load_bytes(bytes: &[u8; LANES]) -> __m512i { _mm512_cvtepu8_epi32(_mm_loadu_si128(bytes.as_ptr().cast())) }
        store_f16(lanes: __m512) -> [u16; LANES] {
            transmute::<__m256i, [u16; LANES]>(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(lanes))
        }
        add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        sub(a: __m512, b: __m512) -> __m512 { _mm512_sub_ps(a, b) }
        mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        sum_lanes(lanes: __m512) -> f32 { Avx2::<false>(()).sum_lanes(transmute::<__m512, [__m256; 2]>(lanes)) }
        max_lanes(lanes: __m512) -> f32 { Avx2::<false>(()).max_lanes(transmute::<__m512, [__m256; 2]>(lanes)) }
        to_f32(lanes: __m512i) -> __m512 { _mm512_cvtepi32_ps(lanes) }
        round(lanes: __m512) -> __m512i { _mm512_cvtps_epi32(lanes) }
        as_f32(bits: __m512i) -> __m512 { _mm512_castsi512_ps(bits) }
        int_splat(word: u32) -> __m512i { _mm512_set1_epi32(word as i32) }
        int_load(words: &[u32; LANES]) -> __m512i { _mm512_loadu_si512(words.as_ptr().cast()) }
        int_store(lanes: __m512i) -> [u32; LANES] { transmute::<__m512i, [u32; LANES]>(lanes) }
        store_i8(lanes: __m512i) -> [i8; LANES] { transmute::<__m128i, [i8; LANES]>(_mm512_cvtsepi32_epi8(lanes)) }
        int_add(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        int_mul(a: __m512i, b: __m512i) -> __m512i { _mm512_mullo_epi32(a, b) }
        lookup(table: &[u8; 16], bytes: __m512i) -> __m512i {
            _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), bytes)
        }
        gather(table: &[u32], fields: [u64; 4]) -> __m512i { transmute::<[__m256i; 2], __m512i>(gather(table, fields)) }
        and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        shift_left(lanes: __m512i, bits: usize) -> __m512i { _mm512_sll_epi32(lanes, _mm_cvtsi32_si128(bits as i32)) }
        shift_right(lanes: __m512i, bits: usize) -> __m512i { _mm512_srl_epi32(lanes, _mm_cvtsi32_si128(bits as i32)) }
        dot4(partial: __m512i, codes: __m512i, inputs: &[u32; 4], nth: usize) -> __m512i {
            let inputs = Self.int_splat(inputs[nth]);
            if VNNI {
                _mm512_dpbusd_epi32(partial, codes, inputs)
            } else {
                pin_512(_mm512_add_epi16(partial, _mm512_maddubs_epi16(codes, inputs)))
            }
        }
        add_signed_quad(total: __m512i, bytes: __m512i, input: u32, multiplier: __m512i) -> __m512i {
            let input = Self.int_splat(input);
            let signed = _mm512_mask_sub_epi8(input, _mm512_movepi8_mask(bytes), _mm512_setzero_si512(), input);
            let partial = _mm512_maddubs_epi16(_mm512_abs_epi8(bytes), signed);
            pin_512(_mm512_add_epi32(total, _mm512_madd_epi16(partial, multiplier)))
        }
        dot2(sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
            if VNNI { dpwssd_512(sum, a, b) } else { _mm512_add_epi32(sum, _mm512_madd_epi16(a, b)) }
        }
        multiplier(lanes: __m512i, byte: usize) -> __m512i {
            if VNNI {
                _mm512_srai_epi32::<24>(Self.shift_left(lanes, 24 - 8 * byte))
            } else {
                _mm512_srai_epi16::<8>(_mm512_shuffle_epi8(lanes, Self.int_load(&SPREAD_BYTE[byte])))
            }
        }
    }

    #[inline(always)]
    fn prefetch<T>(self, address: *const T) {
        prefetch(address);
    }
}

#[inline(always)]
fn prefetch<T>(address: *const T) {
    // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
}
