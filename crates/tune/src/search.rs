//! Finds the stored scale and floor with which a group's weighted squared error is least. A lane is a row.

use hf2q_quant::codebook::IQ4;

use crate::grid::{BlockGrid, GroupParameter, Levels};
use crate::tile::{LANES, Vector, lanes};

/// The step of a floor that is a float, as a share of its scale.
const FLOOR_STRIDE: f32 = 0.17;

/// A group's scale and floor in each row.
pub struct Lines {
    scales: Vector,
    gains: Vector,
    floors: Vector,
}

#[inline(always)]
fn within(x: f32, [low, high]: [f32; 2]) -> f32 {
    // Unlike `clamp`, these are one instruction each, and turn a NaN into a number.
    let x = if x > low { x } else { low };
    if x < high { x } else { high }
}

/// Adding this leaves no bits for a fraction.
const ROUNDER: f32 = 12_582_912.0;

impl Lines {
    #[inline(always)]
    fn new(scales: Vector, floors: Vector) -> Self {
        Self { scales, gains: lanes(|lane| 1.0 / scales[lane]), floors }
    }

    /// The nearest values that the lines have, and their codes.
    #[inline(always)]
    pub fn nearest(&self, levels: Levels, values: &Vector) -> (Vector, Vector) {
        let exact = lanes(|lane| (values[lane] - self.floors[lane]) * self.gains[lane]);
        let (level, code) = match levels {
            Levels::Even(low, high) => {
                let level = lanes(|lane| within(exact[lane], [low, high]) + ROUNDER - ROUNDER);
                (level, lanes(|lane| level[lane] - low))
            }
            Levels::Table => {
                let mut level = [f32::from(IQ4[0]); LANES];
                let mut code = [0.0; LANES];
                for pair in IQ4.windows(2) {
                    let below = f32::from(pair[0]);
                    let above = f32::from(pair[1]);
                    let past =
                        |lane: usize, gain| if exact[lane] > 0.5 * (below + above) { gain } else { 0.0 };
                    level = lanes(|lane| level[lane] + past(lane, above - below));
                    code = lanes(|lane| code[lane] + past(lane, 1.0));
                }
                (level, code)
            }
        };
        (lanes(|lane| self.scales[lane] * level[lane] + self.floors[lane]), code)
    }

    /// Moves the line that each row's block has for a group to the best one near it, and stores that.
    #[inline(always)]
    pub fn refit(
        grid: &BlockGrid,
        numbers: [GroupParameter; 2],
        blocks: &mut [&mut [u8]; LANES],
        values: &[Vector],
        weights: &[f32],
    ) -> Self {
        let mut units = [[0.0; LANES]; 2];
        let mut start = [[0.0; LANES]; 2];
        for (lane, block) in blocks.iter().enumerate() {
            [units[0][lane], start[0][lane]] = numbers[0].read(block, |scale| scale * grid.stride);
            let scale = units[0][lane] * start[0][lane];
            [units[1][lane], start[1][lane]] = numbers[1].read(block, |_| scale * FLOOR_STRIDE);
        }
        let limits = numbers.map(GroupParameter::limits);
        let mut best = start;
        let mut least = [f32::INFINITY; LANES];
        for &[sign, scale_step, floor_step] in &grid.moves {
            let tried = [
                lanes(|lane| within(sign * start[0][lane] + scale_step, limits[0])),
                lanes(|lane| within(start[1][lane] + floor_step, limits[1])),
            ];
            let value = |nth: usize| lanes(|lane| units[nth][lane] * tried[nth][lane]);
            let lines = Self::new(value(0), value(1));
            let mut loss = [0.0; LANES];
            for (values, weight) in values.iter().zip(weights) {
                let (near, _) = lines.nearest(grid.levels, values);
                loss = lanes(|lane| {
                    loss[lane] + weight * (values[lane] - near[lane]) * (values[lane] - near[lane])
                });
            }
            for (best, tried) in best.iter_mut().zip(tried) {
                *best = lanes(|lane| if loss[lane] < least[lane] { tried[lane] } else { best[lane] });
            }
            least = lanes(|lane| if loss[lane] < least[lane] { loss[lane] } else { least[lane] });
        }
        let mut store =
            |nth: usize| lanes(|lane| numbers[nth].write(blocks[lane], units[nth][lane], best[nth][lane]));
        Self::new(store(0), store(1))
    }
}
