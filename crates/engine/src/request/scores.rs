//! Log probabilities, as the model gave them: before any penalty, temperature or constraint.

use hf2q_text::Tokenizer;

#[derive(Clone, Debug, PartialEq)]
pub struct Scored {
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Scores {
    /// A prompt's first token follows nothing, so its `logprob` is NaN.
    pub token: Scored,
    /// The likeliest first.
    pub top: Vec<Scored>,
}

impl Scores {
    /// With no `logits`, for a prompt's first token.
    pub(crate) fn of(tokenizer: &Tokenizer, logits: &[f32], id: u32, top: usize) -> Self {
        let highest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let total: f64 = logits.iter().map(|logit| f64::from((logit - highest).exp())).sum();
        let scored = |id: u32| Scored {
            bytes: tokenizer.spelling(id).to_vec(),
            logprob: logits.get(id as usize).map_or(f32::NAN, |logit| logit - highest - total.ln() as f32),
        };
        let mut best: Vec<u32> = Vec::with_capacity(top + 1);
        for (id, &logit) in (0..).zip(logits) {
            if best.len() < top || best.last().is_some_and(|&last| logit > logits[last as usize]) {
                best.insert(best.partition_point(|&other| logits[other as usize] >= logit), id);
                best.truncate(top);
            }
        }
        Self { token: scored(id), top: best.into_iter().map(scored).collect() }
    }
}
