//! Top-k and top-p, in time linear in the vocabulary. Scores are at most 0, which the likeliest has.
//! Invariant: the tokens kept are a start of the order by score and then by id, and never none.

use std::cmp::Ordering;

use super::noise::RANGE;
use super::{BLOCK, any, blocks};

/// A weight of 1 in fixed point, in which a sum does not depend on the order of its terms.
const ONE: f32 = (1u64 << 36) as f32;

#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub token: u32,
    pub score: f32,
}

fn likeliest_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.score.total_cmp(&a.score).then(a.token.cmp(&b.token))
}

/// `exp(score)` to within a few millionths, or 0 for a token that can never be drawn. Unlike the
/// library's, it compiles to vector code and gives the same bits on every system.
pub(super) fn weight(score: f32) -> f32 {
    // Adding this rounds to an integer, and leaves that integer in the low bits.
    const ROUND: f32 = (3 << 22) as f32;
    let rounded = score * std::f32::consts::LOG2_E + ROUND;
    let rest = score - (rounded - ROUND) * std::f32::consts::LN_2;
    let series =
        [120.0, 24.0, 6.0, 2.0, 1.0, 1.0].iter().fold(0.0, |sum, factorial| sum * rest + 1.0 / factorial);
    let power = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if score >= -RANGE { series * power } else { 0.0 }
}

fn fixed_weight(candidates: &[Candidate]) -> u64 {
    candidates.iter().map(|candidate| (weight(candidate.score) * ONE) as u64).sum()
}

/// Leaves in `candidates` what top-k and then top-p keep, in no order. A `top_k` of 0 keeps all.
pub(super) fn keep(scores: &[f32], top_k: usize, top_p: f32, candidates: &mut Vec<Candidate>) {
    let total = if top_k == 0 {
        let total = total_weight(scores);
        // All the tokens below this weight together hold less than top-p cuts.
        let negligible = 0.99 * (1.0 - top_p) * total / scores.len() as f32;
        gather(scores, negligible.ln().max(-RANGE), usize::MAX, candidates);
        total
    } else {
        gather(scores, -RANGE, top_k, candidates);
        fixed_weight(candidates) as f32 / ONE
    };
    if top_p < 1.0 {
        keep_weight(candidates, (total * top_p * ONE) as u64);
    }
}

fn total_weight(scores: &[f32]) -> f32 {
    let mut sums = [0f64; BLOCK];
    for (_, block) in blocks(scores).filter(|(_, block)| any(block, |score| score >= -RANGE)) {
        for (sum, &score) in sums.iter_mut().zip(block) {
            *sum += f64::from(weight(score));
        }
    }
    sums.iter().sum::<f64>() as f32
}

/// The `most` likeliest tokens that reach `floor`, which rises each time that the list is cut back.
fn gather(scores: &[f32], mut floor: f32, most: usize, candidates: &mut Vec<Candidate>) {
    candidates.clear();
    for (first, block) in blocks(scores) {
        if any(block, |score| score >= floor) {
            let all = (first..).zip(block).map(|(token, &score)| Candidate { token, score });
            candidates.extend(all.filter(|candidate| candidate.score >= floor));
            if candidates.len() / 2 > most {
                floor = keep_count(candidates, most).next_up();
            }
        }
    }
    if candidates.len() > most {
        keep_count(candidates, most);
    }
}

/// Keeps the `count` likeliest, and gives the score of the last.
fn keep_count(candidates: &mut Vec<Candidate>, count: usize) -> f32 {
    let last = candidates.select_nth_unstable_by(count - 1, likeliest_first).1.score;
    candidates.truncate(count);
    last
}

/// Keeps the fewest likeliest that weigh `needed`, by halving the range in which the last one lies.
fn keep_weight(candidates: &mut Vec<Candidate>, mut needed: u64) {
    let mut start = 0;
    let mut end = candidates.len();
    while end - start > 1 {
        let half = (end - start) / 2;
        let likelier = fixed_weight(candidates[start..end].select_nth_unstable_by(half, likeliest_first).0);
        if likelier >= needed {
            end = start + half;
        } else {
            start += half;
            needed -= likelier;
        }
    }
    candidates.truncate(end);
}
