//! The types of the numbers in a checkpoint's files.

use std::array::from_fn;
use std::fmt;
use std::iter::zip;
use std::sync::LazyLock;

use hf2q_quant::{BlockType, e2m1, e4m3, e8m0};

/// One stored number, little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    F64,
    F32,
    F16,
    BF16,
    E4M3,
    E5M2,
    /// The power of two `2^(byte - 127)`.
    E8M0,
    I64,
    I32,
    I16,
    I8,
    U64,
    U32,
    U16,
    U8,
    Bool,
}

impl Element {
    pub const fn bytes(self) -> usize {
        use Element::*;
        match self {
            F64 | I64 | U64 => 8,
            F32 | I32 | U32 => 4,
            F16 | BF16 | I16 | U16 => 2,
            E4M3 | E5M2 | E8M0 | I8 | U8 | Bool => 1,
        }
    }

    pub const fn is_float(self) -> bool {
        use Element::*;
        matches!(self, F64 | F32 | F16 | BF16 | E4M3 | E5M2 | E8M0)
    }

    /// The same type in GGUF, if it is f32, f16 or bf16.
    pub const fn block_type(self) -> Option<BlockType> {
        match self {
            Element::F32 => Some(BlockType::F32),
            Element::F16 => Some(BlockType::F16),
            Element::BF16 => Some(BlockType::BF16),
            _ => None,
        }
    }

    pub(super) fn decode(self, bytes: &[u8], out: &mut [f32]) {
        match self {
            Element::F32 => BlockType::F32.decode(bytes, out),
            Element::F16 => BlockType::F16.decode(bytes, out),
            Element::BF16 => BlockType::BF16.decode(bytes, out),
            Element::F64 => map(bytes, out, |bytes| f64::from_le_bytes(bytes) as f32),
            Element::I8 => map(bytes, out, |bytes| i8::from_le_bytes(bytes).into()),
            Element::E4M3 => look_up(&E4M3, bytes, out),
            Element::E5M2 => look_up(&E5M2, bytes, out),
            Element::E8M0 => look_up(&E8M0, bytes, out),
            _ => zip(out, self.integers(bytes)).for_each(|(out, integer)| *out = integer as f32),
        }
    }

    /// The values of an integer type.
    pub(super) fn integers(self, bytes: &[u8]) -> impl Iterator<Item = i64> {
        let is_signed = matches!(self, Element::I32 | Element::I16 | Element::I8);
        let spare = if is_signed { 64 - 8 * self.bytes() } else { 0 };
        bytes
            .chunks_exact(self.bytes())
            .map(move |bytes| (crate::little_endian(bytes) as i64) << spare >> spare)
    }
}

/// The value of each byte.
type ByteTable<T> = LazyLock<[T; 256]>;

static E4M3: ByteTable<f32> = LazyLock::new(|| from_fn(|byte| e4m3(byte as u8)));
static E8M0: ByteTable<f32> = LazyLock::new(|| from_fn(|byte| e8m0(byte as u8)));
/// It is the high byte of an f16.
static E5M2: ByteTable<f32> = LazyLock::new(|| {
    let mut values = [0.0; 256];
    BlockType::F16.decode(from_fn::<_, 256, _>(|byte| [0, byte as u8]).as_flattened(), &mut values);
    values
});
/// Two four-bit floats, the low half first.
pub(super) static E2M1_PAIRS: ByteTable<[f32; 2]> =
    LazyLock::new(|| from_fn(|byte| [byte as u8, byte as u8 >> 4].map(e2m1)));

fn look_up(table: &[f32; 256], bytes: &[u8], out: &mut [f32]) {
    map(bytes, out, |[byte]| table[usize::from(byte)]);
}

fn map<const N: usize>(bytes: &[u8], out: &mut [f32], value: impl Fn([u8; N]) -> f32) {
    zip(out, bytes.as_chunks().0).for_each(|(out, bytes)| *out = value(*bytes));
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
