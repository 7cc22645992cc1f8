//! The searches of the IQ1, IQ2 and IQ3 types, which round `N` values at a time, a *cell*, to a
//! lattice, and then move to the best nearby point that the codebook has.

mod cell;
mod contest;
pub mod magnitudes;
pub mod neighbours;
mod snapping;
pub mod splits;

use std::iter::zip;

use neighbours::{Neighbours, Site, levels};

use crate::lanes::{LANES, LaneMask, Lanes};

/// Each group's scale, and each cell's index in the codebook.
#[derive(Default)]
pub struct Cells {
    pub scales: Vec<f32>,
    /// Whether the group was searched. The other groups have zeros for everything.
    pub searched: Vec<bool>,
    pub indices: Vec<u16>,
    /// For each eight values: a bit for each negative one, or in IQ1 whether they shift down.
    pub signs: Vec<u8>,
}

impl Cells {
    /// Appends the first `count` lanes.
    #[inline(always)]
    fn push<V: Lanes, const N: usize>(&mut self, table: &Neighbours, count: usize, found: BatchCells<V>) {
        let searched = found.searched;
        self.scales.extend(&searched.keep(found.scale).as_array()[..count]);
        let bits = searched.bits();
        self.searched.extend((0..count).map(|lane| bits >> lane & 1 == 1));
        let mut keys = [V::zero(); 8];
        let mut signs = [[0; LANES]; 4];
        for (keys, &point) in zip(&mut keys, found.points) {
            let mut levels = [V::zero(); N];
            for (i, level) in levels.iter_mut().enumerate() {
                *level = searched.keep(level_of(point, i));
            }
            *keys = keys_of(&levels);
        }
        for (bytes, &lanes) in zip(&mut signs, found.signs) {
            *bytes = searched.keep(lanes).to_codes(0, u8::MAX);
        }
        for lane in 0..count {
            self.indices.extend(
                keys[..found.points.len()].iter().map(|keys| site_of(table, keys, lane).index.unwrap_or(0)),
            );
            self.signs.extend(signs[..found.signs.len()].iter().map(|bytes| bytes[lane]));
        }
    }
}

/// What [`Cells`] holds, for one batch of groups.
struct BatchCells<'a, V> {
    scale: V,
    searched: LaneMask<V>,
    points: &'a [V],
    signs: &'a [V],
}

/// `2·level + 1` of a coordinate of each lane's point.
#[inline(always)]
fn odd_of<V: Lanes>(point: V, coordinate: usize) -> V {
    point.field(4 * coordinate as u32, 4)
}

#[inline(always)]
fn level_of<V: Lanes>(point: V, coordinate: usize) -> V {
    point.field(4 * coordinate as u32 + 1, 3)
}

/// The key of each lane's levels, in the lane's low bits.
#[inline(always)]
fn keys_of<V: Lanes, const N: usize>(cell: &[V; N]) -> V {
    let mut key = cell[N - 1];
    for &level in cell[..N - 1].iter().rev() {
        key = key.estimate_mul_add(V::splat(levels(N) as f32), level);
    }
    key + V::splat(8_388_608.0)
}

#[inline(always)]
fn site_of<'a, V: Lanes>(table: &'a Neighbours, keys: &V, lane: usize) -> &'a Site {
    &table.sites[usize::from(keys.as_array()[lane].to_bits() as u16)]
}

/// Where a value is so far from its level, in levels, that the next one may cost less. Obstructed
/// neighbours can then win.
#[inline(always)]
fn is_doubtful<V: Lanes>(drift: V, scale: V) -> LaneMask<V> {
    !(drift.below(0.499_98) & scale.above(V::splat(1e-30)))
}
