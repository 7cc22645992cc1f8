//! For every point of a lattice, the codebook points that may stand in for it.
//!
//! The reference tries the points of the few nearest shells, nearest first, and keeps the first of
//! the least cost. Where each coordinate's cost grows with its distance from the wanted level, a point
//! cannot win if another lies on the way to it. So a much shorter list gives the same answer.

use std::iter::zip;
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::LazyLock;

use crate::codebook::members;
use crate::lanes::LANES;

pub static IQ1: LazyLock<Neighbours> = LazyLock::new(|| Neighbours::new(&members::IQ1, 8, 3));
pub static IQ2_XXS: LazyLock<Neighbours> = LazyLock::new(|| Neighbours::new(&members::IQ2_XXS, 8, 2));
pub static IQ2_XS: LazyLock<Neighbours> = LazyLock::new(|| Neighbours::new(&members::IQ2_XS, 8, 2));
pub static IQ2_S: LazyLock<Neighbours> = LazyLock::new(|| Neighbours::new(&members::IQ2_S, 8, 1));
pub static IQ3_XXS: LazyLock<Neighbours> = LazyLock::new(|| Neighbours::new(&members::IQ3_XXS, 4, 2));
pub static IQ3_S: LazyLock<Neighbours> = LazyLock::new(|| Neighbours::new(&members::IQ3_S, 4, 3));

/// The levels of each coordinate, in a lattice of four or eight.
pub const fn levels(coordinates: usize) -> usize {
    if coordinates == 8 { 3 } else { 8 }
}

/// A point as lanes carry it, in the bits of a float: nibble `i` is `2·level + 1` of coordinate `i`.
pub type LatticePoint = f32;

/// Points for the lanes, in one cache line. A list's last chunk is padded with its first point.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub struct PointChunk(pub [LatticePoint; LANES]);

#[derive(Default)]
struct Lists(Vec<PointChunk>);

impl Lists {
    /// Returns the list's first chunk and its number of points.
    fn push(&mut self, points: &[LatticePoint]) -> (u16, u16) {
        let start = u16::try_from(self.0.len()).expect("no codebook has so many neighbours");
        let padded = |chunk: &[LatticePoint]| {
            PointChunk(std::array::from_fn(|nth| *chunk.get(nth).unwrap_or(&points[0])))
        };
        self.0.extend(points.chunks(LANES).map(padded));
        (start, points.len() as u16)
    }

    #[inline(always)]
    fn get(&self, (start, len): (u16, u16)) -> &[PointChunk] {
        &self.0[usize::from(start)..][..usize::from(len).div_ceil(LANES)]
    }
}

/// What is known of one point of the lattice.
pub struct Site {
    /// Its index in the codebook, if it is a member.
    pub index: Option<u16>,
    /// The point itself for a member, or else the neighbour that obstructs all others. No point is zero.
    forced: Option<NonZeroU32>,
    all: (u16, u16),
    unobstructed: (u16, u16),
}

/// Where a site's unobstructed neighbours are listed.
#[derive(Clone, Copy, Default)]
pub struct Rivals((u16, u16));

impl Rivals {
    #[inline(always)]
    pub fn count(self) -> usize {
        usize::from(self.0.1)
    }
}

impl Site {
    /// A member has only itself.
    #[inline(always)]
    pub fn rivals(&self) -> Rivals {
        Rivals(self.unobstructed)
    }

    /// The point to use if there is only one rival, negated unless it is the site's own.
    #[inline(always)]
    pub fn signed_point(&self) -> LatticePoint {
        f32::from_bits(self.forced.map_or(0, NonZeroU32::get) | u32::from(self.index.is_none()) << 31)
    }

    /// The point to use, if no search is needed. Where costs are `doubtful`, obstruction counts for nothing.
    #[inline(always)]
    pub fn settled(&self, doubtful: bool) -> Option<LatticePoint> {
        if doubtful && self.index.is_none() {
            return None;
        }
        self.forced.map(|bits| f32::from_bits(bits.get()))
    }
}

#[derive(Default)]
pub struct Neighbours {
    /// By key, the number whose digits are a point's levels.
    pub sites: Vec<Site>,
    all: Lists,
    unobstructed: Lists,
}

/// A lattice point in three forms.
struct Forms {
    levels: [u8; 8],
    point: LatticePoint,
    /// Each level in unary. The bits in which two points differ are the steps between them.
    steps: u32,
}

