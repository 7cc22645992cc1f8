//! A request's sampling settings, their ranges, and the defaults behind them.

use std::hash::{BuildHasher, RandomState};

use hf2q_formats::gguf::{Metadata, Value};

/// For a model that recommends nothing. At 1, a small model often draws from its long tail.
const FALLBACK_TEMPERATURE: f32 = 0.7;

/// What a request asks for. An absent value follows the model's recommendation.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sampling {
    /// Zero takes the likeliest token.
    pub temperature: Option<f32>,
    /// Zero keeps every token.
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    /// Divides the logit of each token in the prompt or the output, or multiplies a negative one.
    pub repetition_penalty: Option<f32>,
    /// Taken from the logit of each token in the output.
    pub presence_penalty: Option<f32>,
    /// Taken from a token's logit for each time that it is in the output.
    pub frequency_penalty: Option<f32>,
    pub seed: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("`{name}` is {value}, but must be {range}")]
pub struct OutOfRange {
    pub name: &'static str,
    pub value: f32,
    pub range: &'static str,
}

/// Every setting decided, and in range.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Resolved {
    pub temperature: f32,
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub seed: u64,
}

impl Resolved {
    pub fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }
}

impl Sampling {
    /// The model's recommendation. A value that is out of range counts as absent.
    pub(crate) fn from_metadata(metadata: &Metadata) -> Self {
        let get = |name: &str| metadata.get(&format!("general.sampling.{name}"));
        let number = |name: &str| get(name).and_then(Value::as_f64).map(|value| value as f32);
        let mut model = Self {
            temperature: number("temp"),
            top_k: get("top_k").and_then(Value::as_u64).map(|k| k as usize),
            top_p: number("top_p"),
            min_p: number("min_p"),
            repetition_penalty: number("penalty_repeat"),
            ..Self::default()
        };
        for (_, value, _, allowed) in model.ranges() {
            value.take_if(|value| !allowed(*value));
        }
        if model == Self::default() {
            model.temperature = Some(FALLBACK_TEMPERATURE);
        }
        model
    }

    fn ranges(&mut self) -> [Range<'_>; 6] {
        let share: fn(f32) -> bool = |x| (0.0..=1.0).contains(&x);
        let penalty: fn(f32) -> bool = |x| (-2.0..=2.0).contains(&x);
        [
            ("temperature", &mut self.temperature, "from 0 to 100", |x| (0.0..=100.0).contains(&x)),
            ("top_p", &mut self.top_p, "from 0 to 1", share),
            ("min_p", &mut self.min_p, "from 0 to 1", share),
            ("repetition_penalty", &mut self.repetition_penalty, "from 0.01 to 100", |x| {
                (0.01..=100.0).contains(&x)
            }),
            ("presence_penalty", &mut self.presence_penalty, "from -2 to 2", penalty),
            ("frequency_penalty", &mut self.frequency_penalty, "from -2 to 2", penalty),
        ]
    }

    pub fn check(mut self) -> Result<(), OutOfRange> {
        self.ranges().into_iter().try_for_each(|(name, value, range, allowed)| match *value {
            Some(value) if !allowed(value) => Err(OutOfRange { name, value, range }),
            _ => Ok(()),
        })
    }

    /// Takes from `other` each value that it lacks.
    pub(crate) fn or(self, other: Self) -> Self {
        Self {
            temperature: self.temperature.or(other.temperature),
            top_k: self.top_k.or(other.top_k),
            top_p: self.top_p.or(other.top_p),
            min_p: self.min_p.or(other.min_p),
            repetition_penalty: self.repetition_penalty.or(other.repetition_penalty),
            presence_penalty: self.presence_penalty.or(other.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(other.frequency_penalty),
            seed: self.seed.or(other.seed),
        }
    }

    pub(crate) fn resolve(self, model: &Self) -> Result<Resolved, OutOfRange> {
        self.check()?;
        let chosen = self.or(*model);
        Ok(Resolved {
            temperature: chosen.temperature.unwrap_or(1.0),
            top_k: chosen.top_k.unwrap_or(0),
            top_p: chosen.top_p.unwrap_or(1.0),
            min_p: chosen.min_p.unwrap_or(0.0),
            repetition_penalty: chosen.repetition_penalty.unwrap_or(1.0),
            presence_penalty: chosen.presence_penalty.unwrap_or(0.0),
            frequency_penalty: chosen.frequency_penalty.unwrap_or(0.0),
            seed: chosen.seed.unwrap_or_else(|| RandomState::new().hash_one(())),
        })
    }
}

/// A setting's name and value, and its range in words and as a test.
type Range<'a> = (&'static str, &'a mut Option<f32>, &'static str, fn(f32) -> bool);
