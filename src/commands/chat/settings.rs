//! What `/set` changes.

use std::num::NonZeroUsize;
use std::str::FromStr;

use hf2q_engine::Request;
use serde_json::{Map, Value};

use crate::failure::CommandError;

const NAMES: &str = "temperature, top-k, top-p, min-p, repetition-penalty, presence-penalty, frequency-penalty, max-tokens and seed";

/// The command line's settings, and those of `/set`, which win.
pub struct ChatSettings {
    pub flagged: Request,
    /// Each name as a request spells it, and its value as it was typed.
    chosen: Vec<(String, String)>,
}

fn number<T: FromStr>(name: &str, value: &str, wanted: &str) -> Result<Option<T>, CommandError> {
    value
        .parse()
        .map(Some)
        .map_err(|_| CommandError::new(format!("{name} is `{value}`, but must be {wanted}")))
}

/// -1 is no limit, or a random seed.
fn whole<T: FromStr>(name: &str, value: &str) -> Result<Option<T>, CommandError> {
    if value == "-1" { Ok(None) } else { number(name, value, "a whole number, or -1 for none") }
}

fn apply(request: &mut Request, name: &str, value: &str) -> Result<(), CommandError> {
    let sampling = &mut request.sampling;
    let real = || number(name, value, "a number");
    match name {
        "temperature" => sampling.temperature = real()?,
        "top_k" => sampling.top_k = whole(name, value)?.or(Some(0)),
        "top_p" => sampling.top_p = real()?,
        "min_p" => sampling.min_p = real()?,
        "repetition_penalty" => sampling.repetition_penalty = real()?,
        "presence_penalty" => sampling.presence_penalty = real()?,
        "frequency_penalty" => sampling.frequency_penalty = real()?,
        "seed" => sampling.seed = whole(name, value)?,
        "max_tokens" => request.max_tokens = whole(name, value)?.map(NonZeroUsize::get),
        _ => return Err(CommandError::new(format!("{name} is not a setting. There are {NAMES}"))),
    }
    request.sampling.check().map_err(CommandError::new)
}

impl ChatSettings {
    pub fn new(flagged: Request) -> Self {
        Self { flagged, chosen: Vec::new() }
    }

    /// No value takes back an earlier one. Names may be a flag's, a request's or Ollama's.
    pub fn set(&mut self, name: &str, value: Option<&str>) -> Result<(), CommandError> {
        let name = name.trim_start_matches('-').to_ascii_lowercase().replace('-', "_");
        let name = match name.as_str() {
            "temp" => "temperature",
            "repeat_penalty" => "repetition_penalty",
            "num_predict" => "max_tokens",
            name => name,
        };
        apply(&mut Request::default(), name, value.unwrap_or("1"))?;
        self.chosen.retain(|(other, _)| other != name);
        self.chosen.extend(value.map(|value| (name.to_owned(), value.to_owned())));
        Ok(())
    }

    /// With everything but its prompt and its images.
    pub fn request(&self) -> Request {
        let mut request = self.flagged.clone();
        for (name, value) in &self.chosen {
            apply(&mut request, name, value).expect("it was checked when it was set");
        }
        request
    }

    /// Those that are not left to the model.
    pub fn values(&self) -> Map<String, Value> {
        let Request { sampling, max_tokens, .. } = self.request();
        // By way of its digits, so that 0.3 does not become 0.30000001192092896.
        let real = |value: Option<f32>| value.and_then(|value| value.to_string().parse().ok());
        let values = [
            ("temperature", real(sampling.temperature)),
            ("top_k", sampling.top_k.map(Value::from)),
            ("top_p", real(sampling.top_p)),
            ("min_p", real(sampling.min_p)),
            ("repetition_penalty", real(sampling.repetition_penalty)),
            ("presence_penalty", real(sampling.presence_penalty)),
            ("frequency_penalty", real(sampling.frequency_penalty)),
            ("max_tokens", max_tokens.map(Value::from)),
            ("seed", sampling.seed.map(Value::from)),
        ];
        values.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
    }

    pub fn describe(&self) -> String {
        let lines: String = self
            .values()
            .iter()
            .map(|(name, value)| format!("{} {value}\n", name.replace('_', "-")))
            .collect();
        format!("{lines}What is not set follows the model. You can set {NAMES}.")
    }
}
