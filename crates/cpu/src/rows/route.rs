//! Chooses a row's experts.

use std::iter::zip;

use hf2q_graph::{Activation, Routing, Score, first_maximum};

use crate::simd::{Kernel, LANES, Simd, load_part, math, store_part};

pub struct ChooseExperts<'a> {
    pub routing: &'a Routing,
    pub bias: &'a [f32],
    pub expert_scales: &'a [f32],
    pub logits: &'a [f32],
    pub fixed: Option<&'a [f32]>,
    /// For two numbers an expert.
    pub scratch: &'a mut [f32],
    pub target: &'a mut [f32],
}

impl Kernel for ChooseExperts<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { routing, bias, expert_scales, logits, fixed, scratch, target } = self;
        let (scores, biased) = scratch[..2 * logits.len()].split_at_mut(logits.len());
        score(s, routing.score, logits, scores);

        let (chosen, shares) = target.split_at_mut(routing.chosen);
        if let Some(fixed) = fixed {
            for (chosen, &fixed) in zip(&mut *chosen, fixed) {
                *chosen = (fixed as usize).min(logits.len() - 1) as f32;
            }
        } else {
            for (biased, (score, bias)) in zip(&mut *biased, zip(&*scores, bias)) {
                *biased = score + bias;
            }
            for chosen in &mut *chosen {
                let expert = best(biased);
                *chosen = expert as f32;
                biased[expert] = f32::NAN;
            }
        }

        let sum = chosen.iter().map(|&expert| scores[expert as usize]).sum::<f32>() + Routing::SUM_FLOOR;
        let total = if routing.normalise { sum } else { 1.0 };
        for (share, &mut expert) in zip(shares, chosen) {
            *share = scores[expert as usize] / total * routing.scale * expert_scales[expert as usize];
        }
    }
}

/// A damaged model may have no maximum. Any expert then passes its NaN on.
fn best(scores: &[f32]) -> usize {
    (first_maximum(scores) as usize).min(scores.len() - 1)
}

#[inline(always)]
fn score<S: Simd>(s: S, kind: Score, logits: &[f32], scores: &mut [f32]) {
    let vectors = zip(scores.chunks_mut(LANES), logits.chunks(LANES));
    match kind {
        Score::Softmax => {
            let highest = s.splat(logits[best(logits)]);
            for (scores, logits) in vectors {
                store_part(s, math::exp(s, s.sub(load_part(s, logits), highest)), scores);
            }
            let total = math::sum(s, scores);
            for score in scores.iter_mut() {
                *score /= total;
            }
        }
        Score::Sigmoid => {
            for (scores, logits) in vectors {
                store_part(s, math::activate(s, Activation::Sigmoid, load_part(s, logits)), scores);
            }
        }
        Score::SqrtSoftplus => {
            for (score, &logit) in zip(scores, logits) {
                *score = math::softplus(logit).sqrt();
            }
        }
    }
}
