//! Decoding and encoding: sends each block type to its code.

use std::iter::zip;

use crate::lanes::{self, Kernel, Lanes};
use crate::search::EncoderInput;
use crate::types::affine::AffineK;
use crate::types::iq2_iq3::LatticeType;
use crate::types::{float, fp4, iq1, iq4, signed_k, simple, ternary};
use crate::{BlockType, Isa};

/// The values encoded at a time, so that they are still cached for an encoder's later passes.
const PIECE: usize = 32 * 1024;

impl BlockType {
    /// Decodes whole blocks, at any alignment.
    ///
    /// # Panics
    /// If the two slices do not hold the same number of whole blocks.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        self.assert_whole_blocks(values.len(), bytes.len());
        match self {
            Self::F32 => float::decode_f32(bytes, values),
            Self::F16 => float::decode_f16(bytes, values),
            Self::BF16 => float::decode_bf16(bytes, values),
            Self::F8E4M3 => float::decode_e4m3(bytes, values),
            Self::I32 => float::decode_i32(bytes, values),
            Self::Q4_0 => simple::decode_centred::<4>(bytes, values),
            Self::Q4_1 => simple::decode_offset::<4>(bytes, values),
            Self::Q5_0 => simple::decode_centred::<5>(bytes, values),
            Self::Q5_1 => simple::decode_offset::<5>(bytes, values),
            Self::Q8_0 => simple::decode_q8_0(bytes, values),
            Self::Q2K => AffineK::<2>::decode(bytes, values),
            Self::Q3K => signed_k::decode_q3_k(bytes, values),
            Self::Q4K => AffineK::<4>::decode(bytes, values),
            Self::Q5K => AffineK::<5>::decode(bytes, values),
            Self::Q6K => signed_k::decode_q6_k(bytes, values),
            Self::IQ4NL => iq4::decode_nl(bytes, values),
            Self::IQ4XS => iq4::decode_xs(bytes, values),
            Self::IQ3S => LatticeType::Iq3S.decode(self.block_bytes(), bytes, values),
            Self::IQ3XXS => LatticeType::Iq3Xxs.decode(self.block_bytes(), bytes, values),
            Self::IQ2S => LatticeType::Iq2S.decode(self.block_bytes(), bytes, values),
            Self::IQ2XS => LatticeType::Iq2Xs.decode(self.block_bytes(), bytes, values),
            Self::IQ2XXS => LatticeType::Iq2Xxs.decode(self.block_bytes(), bytes, values),
            Self::IQ1M => iq1::decode_m(bytes, values),
            Self::IQ1S => iq1::decode_s(bytes, values),
            Self::TQ1_0 => ternary::decode_tq1_0(bytes, values),
            Self::TQ2_0 => ternary::decode_tq2_0(bytes, values),
            Self::Q1_0 => ternary::decode_q1_0(bytes, values),
            Self::Q2_0 => ternary::decode_q2_0(bytes, values),
            Self::MXFP4 => fp4::decode_mx(bytes, values),
            Self::NVFP4 => fp4::decode_nv(bytes, values),
        }
    }

    /// Encodes whole blocks, at any alignment.
    ///
    /// # Panics
    /// If the two slices do not hold the same number of whole blocks.
    pub fn encode(self, values: &[f32], bytes: &mut [u8]) {
        self.encode_capped(None, values, bytes);
    }

    /// [`BlockType::encode`], with no vectors wider than `cap`'s. The bytes are the same.
    pub fn encode_capped(self, cap: Option<Isa>, values: &[f32], bytes: &mut [u8]) {
        self.encode_weighted(cap, values, None, bytes);
    }

    /// [`BlockType::encode_capped`], sparing the columns of greater importance if the type
    /// [can](BlockType::uses_imatrix). Importances are finite and not negative.
    ///
    /// # Panics
    /// Also if `values` is not whole rows, of whole blocks, with a column for each importance.
    pub fn encode_weighted(
        self,
        cap: Option<Isa>,
        values: &[f32],
        importance: Option<&[f32]>,
        bytes: &mut [u8],
    ) {
        self.assert_whole_blocks(values.len(), bytes.len());
        let importance = if self.uses_imatrix() && !values.is_empty() { importance } else { None };
        let columns = importance.map_or(self.block_len(), <[f32]>::len);
        assert!(
            columns.is_multiple_of(self.block_len()) && values.len().is_multiple_of(columns),
            "{} values of {self} are not whole rows for {columns} importances",
            values.len()
        );
        let isa = Isa::best(cap);
        let piece = PIECE.next_multiple_of(columns);
        for (values, bytes) in zip(values.chunks(piece), bytes.chunks_mut(self.row_bytes(piece))) {
            self.encode_rows(EncoderInput { isa, values, importance }, bytes);
        }
    }

    fn encode_rows(self, rows: EncoderInput, bytes: &mut [u8]) {
        match (self, rows.importance) {
            (Self::I32, _) => float::encode_i32(rows.values, bytes),
            (Self::Q4_0, Some(importance)) => simple::search_centred::<4>(rows, importance, bytes),
            (Self::Q4_1, Some(importance)) => simple::search_offset::<4>(rows, importance, bytes),
            (Self::Q5_0, Some(importance)) => simple::search_centred::<5>(rows, importance, bytes),
            (Self::Q5_1, Some(importance)) => simple::search_offset::<5>(rows, importance, bytes),
            (Self::Q2K, _) => AffineK::<2>::encode(rows, bytes),
            (Self::Q3K, _) => signed_k::encode_q3_k(rows, bytes),
            (Self::Q4K, _) => AffineK::<4>::encode(rows, bytes),
            (Self::Q5K, _) => AffineK::<5>::encode(rows, bytes),
            (Self::Q6K, _) => signed_k::encode_q6_k(rows, bytes),
            (Self::IQ4NL, _) => iq4::encode_nl(rows, bytes),
            (Self::IQ4XS, _) => iq4::encode_xs(rows, bytes),
            (Self::IQ3S, _) => LatticeType::Iq3S.encode(self.block_bytes(), rows, bytes),
            (Self::IQ3XXS, _) => LatticeType::Iq3Xxs.encode(self.block_bytes(), rows, bytes),
            (Self::IQ2S, _) => LatticeType::Iq2S.encode(self.block_bytes(), rows, bytes),
            (Self::IQ2XS, _) => LatticeType::Iq2Xs.encode(self.block_bytes(), rows, bytes),
            (Self::IQ2XXS, _) => LatticeType::Iq2Xxs.encode(self.block_bytes(), rows, bytes),
            (Self::IQ1M, _) => iq1::encode_m(rows, bytes),
            (Self::IQ1S, _) => iq1::encode_s(rows, bytes),
            (Self::Q1_0, _) => ternary::encode_q1_0(rows, bytes),
            _ => lanes::run(rows.isa, Direct { ty: self, values: rows.values, bytes }),
        }
    }

    fn assert_whole_blocks(self, values: usize, bytes: usize) {
        assert!(
            values.is_multiple_of(self.block_len()) && bytes == self.row_bytes(values),
            "{values} values and {bytes} bytes are not the same whole blocks of {self}"
        );
    }
}

