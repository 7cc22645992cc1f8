//! Picks the next token: penalties, temperature, top-k, top-p and min-p in that order, as in
//! transformers, and then the candidate whose score plus Gumbel noise is highest.
//! Invariant: the token depends only on the logits, the settings, the earlier tokens and the
//! position. Ties go to the lowest id.

mod filter;
mod history;
mod noise;

#[cfg(test)]
mod tests;

use std::sync::Arc;

use hf2q_graph::Draw;

use self::filter::Candidate;
use self::history::History;
use self::noise::Noise;
use crate::request::sampling::Resolved;

/// Logits are scanned this many at a time, so that the common case compiles to vector code.
const BLOCK: usize = 32;
/// A GPU flushes the smallest numbers to zero, so it is given no temperature near them.
const COLDEST_DRAW: f32 = 1e-6;

/// One request's settings and history.
pub(crate) struct Sampler {
    settings: Resolved,
    /// The choices of a request share it until each has its first token.
    history: Arc<History>,
}

/// Working memory, which all requests share.
#[derive(Default)]
pub(crate) struct SamplerScratch {
    scores: Vec<f32>,
    candidates: Vec<Candidate>,
}

impl Sampler {
    pub fn new(settings: Resolved, prompt: &[u32], penalty_window: Option<usize>) -> Self {
        let history = match penalty_window {
            Some(window) if settings.has_penalties() => History::of_latest(window, prompt),
            _ if settings.repetition_penalty == 1.0 => History::default(),
            _ => History::after(prompt),
        };
        Self { settings, history: Arc::new(history) }
    }

    /// For the `nth` choice of its request, whose seed is that much higher.
    pub fn for_choice(&self, nth: u64) -> Self {
        let settings = Resolved { seed: self.settings.seed.wrapping_add(nth), ..self.settings };
        Self { settings, history: self.history.clone() }
    }

    /// Whether the next token is the first maximum of the logits as they are.
    pub fn is_greedy(&self) -> bool {
        (self.settings.temperature == 0.0 || self.settings.top_k == 1) && self.history.counts().is_empty()
    }

    /// How a device can choose the token at `position`, as [`Sampler::sample`] would with only bans to adjust.
    pub fn draw(&self, position: usize, may_end: bool) -> Option<Draw> {
        let Resolved { temperature, top_k, top_p, min_p, seed, .. } = self.settings;
        if self.settings.has_penalties() {
            return None;
        } else if self.is_greedy() {
            return Some(Draw { may_end, ..Draw::GREEDY });
        }
        let key = Noise::new(seed, position as u32).key();
        (temperature >= COLDEST_DRAW).then_some(Draw {
            temperature,
            top_k,
            top_p,
            min_score: min_p.ln(),
            key,
            may_end,
        })
    }

    /// Records a token of the output.
    pub fn accept(&mut self, token: u32) {
        if self.settings.has_penalties() {
            Arc::make_mut(&mut self.history).push(token);
        }
    }

    /// The token at `position` of its sequence, or `None` if no allowed token has a usable logit.
    /// `adjust` has the scores after the penalties.
    pub fn sample(
        &self,
        logits: &[f32],
        adjust: impl FnOnce(&mut [f32]),
        position: usize,
        scratch: &mut SamplerScratch,
    ) -> Option<u32> {
        let SamplerScratch { scores, candidates } = scratch;
        scores.clear();
        scores.extend_from_slice(logits);
        self.penalise(scores);
        adjust(scores);
        let (likeliest, best) = first_maximum(scores)?;
        let s = &self.settings;
        if s.temperature == 0.0 || s.top_k == 1 || best.is_infinite() {
            return Some(likeliest);
        }
        for score in scores.iter_mut() {
            *score = (*score - best) / s.temperature;
        }
        let mut draw = Contest::new(Noise::new(s.seed, position as u32), s.min_p.ln(), likeliest);
        if s.top_k == 0 && s.top_p == 1.0 {
            draw.offer_all(scores);
        } else {
            filter::keep(scores, s.top_k, s.top_p, candidates);
            for candidate in candidates.iter() {
                draw.offer(candidate.token, candidate.score);
            }
        }
        Some(draw.winner)
    }

    fn penalise(&self, scores: &mut [f32]) {
        let s = &self.settings;
        for (&token, &count) in self.history.counts() {
            let Some(score) = scores.get_mut(token as usize) else { continue };
            *score = if *score > 0.0 { *score / s.repetition_penalty } else { *score * s.repetition_penalty };
            if count > 0 {
                *score -= s.presence_penalty + s.frequency_penalty * count as f32;
            }
        }
    }
}

/// Whether any score passes. It does not stop early, which lets it use vectors.
fn any(block: &[f32], passes: impl Fn(f32) -> bool) -> bool {
    block.iter().fold(false, |any, &score| any | passes(score))
}

/// Each block of scores, with the id of its first token.
fn blocks(scores: &[f32]) -> impl Iterator<Item = (u32, &[f32])> {
    (0..).step_by(BLOCK).zip(scores.chunks(BLOCK))
}

/// NaN compares as false, so it never wins here, and passes no later test either.
fn first_maximum(scores: &[f32]) -> Option<(u32, f32)> {
    let mut token = None;
    let mut best = f32::NEG_INFINITY;
    for (first, block) in blocks(scores) {
        if any(block, |score| score > best) {
            for (id, &score) in (first..).zip(block) {
                if score > best {
                    token = Some(id);
                    best = score;
                }
            }
        }
    }
    Some((token?, best))
}

/// The leader among the tokens offered so far. A score is the log of a token's probability over
/// that of the likeliest one, which every filter keeps and which therefore leads at the start.
struct Contest {
    noise: Noise,
    min_score: f32,
    winner: u32,
    best: f32,
}

impl Contest {
    fn new(noise: Noise, min_score: f32, likeliest: u32) -> Self {
        Self { noise, min_score, winner: likeliest, best: noise::gumbel(noise.bits(likeliest)) }
    }

    fn offer(&mut self, token: u32, score: f32) {
        let bits = self.noise.bits(token);
        if score >= self.min_score && score + noise::ceiling(bits) >= self.best {
            let noisy = score + noise::gumbel(bits);
            if noisy > self.best || (noisy == self.best && token < self.winner) {
                self.winner = token;
                self.best = noisy;
            }
        }
    }

    /// Passes over each block in which no score could win even with the block's highest noise.
    fn offer_all(&mut self, scores: &[f32]) {
        let floor = self.min_score.max(-noise::RANGE);
        for (first, block) in blocks(scores).filter(|(_, block)| any(block, |score| score >= floor)) {
            let highest = (0..BLOCK as u32).fold(0, |highest, i| self.noise.bits(first + i).max(highest));
            let needed = self.best - noise::ceiling(highest);
            if any(block, |score| score >= needed) {
                for (token, &score) in (first..).zip(block) {
                    self.offer(token, score);
                }
            }
        }
    }
}
