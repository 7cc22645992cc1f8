//! Chooses a row's experts.

use std::iter::zip;

use hf2q_graph::{Activation, ExpertGroups, Routing, Score, first_maximum};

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
            if let Some(groups) = routing.groups {
                keep_best_groups(biased, groups);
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

/// Takes the experts of the other groups out of the running.
fn keep_best_groups(merits: &mut [f32], groups: ExpertGroups) {
    let size = merits.len() / groups.count;
    let mut sums = [0.0; ExpertGroups::MAX_COUNT];
    let sums = &mut sums[..groups.count];
    for (sum, group) in zip(&mut *sums, merits.chunks_exact(size)) {
        let mut first = f32::NEG_INFINITY;
        let mut second = f32::NEG_INFINITY;
        for &merit in group {
            second = second.max(first.min(merit));
            first = first.max(merit);
        }
        *sum = first + second;
    }
    for _ in 0..groups.kept {
        sums[best(sums)] = f32::NAN;
    }
    for (sum, group) in zip(sums, merits.chunks_exact_mut(size)) {
        if !sum.is_nan() {
            group.fill(f32::NAN);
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
