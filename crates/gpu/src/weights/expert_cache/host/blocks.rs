//! Decodes runs of repacked weights on the host, each type as its file in `weights/blocks` does on the card.

use hf2q_quant::{BlockType, codebook};

use super::lanes::{Floats, Rows, Word, four};

/// Sixteen values of each row: `scale * code - offset`.
pub struct Run {
    pub codes: Word,
    pub scale: Floats,
    pub offset: Option<Floats>,
}

pub trait Block {
    /// Those of a row's span.
    const BYTES: usize;
    /// Those of a code. With eight it is signed.
    const BITS: usize;

    fn decode(rows: Rows, run: usize) -> Run;
}

macro_rules! blocks {
    ($($ty:ident, $bytes:literal, $bits:literal, |$rows:ident, $run:ident| $body:expr;)+) => {
        $(
            #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
            struct $ty;

            impl Block for $ty {
                const BYTES: usize = $bytes;
                const BITS: usize = $bits;

                #[inline(always)]
                fn decode($rows: Rows, $run: usize) -> Run { $body }
            }
        )+

        /// `None` if the host cannot decode the type.
        pub fn with_block<W: BlockWork>(ty: BlockType, work: W) -> Option<W::Output> {
            match ty {
                $(BlockType::$ty => Some(work.run::<$ty>()),)+
                _ => None,
            }
        }
    };
}

/// Work that is compiled once for each type.
pub trait BlockWork {
    type Output;

    fn run<B: Block>(self) -> Self::Output;
}

/// Twice each E2M1 number.
const FP4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

blocks! {
    Q8_0, 272, 8, |rows, run| symmetric(rows.word(1 + run), rows.word(0).half(run / 2));
    Q4_0, 144, 4, |rows, run| centred(nibbles(rows, 1, run), rows.word(0).half(run / 2), 8.0);
    Q5_0, 176, 5, |rows, run| {
        let bits = rows.word(1 + run / 8).0[run / 2 % 4].right(run % 2 * 16);
        let fifths = Word(four!(nth => bits.field(4 * nth, 4).times(0x0020_4081))).fields(0, 1, 4);
        centred(nibbles(rows, 3, run).or(fifths), rows.word(0).half(run / 2), 16.0)
    };
    Q2K, 84, 2, |rows, run| {
        let multiples = rows.word(0).0[run / 4].right(run % 4 * 8);
        Run {
            codes: pairs(rows, 1, run, 0),
            scale: rows.rest(0).half(0).times(multiples.field(0, 4).float()),
            offset: Some(rows.rest(0).half(1).times(multiples.field(4, 4).float())),
        }
    };
    Q3K, 110, 3, |rows, run| {
        let low = rows.rest(run % 8 / 4).field(run % 4 * 8 + run / 8 * 4, 4);
        let high = rows.rest(2).field(run % 4 * 8 + run / 4 * 2, 2);
        let scale = rows.rest(3).half(0).times(low.or(high.left(4)).plus(-32).float());
        centred(pairs(rows, 2, run, 0).or(rows.word(run % 2).fields(run / 2, 1, 2)), scale, 4.0)
    };
    Q4K, 144, 4, |rows, run| affine(rows, 1, run);
    Q5K, 176, 5, |rows, run| {
        let low = affine(rows, 3, run);
        Run { codes: low.codes.or(rows.word(1 + run % 2).fields(run / 2, 1, 4)), ..low }
    };
    Q6K, 210, 6, |rows, run| {
        let low = rows.word(run / 8 * 4 + run % 4).fields(run % 8 / 4 * 4, 4, 0);
        let multiple = rows.word(12).0[run / 4].signed_byte(run % 4);
        centred(low.or(pairs(rows, 8, run, 4)), rows.rest(0).half(0).times(multiple.float()), 32.0)
    };
    IQ4NL, 144, 8, |rows, run| symmetric(nibbles(rows, 1, run).lookup(&codebook::IQ4), rows.word(0).half(run / 2));
    IQ4XS, 136, 8, |rows, run| {
        let multiple = rows.rest(1).field(run / 2 * 4, 4).or(rows.rest(0).field(16 + run / 2 * 2, 2).left(4));
        let scale = rows.rest(0).half(0).times(multiple.plus(-32).float());
        symmetric(nibbles(rows, 0, run).lookup(&codebook::IQ4), scale)
    };
    MXFP4, 136, 8, |rows, run| {
        let power = rows.rest(run / 8).field(run / 2 % 4 * 8, 8).left(23).as_bits();
        symmetric(nibbles(rows, 0, run).lookup(&FP4), power.scaled(0.5))
    };
}

#[inline(always)]
fn symmetric(codes: Word, scale: Floats) -> Run {
    Run { codes, scale, offset: None }
}

#[inline(always)]
fn centred(codes: Word, scale: Floats, centre: f32) -> Run {
    Run { codes, scale, offset: Some(scale.scaled(centre)) }
}

/// Those of blocks of 32 values, whose words start at `first`.
#[inline(always)]
fn nibbles(rows: Rows, first: usize, run: usize) -> Word {
    rows.word(first + run / 2).fields(run % 2 * 4, 4, 0)
}

/// Two bits of each code, moved to start at bit `to`.
#[inline(always)]
fn pairs(rows: Rows, first: usize, run: usize, to: usize) -> Word {
    rows.word(first + run / 8 * 2 + run % 2).fields(run % 8 / 2 * 2, 2, to)
}

/// q4_k, or q5_k without its fifth bits.
#[inline(always)]
fn affine(rows: Rows, first: usize, run: usize) -> Run {
    let Word([units, scales, offsets, late]) = rows.word(0);
    let group = run / 2;
    let byte = group % 4 * 8;
    let [scale, offset] = if group < 4 {
        [scales.field(byte, 6), offsets.field(byte, 6)]
    } else {
        [
            late.field(byte, 4).or(scales.field(byte + 6, 2).left(4)),
            late.field(byte + 4, 4).or(offsets.field(byte + 6, 2).left(4)),
        ]
    };
    Run {
        codes: rows.word(first + run / 4 * 2 + run % 2).fields(group % 2 * 4, 4, 0),
        scale: units.half(0).times(scale.float()),
        offset: Some(units.half(1).times(offset.float())),
    }
}
