//! A softmax that is taken a page at a time.

use std::ops::Range;

use hf2q_graph::PAGE_ROWS;

use crate::simd::{LANES, Simd, Vector, math};

/// The highest score of no entries. It is finite, so that two of it can be merged.
const LOWEST: f32 = f32::MIN;

/// Turns a page's scores into unnormalised probabilities, which are 0 outside `seen`. Returns the highest
/// score, and their total.
#[inline(always)]
pub fn probabilities<S: Simd>(s: S, scores: &mut [f32; PAGE_ROWS], seen: Range<usize>) -> [f32; 2] {
    if seen.is_empty() {
        scores.fill(0.0);
        return [LOWEST, 0.0];
    }
    if seen.len() == PAGE_ROWS {
        return exponentiate(s, scores.as_chunks_mut().0);
    }
    // A short sequence leaves most of its page unseen, and only vectors with a seen entry need computing.
    let vectors = scores.as_chunks_mut::<LANES>().0;
    let computed = seen.start / LANES..seen.end.div_ceil(LANES);
    for (nth, vector) in vectors.iter_mut().enumerate() {
        let unseen = if computed.contains(&nth) { f32::NEG_INFINITY } else { 0.0 };
        let [start, end] = [seen.start, seen.end].map(|edge| edge as i32 - (nth * LANES) as i32);
        for (lane, score) in (0..).zip(vector) {
            *score = if (start..end).contains(&lane) { *score } else { unseen };
        }
    }
    exponentiate(s, &mut vectors[computed])
}

#[inline(always)]
fn exponentiate<S: Simd>(s: S, vectors: &mut [Vector]) -> [f32; 2] {
    let mut highest = s.splat(f32::NEG_INFINITY);
    for vector in vectors.iter() {
        highest = s.max(highest, s.load(vector));
    }
    let highest = s.max_lanes(highest);
    let mut total = s.splat(0.0);
    for vector in vectors {
        let probabilities = math::exp(s, s.sub(s.load(vector), s.splat(highest)));
        total = s.add(total, probabilities);
        *vector = s.store(probabilities);
    }
    [highest, s.sum_lanes(total)]
}

/// What some pages came to, for a query in each lane.
#[derive(Clone, Copy)]
pub struct SoftmaxState {
    pub highest: Vector,
    pub total: Vector,
}

impl SoftmaxState {
    pub const EMPTY: Self = Self { highest: [LOWEST; LANES], total: [0.0; LANES] };

    /// Takes in the next page. Returns the weights of the earlier pages' output and of its own.
    #[inline(always)]
    pub fn merge<S: Simd>(&mut self, s: S, page: &Self) -> [Vector; 2] {
        let highest = s.max(s.load(&self.highest), s.load(&page.highest));
        let earlier = math::exp(s, s.sub(s.load(&self.highest), highest));
        let own = math::exp(s, s.sub(s.load(&page.highest), highest));
        let total = s.add(s.mul(s.load(&self.total), earlier), s.mul(s.load(&page.total), own));
        *self = Self { highest: s.store(highest), total: s.store(total) };
        [s.store(earlier), s.store(own)]
    }
}
