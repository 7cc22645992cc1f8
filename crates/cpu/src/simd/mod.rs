//! The small instruction set that kernels are written over, and the choice of its implementation.
//!
//! Invariant: each float primitive is one IEEE operation on each lane, and integer sums are exact,
//! so every implementation with a fused multiply-add gives the same bits.
//!
//! Code that calls a primitive must be `#[inline(always)]` and outside any closure. Out of line it
//! would be compiled without the caller's target features.

/// Methods whose bodies are intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! primitives {
    ($($(#[$doc:meta])* $vis:vis $name:ident($($arg:ident: $ty:ty),*) -> $out:ty $body:block)+) => {$(
        $(#[$doc])*
        #[inline(always)]
        $vis fn $name(self, $($arg: $ty),*) -> $out {
            // SAFETY: `self` proves the target features. No body touches memory except through a
            // reference, and each `transmute` is between plain numbers of one size.
            unsafe { $body }
        }
    )+};
}

#[cfg(target_arch = "x86_64")]
pub mod amx;
pub mod math;
#[cfg(target_arch = "aarch64")]
pub mod neon;
#[cfg(not(target_arch = "aarch64"))]
mod portable;
#[cfg(target_arch = "x86_64")]
pub mod shorts;
#[cfg(target_arch = "x86_64")]
mod x86;

use hf2q_quant::Isa;

pub const LANES: usize = 16;

pub type Vector = [f32; LANES];

/// Whether [`Simd::dot4`] reads its codes as signed bytes, as Arm's does. x86's reads them as unsigned.
pub const SIGNED_CODES: bool = cfg!(target_arch = "aarch64");

/// Sixteen lanes, in as many registers as that takes. A value proves that the processor can run it.
pub trait Simd: Copy {
    type F32: Copy;
    /// Lanes of 32 bits: an i32, two i16 or four bytes, as each primitive says.
    type Int: Copy;

    /// How many vectors of sums a kernel can keep in registers beside its operands.
    const ACCUMULATORS: usize;
    /// Whether a partial sum of [`dot4`](Self::dot4) is an i32. Otherwise it is two wrapping i16,
    /// for a lane's first and last two bytes, and codes must be below 128.
    const WIDE_DOT: bool;
    /// Whether it has too few registers to gain from larger tiles, which are then not compiled.
    const IS_CRAMPED: bool = false;

    fn splat(self, value: f32) -> Self::F32;
    fn load(self, values: &[f32; LANES]) -> Self::F32;
    fn store(self, lanes: Self::F32) -> [f32; LANES];
    fn load_f16(self, bits: &[u16; LANES]) -> Self::F32;
    fn load_bf16(self, bits: &[u16; LANES]) -> Self::F32;
    fn load_f8(self, e4m3: &[u8; LANES]) -> Self::F32;
    fn load_i8(self, codes: &[i8; LANES]) -> Self::F32;
    fn store_f16(self, lanes: Self::F32) -> [u16; LANES];
    fn add(self, a: Self::F32, b: Self::F32) -> Self::F32;
    fn sub(self, a: Self::F32, b: Self::F32) -> Self::F32;
    fn mul(self, a: Self::F32, b: Self::F32) -> Self::F32;
    fn div(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// NaN if `b` is, as for `min`. Processors differ on a NaN in `a`, and on which of two zeros they give.
    fn max(self, a: Self::F32, b: Self::F32) -> Self::F32;
    fn min(self, a: Self::F32, b: Self::F32) -> Self::F32;
    /// `a * b + c`.
    fn mul_add(self, a: Self::F32, b: Self::F32, c: Self::F32) -> Self::F32;
    /// Adds the upper half of the lanes to the lower, until one is left.
    fn sum_lanes(self, lanes: Self::F32) -> f32;
    fn max_lanes(self, lanes: Self::F32) -> f32;

    fn to_f32(self, lanes: Self::Int) -> Self::F32;
    /// To the nearest i32, ties to even.
    fn round(self, lanes: Self::F32) -> Self::Int;
    fn as_f32(self, bits: Self::Int) -> Self::F32;

    fn int_splat(self, word: u32) -> Self::Int;
    fn int_load(self, words: &[u32; LANES]) -> Self::Int;
    /// A byte in each lane, with zeros above it.
    fn load_bytes(self, bytes: &[u8; LANES]) -> Self::Int;
    fn int_store(self, lanes: Self::Int) -> [u32; LANES];
    /// Each lane must fit.
    fn store_i8(self, lanes: Self::Int) -> [i8; LANES];
    fn int_add(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn int_mul(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn and(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn or(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn xor(self, a: Self::Int, b: Self::Int) -> Self::Int;
    fn shift_left(self, lanes: Self::Int, bits: usize) -> Self::Int;
    fn shift_right(self, lanes: Self::Int, bits: usize) -> Self::Int;
    /// From each byte, the `mask` of the bits from `shift` up. They must all lie in that byte.
    #[inline(always)]
    fn byte_bits(self, lanes: Self::Int, shift: usize, mask: u8) -> Self::Int {
        self.and(self.shift_right(lanes, shift), self.int_splat(u32::from_le_bytes([mask; 4])))
    }
    /// The table's entry for each byte, which must be below 16.
    fn lookup(self, table: &[u8; 16], bytes: Self::Int) -> Self::Int;
    /// The table's entries for the four indices in the low bits of each of `fields`. Its length is a power of two,
    /// which gives their width.
    #[inline(always)]
    fn gather(self, table: &[u32], fields: [u64; 4]) -> Self::Int {
        let mut entries = [0; LANES];
        for (lane, entry) in entries.iter_mut().enumerate() {
            *entry =
                table[(fields[lane / 4] >> (lane as u32 % 4 * table.len().ilog2())) as usize % table.len()];
        }
        self.int_load(&entries)
    }

    /// Adds to each lane's partial sum the products of its four `codes` with the signed bytes of `inputs[nth]`.
    fn dot4(self, partial: Self::Int, codes: Self::Int, inputs: &[u32; 4], nth: usize) -> Self::Int;
    /// Adds to each lane's i32 the products of its two i16 in `a` with those in `b`.
    fn dot2(self, sum: Self::Int, a: Self::Int, b: Self::Int) -> Self::Int;
    /// One signed byte of each lane, in the form that [`add_partial`](Self::add_partial) takes.
    fn multiplier(self, lanes: Self::Int, byte: usize) -> Self::Int;

    /// Adds to each lane's i32 the products of its four signed bytes with those of `input`, none of them -128, times a
    /// multiplier. This is for a `dot4` that can read signed codes. x86's must move their signs to the input.
    #[inline(always)]
    fn add_signed_quad(
        self,
        total: Self::Int,
        bytes: Self::Int,
        input: u32,
        multiplier: Self::Int,
    ) -> Self::Int {
        self.add_partial(total, self.dot4(self.int_splat(0), bytes, &[input; 4], 0), multiplier)
    }

    /// Adds a partial sum times a multiplier to an i32.
    #[inline(always)]
    fn add_partial(self, total: Self::Int, partial: Self::Int, multiplier: Self::Int) -> Self::Int {
        if Self::WIDE_DOT {
            self.int_add(total, self.int_mul(partial, multiplier))
        } else {
            self.dot2(total, partial, multiplier)
        }
    }

    /// Two i16 for each lane, in the form that [`dot_pair`](Self::dot_pair) takes.
    #[inline(always)]
    fn load_pairs(self, words: &[u32; LANES]) -> Self::Int {
        self.int_load(words)
    }

    /// Adds to each lane's i32 the products of its `pairs` with the two i16 in `word`.
    #[inline(always)]
    fn dot_pair(self, sum: Self::Int, pairs: Self::Int, word: u32) -> Self::Int {
        self.dot2(sum, pairs, self.int_splat(word))
    }

    /// Asks for the cache line at `address`, which need not be valid.
    fn prefetch<T>(self, address: *const T);
}

/// An E4M3 number is worth this many times the f16 with the same sign, exponent and mantissa.
const F8_FACTOR: f32 = 256.0;

/// Work that is compiled once for each instruction set.
pub trait Kernel {
    /// Must be true if it depends on the kind of dot product. Others are compiled for fewer levels.
    const USES_DOT: bool = false;

    /// Must be `#[inline(always)]`.
    fn run<S: Simd>(self, s: S);
}

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub struct IsaDispatch(Isa);

impl IsaDispatch {
    pub fn best(cap: Option<Isa>) -> Self {
        Self(Isa::best(cap))
    }

    pub fn isa(self) -> Isa {
        self.0
    }

    pub fn is_cramped(self) -> bool {
        self.0 == Isa::Portable && cfg!(target_arch = "x86_64")
    }

    /// The rows of the largest int8 tile.
    pub fn tile_rows(self) -> usize {
        if matches!(self.0, Isa::Avx512 | Isa::Avx512Vnni | Isa::Amx) { 8 } else { 4 }
    }

    /// The panels of the largest int8 tile.
    pub fn tile_panels(self) -> usize {
        if matches!(self.0, Isa::Avx512Vnni | Isa::Amx) { 2 } else { 1 }
    }

    #[cfg(target_arch = "aarch64")]
    pub fn run<K: Kernel>(self, kernel: K) {
        match self.0 {
            // SAFETY: `Isa::best` returns only a level whose every feature it found on this processor.
            Isa::NeonDotprod | Isa::NeonI8mm if const { K::USES_DOT } => unsafe {
                neon::dotprod::run(kernel)
            },
            _ => neon::base::run(kernel),
        }
    }

    #[cfg(not(target_arch = "aarch64"))]
    pub fn run<K: Kernel>(self, kernel: K) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: `Isa::best` returns only a level whose every feature it found on this processor.
        unsafe {
            match self.0 {
                Isa::Avx2Vnni if const { K::USES_DOT } => return x86::avx2_vnni::run(kernel),
                Isa::Avx2 | Isa::Avx2Vnni => return x86::avx2::run(kernel),
                Isa::Avx512Vnni | Isa::Amx if const { K::USES_DOT } => return x86::avx512_vnni::run(kernel),
                Isa::Avx512 | Isa::Avx512Vnni | Isa::Amx => return x86::avx512::run(kernel),
                _ => {}
            }
        }
        portable::run(kernel);
    }
}

/// A loop of up to 8 turns, written out, with its counter a constant. The compiler would leave it
/// rolled, and then each shift in it would be computed. With `, 2` or `, 4` it has up to so many, and compiles sooner.
macro_rules! unrolled {
    ($counter:ident in $count:expr => $body:block) => { unrolled!($counter, $count, $body, 0 1 2 3 4 5 6 7) };
    ($counter:ident in $count:expr, 4 => $body:block) => { unrolled!($counter, $count, $body, 0 1 2 3) };
    ($counter:ident in $count:expr, 2 => $body:block) => { unrolled!($counter, $count, $body, 0 1) };
    ($counter:ident, $count:expr, $body:block, $($nth:literal)+) => {$(
        if const { $nth < $count } {
            #[allow(non_upper_case_globals)]
            const $counter: usize = $nth;
            $body
        }
    )+};
}
pub(crate) use unrolled;

/// The vector that starts at `at`.
#[inline(always)]
pub fn lanes<T>(values: &[T], at: usize) -> &[T; LANES] {
    values[at..at + LANES].try_into().expect("the slice has that length")
}

/// Loads up to a vector's worth, with zeros after them.
#[inline(always)]
pub fn load_part<S: Simd>(s: S, values: &[f32]) -> S::F32 {
    if let Some(whole) = values.first_chunk() {
        return s.load(whole);
    }
    let mut padded = [0.0; LANES];
    padded[..values.len()].copy_from_slice(values);
    s.load(&padded)
}

/// Stores as many lanes as `values` has room for.
#[inline(always)]
pub fn store_part<S: Simd>(s: S, lanes: S::F32, values: &mut [f32]) {
    match values.first_chunk_mut() {
        Some(whole) => *whole = s.store(lanes),
        None => values.copy_from_slice(&s.store(lanes)[..values.len()]),
    }
}
