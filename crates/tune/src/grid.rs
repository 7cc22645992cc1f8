//! The formats in which a weight is `scale · level + floor`, with one code for each: where their blocks keep
//! the codes and each group's two numbers, so that they can be changed one at a time.

use hf2q_quant::BlockType;

use crate::TargetFormat;

/// Some bits of a byte, which are the bits of a number from `first` on.
#[derive(Clone, Copy, Default)]
struct BitRun {
    byte: u16,
    shift: u8,
    mask: u8,
    first: u8,
}

#[derive(Clone, Copy)]
pub struct BitField([BitRun; 2]);

fn bit_run(byte: usize, shift: usize, bits: usize, first: usize) -> BitRun {
    BitRun { byte: byte as u16, shift: shift as u8, mask: ((1u32 << bits) - 1) as u8, first: first as u8 }
}

/// From byte `at`, each `run` bytes hold `8 / bits` runs of `run` numbers, the first in the lowest bits.
fn plane(at: usize, [bits, run, first]: [usize; 3], index: usize) -> BitRun {
    let runs = 8 / bits;
    bit_run(at + index / (run * runs) * run + index % run, index / run % runs * bits, bits, first)
}

fn whole(bit_run: BitRun) -> BitField {
    BitField([bit_run, BitRun::default()])
}

impl BitField {
    fn get(self, block: &[u8]) -> u8 {
        let part = |bit_run: BitRun| {
            (block[usize::from(bit_run.byte)] >> bit_run.shift & bit_run.mask) << bit_run.first
        };
        part(self.0[0]) | part(self.0[1])
    }

    #[inline(always)]
    pub fn set(self, block: &mut [u8], number: u8) {
        for BitRun { byte, shift, mask, first } in self.0 {
            let byte = &mut block[usize::from(byte)];
            *byte = *byte & !(mask << shift) | (number >> first & mask) << shift;
        }
    }
}

/// How a group's scale or floor is stored.
#[derive(Clone, Copy)]
pub enum GroupParameter {
    Zero,
    Float {
        at: usize,
        ty: BlockType,
    },
    /// `((field ^ flip) + least) · sign` times the f16 at `unit`.
    Multiple {
        unit: usize,
        sign: f32,
        field: BitField,
        flip: u8,
        least: i32,
    },
}

fn float_at(block: &[u8], at: usize, ty: BlockType) -> f32 {
    let mut value = [0.0];
    ty.decode(&block[at..at + ty.block_bytes()], &mut value);
    value[0]
}

impl GroupParameter {
    /// Its unit, and how many of them it is. A float is counted in the unit that `free` gives for its value.
    pub fn read(self, block: &[u8], free: impl FnOnce(f32) -> f32) -> [f32; 2] {
        match self {
            Self::Zero => [0.0; 2],
            Self::Float { at, ty } => {
                let value = float_at(block, at, ty);
                let unit = free(value);
                if (value / unit).is_finite() { [unit, value / unit] } else { [value, 1.0] }
            }
            Self::Multiple { unit, sign, field, flip, least } => [
                sign * float_at(block, unit, BlockType::F16),
                (i32::from(field.get(block) ^ flip) + least) as f32,
            ],
        }
    }

    /// Gives the value that a reader will find.
    pub fn write(self, block: &mut [u8], unit: f32, multiple: f32) -> f32 {
        match self {
            Self::Zero => 0.0,
            Self::Float { at, ty } => {
                ty.encode(&[unit * multiple], &mut block[at..at + ty.block_bytes()]);
                float_at(block, at, ty)
            }
            Self::Multiple { field, flip, least, .. } => {
                field.set(block, (multiple as i32 - least) as u8 ^ flip);
                unit * multiple
            }
        }
    }

