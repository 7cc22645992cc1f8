//! Picks the next token: penalties, temperature, top-k, top-p and min-p in that order, as in
//! transformers, and then the candidate whose score plus Gumbel noise is highest.
//! Invariant: the token depends only on the logits, the settings, the earlier tokens and the
//! position. Ties go to the lowest id.

mod noise;
mod options;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::collections::HashMap;

pub(crate) use self::options::Resolved;
pub use self::options::{OutOfRange, Sampling};

use self::noise::Noise;

/// Logits are scanned this many at a time, so that the common case compiles to vector code.
const BLOCK: usize = 32;

/// One request's settings and history.
pub(crate) struct Sampler {
    settings: Resolved,
    /// How often each token was generated: zero for one that is only in the prompt.
    counts: HashMap<u32, u32>,
}

/// Working memory, which all requests share.
#[derive(Default)]
pub(crate) struct Scratch {
    scores: Vec<f32>,
    candidates: Vec<Candidate>,
}

#[derive(Clone, Copy)]
struct Candidate {
    token: u32,
    /// The log of its probability over that of the likeliest token.
    score: f32,
    /// `exp(score)` in fixed point, so that sums do not depend on their order. Only top-p sets it.
    weight: u64,
}

fn likeliest_first(a: &Candidate, b: &Candidate) -> Ordering {
    b.score.total_cmp(&a.score).then(a.token.cmp(&b.token))
}

impl Sampler {
    pub fn new(settings: Resolved, prompt: &[u32]) -> Self {
        let penalised = if settings.repetition_penalty == 1.0 { &[] } else { prompt };
        Self { settings, counts: penalised.iter().map(|&token| (token, 0)).collect() }
    }

    /// Records a token of the output.
    pub fn accept(&mut self, token: u32) {
        let s = &self.settings;
        if s.repetition_penalty != 1.0 || s.presence_penalty != 0.0 || s.frequency_penalty != 0.0 {
            *self.counts.entry(token).or_default() += 1;
        }
    }

    /// The token at `position` of its sequence, or `None` if no allowed token has a usable logit.
    pub fn sample(
        &self,
        logits: &[f32],
        banned: &[u32],
        position: usize,
        scratch: &mut Scratch,
    ) -> Option<u32> {
        let Scratch { scores, candidates } = scratch;
        scores.clear();
        scores.extend_from_slice(logits);
        self.penalise(scores, banned);
        let (likeliest, best) = first_maximum(scores)?;
        let s = &self.settings;
        if s.temperature == 0.0 || s.top_k == 1 || best.is_infinite() {
            return Some(likeliest);
        }
        let min_score = s.min_p.ln();
        // Top-p measures against everything that top-k kept, so min-p must wait for it.
        let floor = if s.top_p < 1.0 { -noise::RANGE } else { min_score.max(-noise::RANGE) };
        gather(scores, best, s.temperature, floor, candidates);
        if (1..candidates.len()).contains(&s.top_k) {
            candidates.select_nth_unstable_by(s.top_k, likeliest_first);
            candidates.truncate(s.top_k);
        }
        if s.top_p < 1.0 {
            keep_nucleus(candidates, s.top_p);
            candidates.retain(|candidate| candidate.score >= min_score);
        }
        Some(draw(candidates, Noise::new(s.seed, position as u32)).unwrap_or(likeliest))
    }

    fn penalise(&self, scores: &mut [f32], banned: &[u32]) {
        let s = &self.settings;
        for (&token, &count) in &self.counts {
            let Some(score) = scores.get_mut(token as usize) else { continue };
            *score = if *score > 0.0 { *score / s.repetition_penalty } else { *score * s.repetition_penalty };
            if count > 0 {
                *score -= s.presence_penalty + s.frequency_penalty * count as f32;
            }
        }
        for &token in banned {
            if let Some(score) = scores.get_mut(token as usize) {
                *score = f32::NEG_INFINITY;
            }
        }
    }
}

/// Whether any score passes. It does not stop early, which lets it use vectors.
fn any(block: &[f32], passes: impl Fn(f32) -> bool) -> bool {
    block.iter().fold(false, |any, &score| any | passes(score))
}

/// NaN compares as false, so it never wins here and is never gathered below.
fn first_maximum(scores: &[f32]) -> Option<(u32, f32)> {
    let (mut token, mut best) = (None, f32::NEG_INFINITY);
    for (first, block) in (0..).step_by(BLOCK).zip(scores.chunks(BLOCK)) {
        if any(block, |score| score > best) {
            for (id, &score) in (first..).zip(block) {
                if score > best {
                    (token, best) = (Some(id), score);
                }
            }
        }
    }
    Some((token?, best))
}

fn gather(scores: &[f32], best: f32, temperature: f32, floor: f32, candidates: &mut Vec<Candidate>) {
    candidates.clear();
    let scaled = |score: f32| (score - best) / temperature;
    for (first, block) in (0..).step_by(BLOCK).zip(scores.chunks(BLOCK)) {
        if any(block, |score| scaled(score) >= floor) {
            let all = (first..).zip(block).map(|(token, &score)| Candidate {
                token,
                score: scaled(score),
                weight: 0,
            });
            candidates.extend(all.filter(|candidate| candidate.score >= floor));
        }
    }
}

/// Keeps the fewest likeliest candidates that hold `share` of the probability, and at least one.
/// It halves the range in which the last of them lies, so it takes linear time.
fn keep_nucleus(candidates: &mut Vec<Candidate>, share: f32) {
    let total = |candidates: &[Candidate]| candidates.iter().map(|candidate| candidate.weight).sum::<u64>();
    for candidate in candidates.iter_mut() {
        candidate.weight = (candidate.score.exp() * (1u64 << 36) as f32) as i64 as u64;
    }
    let all = total(candidates);
    let mut needed = (all as f64 * f64::from(share)) as u64;
    // Together, those below this weight hold less than is to be cut.
    let negligible = all.saturating_sub(needed) / candidates.len().max(1) as u64;
    candidates.retain(|candidate| candidate.weight >= negligible);
    let (mut start, mut end) = (0, candidates.len());
    while end - start > 1 {
        let half = (end - start) / 2;
        let likelier = total(candidates[start..end].select_nth_unstable_by(half, likeliest_first).0);
        if likelier >= needed {
            end = start + half;
        } else {
            start += half;
            needed -= likelier;
        }
    }
    candidates.truncate(end);
}

fn draw(candidates: &[Candidate], noise: Noise) -> Option<u32> {
    let (mut winner, mut best) = (None, f32::NEG_INFINITY);
    for &Candidate { token, score, .. } in candidates {
        let bits = noise.bits(token);
        if score + noise::ceiling(bits) >= best {
            let noisy = score + noise::gumbel(bits);
            if noisy > best || (noisy == best && Some(token) < winner) {
                (winner, best) = (Some(token), noisy);
            }
        }
    }
    winner
}