/// The encoders that search for nothing: plain loops, which the compiler vectorises.
struct Direct<'a> {
    ty: BlockType,
    values: &'a [f32],
    bytes: &'a mut [u8],
}

impl Kernel for Direct<'_> {
    type Output = ();

    #[inline(always)]
    fn run<V: Lanes>(self) {
        let Direct { ty, values, bytes } = self;
        match ty {
            BlockType::F32 => float::encode_f32(values, bytes),
            BlockType::F16 => float::encode_f16(values, bytes),
            BlockType::BF16 => float::encode_bf16(values, bytes),
            BlockType::F8E4M3 => float::encode_e4m3(values, bytes),
            BlockType::Q4_0 => simple::encode_centred::<V, 4>(values, bytes),
            BlockType::Q4_1 => simple::encode_offset::<V, 4>(values, bytes),
            BlockType::Q5_0 => simple::encode_centred::<V, 5>(values, bytes),
            BlockType::Q5_1 => simple::encode_offset::<V, 5>(values, bytes),
            BlockType::Q8_0 => simple::encode_q8_0(values, bytes),
            BlockType::TQ1_0 => ternary::encode_tq1_0(values, bytes),
            BlockType::TQ2_0 => ternary::encode_tq2_0(values, bytes),
            BlockType::Q2_0 => ternary::encode_q2_0(values, bytes),
            BlockType::MXFP4 => fp4::encode_mx(values, bytes),
            BlockType::NVFP4 => fp4::encode_nv(values, bytes),
            _ => unreachable!("{ty} has a search"),
        }
    }
}