    /// The least and the greatest multiple.
    pub fn limits(self) -> [f32; 2] {
        let Self::Multiple { field: BitField([low, high]), least, .. } = self else {
            return [f32::MIN, f32::MAX];
        };
        [least as f32, (least + i32::from(low.mask << low.first | high.mask << high.first)) as f32]
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Levels {
    /// The whole numbers from the one to the other.
    Even(f32, f32),
    /// Those of `iq4_nl`.
    Table,
}

pub struct BlockGrid {
    /// The values that share a scale.
    pub group: usize,
    pub levels: Levels,
    /// For each value of a block.
    pub codes: Vec<BitField>,
    /// For each group of a block, its scale and its floor.
    pub lines: Vec<[GroupParameter; 2]>,
    /// The changes to try in a group's line: a sign for its scale, and steps for its scale and its floor.
    pub moves: Vec<[f32; 3]>,
    /// The step of a scale that is a float, as a share of it.
    pub stride: f32,
}

/// The first move changes nothing, and wins a tie.
fn moves(signs: &[f32], scale: [i8; 2], floor: [i8; 2]) -> Vec<[f32; 3]> {
    let mut moves = vec![[1.0, 0.0, 0.0]];
    for &sign in signs {
        for step in scale[0]..=scale[1] {
            moves.extend((floor[0]..=floor[1]).map(|other| [sign, step.into(), other.into()]));
        }
    }
    moves
}

fn k_multiple(group: usize, nth: usize) -> BitField {
    match group.checked_sub(4) {
        None => whole(bit_run(4 + 4 * nth + group, 0, 6, 0)),
        Some(late) => BitField([bit_run(12 + late, 4 * nth, 4, 0), bit_run(4 + 4 * nth + late, 6, 2, 4)]),
    }
}

impl BlockGrid {
    /// `None` for a format that codes several values together, or is too fine to gain anything.
    pub fn of(format: TargetFormat) -> Option<BlockGrid> {
        use BlockType::*;
        use Levels::{Even, Table};
        let len = format.block_len();
        let centred = moves(&[1.0, -1.0], [-6, 6], [0, 0]);
        let offset = moves(&[1.0], [-3, 3], [-3, 3]);
        let grid = |group,
                    levels,
                    moves,
                    code: &dyn Fn(usize) -> BitField,
                    line: &dyn Fn(usize) -> [GroupParameter; 2]| {
            let stride = if let Even(low, high) = levels { 0.3 / (high - low) } else { 0.02 };
            let codes = (0..len).map(code).collect();
            let lines = (0..len / group).map(line).collect();
            Some(BlockGrid { group, levels, codes, lines, moves, stride })
        };
        let ty = match format {
            TargetFormat::Block(ty) => ty,
            TargetFormat::Affine(affine, ty) => {
                let bits = affine.bits();
                let code = |index: usize| {
                    let byte = index * bits / 8;
                    let shift = index * bits % 8;
                    let low = bits.min(8 - shift);
                    BitField([bit_run(byte, shift, low, 0), bit_run(byte + 1, 0, bits - low, low % 8)])
                };
                let line = [0, 1]
                    .map(|nth| GroupParameter::Float { at: len / 8 * bits + nth * ty.block_bytes(), ty });
                // MLX's line spans the whole group, and the best one is shorter.
                let inward = moves(&[1.0], [-6, 1], [-1, 6]);
                return grid(len, Even(0.0, ((1 << bits) - 1) as f32), inward, &code, &|_| line);
            }
        };
        let half = |at| GroupParameter::Float { at, ty: F16 };
        let scale = |unit, field, least| GroupParameter::Multiple { unit, sign: 1.0, field, flip: 0, least };
        let floor = |unit, field| GroupParameter::Multiple { unit, sign: -1.0, field, flip: 0, least: 0 };
        let alone = |_| [half(0), GroupParameter::Zero];
        let paired = |_| [half(0), half(2)];
        let k_line = |group| [scale(0, k_multiple(group, 0), 0), floor(2, k_multiple(group, 1))];
        let nibbles = |at| move |i| whole(plane(at, [4, 16, 0], i));
        let fifths = |at: usize| move |i| BitField([plane(at + 4, [4, 16, 0], i), plane(at, [1, 1, 4], i)]);
        match ty {
            Q4_0 => grid(32, Even(-8.0, 7.0), centred, &nibbles(2), &alone),
            Q5_0 => grid(32, Even(-16.0, 15.0), centred, &fifths(2), &alone),
            Q4_1 => grid(32, Even(0.0, 15.0), offset, &nibbles(4), &paired),
            Q5_1 => grid(32, Even(0.0, 31.0), offset, &fifths(4), &paired),
            IQ4NL => grid(32, Table, centred, &nibbles(2), &alone),
            IQ4XS => grid(32, Table, moves(&[1.0, -1.0], [-4, 4], [0, 0]), &nibbles(8), &|g| {
                [
                    scale(0, BitField([plane(4, [4, 1, 0], g), plane(2, [2, 1, 4], g)]), -32),
                    GroupParameter::Zero,
                ]
            }),
            Q2K => grid(16, Even(0.0, 3.0), offset, &|i| whole(plane(16, [2, 32, 0], i)), &|g| {
                [scale(80, whole(bit_run(g, 0, 4, 0)), 0), floor(82, whole(bit_run(g, 4, 4, 0)))]
            }),
            Q4K => grid(32, Even(0.0, 15.0), offset, &|i| whole(plane(16, [4, 32, 0], i)), &k_line),
            Q5K => {
                let code = |i| BitField([plane(48, [4, 32, 0], i), plane(16, [1, 32, 4], i)]);
                grid(32, Even(0.0, 31.0), offset, &code, &k_line)
            }
            Q3K => {
                let code = |i| BitField([plane(32, [2, 32, 0], i), plane(0, [1, 32, 2], i)]);
                let multiple = |g| BitField([plane(96, [4, 8, 0], g), plane(104, [2, 4, 4], g)]);
                grid(16, Even(-4.0, 3.0), centred, &code, &|g| {
                    [scale(108, multiple(g), -32), GroupParameter::Zero]
                })
            }
            Q6K => {
                let code = |i| BitField([plane(0, [4, 64, 0], i), plane(128, [2, 32, 4], i)]);
                grid(16, Even(-32.0, 31.0), centred, &code, &|g| {
                    let field = whole(bit_run(192 + g, 0, 8, 0));
                    [
                        GroupParameter::Multiple { unit: 208, sign: 1.0, field, flip: 0x80, least: -128 },
                        GroupParameter::Zero,
                    ]
                })
            }
            _ => None,
        }
    }
}
