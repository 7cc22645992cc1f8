//! Perplexity, and divergence from a base model, measured as `llama-perplexity` measures them: the
//! text is cut into chunks, each starts from an empty state, and only its second half is scored.

use std::iter::zip;

use hf2q_engine::{Compute, Feed, Model, Runner, STEP_ROWS, Sequence, Workload};
use serde::Serialize;

use crate::Error;

/// The length of a chunk, unless the settings give a context.
pub const DEFAULT_CHUNK: usize = 512;
/// A gigabyte of them.
const KEPT_LOGITS: usize = 1 << 28;

#[derive(Clone, Debug, Serialize)]
pub struct EvalReport {
    pub perplexity: f64,
    pub chunks: usize,
    pub scored_tokens: usize,
    #[serde(flatten)]
    pub divergence: Option<Divergence>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Divergence {
    pub base_perplexity: f64,
    /// KL(base ‖ model), in nats.
    pub kl_mean: f64,
    pub kl_p99: f64,
    /// The share of scored tokens at which both models rank the same token first.
    pub top1_agreement: f64,
}

/// Scores at most `max_chunks` chunks. `progress` is told the chunks done and their total.
pub fn run(
    model: &Model,
    base: Option<(&Model, &Compute)>,
    compute: &Compute,
    text: &str,
    max_chunks: usize,
    progress: impl FnMut(usize, usize),
) -> Result<EvalReport, Error> {
    Ok(compare(&[model], base, compute, text, max_chunks, progress)?.remove(0))
}

/// [`run`] for each model in turn, so that memory holds one of them and the base. The base runs only once
/// if its logits are few enough to keep.
pub fn compare(
    models: &[&Model],
    base: Option<(&Model, &Compute)>,
    compute: &Compute,
    text: &str,
    max_chunks: usize,
    mut progress: impl FnMut(usize, usize),
) -> Result<Vec<EvalReport>, Error> {
    let length = compute.settings().context.unwrap_or(DEFAULT_CHUNK);
    let cut = |model: &&Model| chunks_of(model, text, length, max_chunks);
    let cuts: Vec<_> = models.iter().map(cut).collect::<Result<_, _>>()?;
    if let Some((base, _)) = base {
        let own = cut(&base)?;
        if zip(models, &cuts).any(|(model, chunks)| base.vocab_size() != model.vocab_size() || own != *chunks)
        {
            return Err(Error::DifferentVocabularies);
        }
    }
    let mut base_runner = base.map(|(base, compute)| ChunkRunner::new(base, compute, length)).transpose()?;
    let total = cuts.iter().map(Vec::len).sum();
    let mut done = 0;
    let mut room = if models.len() > 1 { KEPT_LOGITS } else { 0 };
    // The base's steps, for the first chunks.
    let mut kept: Vec<Vec<Vec<f32>>> = Vec::new();
    let mut reports = Vec::new();
    for (model, chunks) in zip(models, &cuts) {
        let mut runner = ChunkRunner::new(model, compute, length)?;
        let mut tally = Tally::default();
        for (nth, chunk) in chunks.iter().enumerate() {
            progress(done, total);
            done += 1;
            let chunk_logits = length / 2 * model.vocab_size();
            let keeps = nth == kept.len() && chunk_logits <= room;
            let mut steps = Vec::new();
            // The last token is only ever predicted.
            for (step, start) in (0..length - 1).step_by(STEP_ROWS).enumerate() {
                let end = (start + STEP_ROWS).min(length - 1);
                let targets = &chunk[(length / 2).clamp(start, end) + 1..=end];
                let logits = runner.prefill(start, &chunk[start..end], targets.len())?;
                let base_logits = match (kept.get(nth), &mut base_runner) {
                    (Some(steps), _) => &steps[step][..],
                    (None, Some(base)) => base.prefill(start, &chunk[start..end], targets.len())?,
                    (None, None) => &[],
                };
                if keeps {
                    steps.push(base_logits.to_vec());
                }
                let mut base_rows = base_logits.chunks(model.vocab_size());
                for (row, &target) in zip(logits.chunks(model.vocab_size()), targets) {
                    tally.add(row, base_rows.next(), target as usize)?;
                }
            }
            if keeps {
                kept.push(steps);
                room -= chunk_logits;
            }
        }
        reports.push(tally.report(chunks.len()));
    }
    progress(total, total);
    Ok(reports)
}

/// Cuts a text into whole chunks, each of which starts with BOS if the model has one.
pub fn chunks_of(
    model: &Model,
    text: &str,
    length: usize,
    max_chunks: usize,
) -> Result<Vec<Vec<u32>>, Error> {
    if length < 4 {
        return Err(Error::ChunkTooShort(length));
    }
    let tokenizer = model.tokenizer()?;
    let bos = tokenizer.bos_to_add();
    let tokens: Vec<u32> = bos.into_iter().chain(tokenizer.encode_plain(text)?).collect();
    if tokens.len() < length {
        return Err(Error::TextTooShort { tokens: tokens.len(), chunk: length });
    }
    let with_bos = |chunk: &[u32]| [&[bos.unwrap_or(chunk[0])], &chunk[1..]].concat();
    Ok(tokens.chunks_exact(length).take(max_chunks.max(1)).map(with_bos).collect())
}

struct ChunkRunner {
    runner: Runner,
    sequence: Sequence,
}

impl ChunkRunner {
    fn new(model: &Model, compute: &Compute, length: usize) -> Result<Self, Error> {
        let workload = Workload { outputs: length / 2, length: Some(length), ..Workload::generation(1) };
        let runner = Runner::new(model, compute, &workload)?;
        Ok(Self { sequence: runner.pool().sequence(), runner })
    }

