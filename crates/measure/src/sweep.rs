//! Measures speculation against plain decoding, in alternating pairs of greedy answers.
//! Each answer has a fresh engine, so the controller's time to learn is counted.

use std::time::Duration;

use serde::{Serialize, Serializer};

use hf2q_engine::{
    Compute, Conversation, Engine, EngineOptions, Event, Failure, Message, Model, Prompt, Refusal, Request,
    Role, Sampling, Speculate, Speculation, Summary,
};

use crate::Error;

const WARM_UP_TOKENS: usize = 8;

const FILE_TO_EDIT: &str = "\
class Inventory:
    def __init__(self):
        self.items = {}

    def add(self, name, count):
        if count <= 0:
            raise ValueError(\"count must be positive\")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count):
        if self.items.get(name, 0) < count:
            raise KeyError(f\"not enough {name} in stock\")
        self.items[name] -= count
        if self.items[name] == 0:
            del self.items[name]

    def total(self):
        return sum(self.items.values())

    def report(self):
        lines = [f\"{name}: {count}\" for name, count in sorted(self.items.items())]
        return \"\\n\".join(lines)
";

/// The usual set, by name.
pub fn prompts() -> Vec<(String, String)> {
    let edit = format!(
        "```python\n{FILE_TO_EDIT}```\n\nRename the method `total` to `size`. Reply with the whole file and nothing else."
    );
    let set = [
        (
            "arithmetic",
            "A shop sells pens at 3 for $4 and pads at $2.50 each. What do 18 pens and 7 pads cost? Work step by step.",
        ),
        ("explanation", "Explain why the seasons change, and why they are opposite in the two hemispheres."),
        (
            "code",
            "Write a Python function that merges two sorted lists into one, with a docstring and three tests.",
        ),
        ("edit", &edit),
    ];
    set.map(|(name, text)| (name.to_owned(), text.to_owned())).into()
}

pub struct SweepOptions {
    pub mode: Speculate,
    /// `None` leaves the size to the controller.
    pub blocks: Vec<Option<usize>>,
    /// A name, and what is sent: through the chat template, if the model has one.
    pub prompts: Vec<(String, String)>,
    pub cycles: usize,
    /// The most tokens in an answer.
    pub tokens: usize,
    /// The pause before each answer.
    pub cool_down: Duration,
}

/// One pair of answers. Speeds are in tokens a second, after the first token.
#[derive(Clone, Debug, Serialize)]
pub struct SweepSample {
    pub cycle: usize,
    #[serde(serialize_with = "size_or_auto")]
    pub block_size: Option<usize>,
    pub prompt: String,
    pub tokens: usize,
    pub baseline_tps: f64,
    pub speculative_tps: f64,
    pub drafted: usize,
    pub accepted: usize,
    pub same_tokens: bool,
}

/// All the pairs of one size and prompt.
#[derive(Clone, Debug, Serialize)]
pub struct SweepRow {
    #[serde(serialize_with = "size_or_auto")]
    pub block_size: Option<usize>,
    pub prompt: String,
    pub baseline_mean: f64,
    pub speculative_mean: f64,
    /// The ratio of the two means.
    pub speedup: f64,
    /// The median of the pairs' own ratios.
    pub median_speedup: f64,
    /// Tokens a step: its accepted drafts, and one.
    pub mean_accepted_per_step: f64,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct SweepReport {
    pub samples: Vec<SweepSample>,
    pub summary: Vec<SweepRow>,
}

fn size_or_auto<S: Serializer>(block: &Option<usize>, serializer: S) -> Result<S::Ok, S::Error> {
    match block {
        Some(size) => size.serialize(serializer),
        None => "auto".serialize(serializer),
    }
}

impl SweepReport {
    fn add(&mut self, sample: SweepSample) {
        let block_size = sample.block_size;
        let prompt = sample.prompt.clone();
        self.samples.push(sample);
        let pairs: Vec<_> = self
            .samples
            .iter()
            .filter(|pair| pair.block_size == block_size && pair.prompt == prompt)
            .collect();
        let mean =
            |of: fn(&SweepSample) -> f64| pairs.iter().map(|pair| of(pair)).sum::<f64>() / pairs.len() as f64;
        let mut ratios: Vec<f64> =
            pairs.iter().map(|pair| pair.speculative_tps / pair.baseline_tps).collect();
        ratios.sort_by(f64::total_cmp);
        let baseline_mean = mean(|pair| pair.baseline_tps);
        let speculative_mean = mean(|pair| pair.speculative_tps);
        let row = SweepRow {
            block_size,
            prompt,
            baseline_mean,
            speculative_mean,
            speedup: speculative_mean / baseline_mean,
            median_speedup: (ratios[(ratios.len() - 1) / 2] + ratios[ratios.len() / 2]) / 2.0,
            mean_accepted_per_step: mean(|pair| (pair.tokens - 1) as f64)
                / mean(|pair| (pair.tokens - 1 - pair.accepted) as f64),
        };
        match self.summary.iter_mut().find(|old| old.block_size == block_size && old.prompt == row.prompt) {
            Some(old) => *old = row,
            None => self.summary.push(row),
        }
    }
}

fn answer(engine: &Engine, text: &str, tokens: usize) -> Result<(Vec<u32>, Summary), Error> {
    let sampling = Sampling { temperature: Some(0.0), ..Sampling::default() };
    let submit =
        |prompt| engine.submit(Request { prompt, max_tokens: Some(tokens), sampling, ..Request::default() });
    let generation = match submit(Prompt::Chat(Conversation::new(vec![Message::new(Role::User, text)]))) {
        Err(Refusal::NoTemplate) => submit(Prompt::Text(text.to_owned())),
        submitted => submitted,
    }?;
    let mut ids = Vec::new();
    for event in generation.events {
        match event {
            Event::Token { id, .. } => ids.push(id),
            Event::Finished(summary) => return Ok((ids, summary)),
            Event::Failed(failure) => return Err(failure.into()),
            _ => {}
        }
    }
    Err(Failure::Stopped.into())
}

/// Calls `on_sample` with the report so far, after each pair.
pub fn run<E: From<Error>>(
    model: &Model,
    compute: &Compute,
    options: &SweepOptions,
    mut on_sample: impl FnMut(&SweepReport) -> Result<(), E>,
) -> Result<SweepReport, E> {
    // No token is shorter than a byte. The rest is for the template.
    let longest =
        options.prompts.iter().map(|(_, text)| text.len()).max().unwrap_or(0) + options.tokens + 1024;
    let context = compute.settings().context.unwrap_or(longest.min(model.trained_context()));
    let compute = compute.with_context(context);
    let start = |speculation| {
        Engine::start(model, &compute, EngineOptions { slots: 1, speculation, ..EngineOptions::default() })
            .map_err(Error::from)
    };
    let drafting = |block| Speculation { mode: options.mode, block };
    // It stays, so that the weights stay on the device.
    let warm = start(drafting(options.blocks.first().copied().flatten()))?;
    if let Some((_, text)) = options.prompts.first() {
        answer(&warm, text, WARM_UP_TOKENS)?;
    }
    let mut report = SweepReport::default();
    for cycle in 0..options.cycles {
        for (&block_size, (name, text)) in
            options.blocks.iter().flat_map(|block| options.prompts.iter().map(move |prompt| (block, prompt)))
        {
            let run = |speculation| {
                let engine =
                    tracing::subscriber::with_default(tracing::subscriber::NoSubscriber::new(), || {
                        start(speculation)
                    })?;
                std::thread::sleep(options.cool_down);
                answer(&engine, text, options.tokens)
            };
            // Each side goes first in turn, so that drift favours neither.
            let mut sides = [Speculation::OFF, drafting(block_size)];
            sides.rotate_left(cycle % 2);
            let mut answers = [run(sides[0])?, run(sides[1])?];
            answers.rotate_left(cycle % 2);
            let [(plain_ids, plain), (ids, fast)] = answers;
            if plain.generated.min(fast.generated) < 2 {
                return Err(Error::AnswerTooShort(name.clone()).into());
            }
            report.add(SweepSample {
                cycle,
                block_size,
                prompt: name.clone(),
                tokens: fast.generated,
                baseline_tps: plain.decode_rate(),
                speculative_tps: fast.decode_rate(),
                drafted: fast.drafted,
                accepted: fast.accepted,
                same_tokens: ids == plain_ids,
            });
            on_sample(&report)?;
        }
    }
    Ok(report)
}