impl Forms {
    fn new(key: usize, coordinates: usize) -> Forms {
        let base = levels(coordinates);
        let mut forms = Forms { levels: [0; 8], point: 0.0, steps: 0 };
        let mut nibbles = 0;
        for i in 0..coordinates {
            let level = key / base.pow(i as u32) % base;
            forms.levels[i] = level as u8;
            forms.steps |= ((1 << level) - 1) << (i * (base - 1));
            nibbles |= (2 * level as u32 + 1) << (4 * i);
        }
        Forms { point: f32::from_bits(nibbles), ..forms }
    }
}

impl Neighbours {
    #[inline(always)]
    pub fn all(&self, site: &Site) -> &[PointChunk] {
        self.all.get(site.all)
    }

    /// Those of [`Neighbours::all`] to which no other lies on the way.
    #[inline(always)]
    pub fn unobstructed(&self, site: &Site) -> &[PointChunk] {
        self.unobstructed.get(site.unobstructed)
    }

    /// The `nth` eight of [`Neighbours::unobstructed`]. Past their end, it is some other points.
    #[inline(always)]
    pub fn eight_unobstructed(&self, Rivals((start, _)): Rivals, nth: usize) -> &[LatticePoint; 8] {
        let eights: &[[LatticePoint; 8]] = bytemuck::cast_slice(&self.unobstructed.0);
        &eights[(2 * usize::from(start) + nth).min(eights.len() - 1)]
    }

    fn new(membership: &[u64], coordinates: usize, shells: usize) -> Neighbours {
        let keys = 0..levels(coordinates).pow(coordinates as u32);
        let is_member = |key: &usize| membership[key / 64] >> (key % 64) & 1 == 1;
        let members: Vec<_> =
            keys.clone().filter(is_member).map(|key| Forms::new(key, coordinates)).collect();
        // A squared distance is the sum of those in the two halves of the coordinates.
        let half_keys = keys.end.isqrt();
        let [low, high] =
            [(1, 0..coordinates / 2), (half_keys, coordinates / 2..coordinates)].map(|(place, half)| {
                let from = |digits| {
                    squared_distances(&Forms::new(digits * place, coordinates), &members, half.clone())
                };
                (0..half_keys).map(from).collect::<Vec<_>>()
            });

        let mut table = Neighbours::default();
        for key in keys {
            let distances: Vec<u8> =
                zip(&low[key % half_keys], &high[key / half_keys]).map(|(a, b)| a + b).collect();
            let nearest = nearest_shells(&distances, if is_member(&key) { 1 } else { shells });
            let all = table.all.push(&nearest.iter().map(|index| members[*index].point).collect::<Vec<_>>());

            let start = Forms::new(key, coordinates).steps;
            let mut ways = Vec::new();
            let mut points = Vec::new();
            for member in nearest.iter().map(|index| &members[*index]) {
                let way = member.steps ^ start;
                if ways.iter().all(|shorter: &u32| shorter & !way != 0) {
                    ways.push(way);
                    points.push(member.point);
                }
            }
            let index = is_member(&key).then(|| nearest[0] as u16);
            let forced = if let [only] = points[..] { NonZeroU32::new(only.to_bits()) } else { None };
            let site = Site { index, forced, all, unobstructed: table.unobstructed.push(&points) };
            table.sites.push(site);
        }
        table
    }
}

fn squared_distances(from: &Forms, members: &[Forms], coordinates: Range<usize>) -> Vec<u8> {
    let distance =
        |to: &Forms| coordinates.clone().map(|i| from.levels[i].abs_diff(to.levels[i]).pow(2)).sum();
    members.iter().map(distance).collect()
}

/// The indices of the least few distinct distances, by distance and then by index.
fn nearest_shells(distances: &[u8], shells: usize) -> Vec<usize> {
    let mut indices = Vec::new();
    let mut floor = 0_u8;
    for _ in 0..shells {
        // Distances under the floor wrap, and so are never the least.
        let shell =
            floor + distances.iter().fold(u8::MAX, |least, distance| least.min(distance.wrapping_sub(floor)));
        for (nth, run) in distances.as_chunks::<16>().0.iter().enumerate() {
            if run.iter().fold(false, |any, distance| any | (*distance == shell)) {
                indices.extend((0..16).filter(|i| run[*i] == shell).map(|i| nth * 16 + i));
            }
        }
        floor = shell + 1;
    }
    indices
}