    /// Prefills `tokens` from index `start`, and returns the logits of the last `outputs` of them.
    fn prefill(&mut self, start: usize, tokens: &[u32], outputs: usize) -> Result<&[f32], Error> {
        self.sequence.truncate(start);
        Ok(self.runner.step(&mut [Feed { sequence: &mut self.sequence, tokens, outputs }])?)
    }
}

struct Distribution<'a> {
    logits: &'a [f32],
    log_total: f64,
    top: usize,
}

impl<'a> Distribution<'a> {
    fn new(logits: &'a [f32]) -> Result<Self, Error> {
        let top =
            (0..logits.len()).fold(0, |top, token| if logits[token] > logits[top] { token } else { top });
        let total: f64 = logits.iter().map(|logit| f64::from((logit - logits[top]).exp())).sum();
        let log_total = f64::from(logits[top]) + total.ln();
        if log_total.is_finite() { Ok(Self { logits, log_total, top }) } else { Err(Error::NotFinite) }
    }

    fn log_probability(&self, token: usize) -> f64 {
        f64::from(self.logits[token]) - self.log_total
    }

    fn divergence_of(&self, other: &Self) -> f64 {
        let term = |token| {
            let own = self.log_probability(token);
            f64::from((own as f32).exp()) * (own - other.log_probability(token))
        };
        (0..self.logits.len()).map(term).sum::<f64>().max(0.0)
    }
}

/// Scores that add up token by token.
#[derive(Default)]
pub struct Tally {
    tokens: usize,
    surprise: f64,
    base_surprise: f64,
    agreements: usize,
    divergences: Vec<f64>,
}

impl Tally {
    pub fn add(&mut self, logits: &[f32], base_logits: Option<&[f32]>, target: usize) -> Result<(), Error> {
        if target >= logits.len() {
            return Err(
                hf2q_graph::Error::UnknownToken { token: target as u32, vocabulary: logits.len() }.into()
            );
        }
        let own = Distribution::new(logits)?;
        self.tokens += 1;
        self.surprise -= own.log_probability(target);
        if let Some(base) = base_logits.map(Distribution::new).transpose()? {
            self.base_surprise -= base.log_probability(target);
            self.agreements += usize::from(base.top == own.top);
            self.divergences.push(base.divergence_of(&own));
        }
        Ok(())
    }

    pub fn report(mut self, chunks: usize) -> EvalReport {
        let tokens = self.tokens as f64;
        self.divergences.sort_by(f64::total_cmp);
        let divergence = (!self.divergences.is_empty()).then(|| Divergence {
            base_perplexity: (self.base_surprise / tokens).exp(),
            kl_mean: self.divergences.iter().sum::<f64>() / tokens,
            kl_p99: self.divergences[(self.tokens * 99).div_ceil(100) - 1],
            top1_agreement: self.agreements as f64 / tokens,
        });
        EvalReport {
            perplexity: (self.surprise / tokens).exp(),
            chunks,
            scored_tokens: self.tokens,
            divergence,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scores_follow_their_formulas() {
        let logits = |probabilities: [f32; 2]| probabilities.map(|p| p.ln() + 5.0);
        let mut tally = Tally::default();
        tally.add(&logits([0.25, 0.75]), Some(&logits([0.5, 0.5])), 0).unwrap();
        tally.add(&logits([0.75, 0.25]), Some(&logits([0.75, 0.25])), 1).unwrap();
        let report = tally.report(1);
        let divergence = report.divergence.unwrap();
        let kl = 0.5 * (4.0f64 / 3.0).ln();
        let got = [report.perplexity, divergence.base_perplexity, divergence.kl_mean, divergence.kl_p99];
        for (got, want) in zip(got, [4.0, 8f64.sqrt(), kl / 2.0, kl]) {
            assert!((got - want).abs() < 1e-5, "{got} is not {want}");
        }
        assert_eq!(divergence.top1_agreement, 0.5);
    }

    #[test]
    fn a_nan_is_an_error_and_not_a_score() {
        assert!(matches!(Tally::default().add(&[0.0, f32::NAN], None, 0), Err(Error::NotFinite)));
    }
}
