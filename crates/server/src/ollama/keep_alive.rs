//! How long a model stays loaded, as Ollama's clients write it.

use std::time::Duration;

use hf2q_library::KeepAlive;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::error::ApiError;

/// Go sends its longest duration, 292 years, to mean for ever.
const FOR_EVER_SECONDS: f64 = 100.0 * 365.0 * 86400.0;

/// Seconds, or a duration such as `1h30m`. Zero unloads the model, and less keeps it for ever.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected seconds, or a duration such as \"5m\"")]
pub(super) enum KeepAliveField {
    Seconds(f64),
    Spelled(String),
}

impl KeepAliveField {
    pub fn read(&self) -> Result<KeepAlive, ApiError> {
        let seconds = match self {
            Self::Seconds(seconds) => Some(*seconds),
            Self::Spelled(text) => seconds_in(text.trim()),
        };
        let invalid = || ApiError::invalid("keep_alive", "expected seconds, or a duration such as \"5m\"");
        let seconds = seconds.filter(|seconds| seconds.is_finite()).ok_or_else(invalid)?;
        Ok(if (0.0..FOR_EVER_SECONDS).contains(&seconds) {
            KeepAlive::For(Duration::from_secs_f64(seconds))
        } else {
            KeepAlive::Forever
        })
    }
}

/// Reads Go's form, in which every part may have a fraction. A number alone is seconds.
fn seconds_in(text: &str) -> Option<f64> {
    if let Ok(seconds) = text.parse() {
        return Some(seconds);
    }
    let sign = if text.starts_with('-') { -1.0 } else { 1.0 };
    let mut rest = text.strip_prefix(['-', '+']).unwrap_or(text);
    let mut total = 0.0;
    loop {
        let (number, after) = rest.split_at(rest.find(char::is_alphabetic)?);
        let (unit, after) = after.split_at(after.find(|c: char| !c.is_alphabetic()).unwrap_or(after.len()));
        let scale = match unit {
            "h" => 3600.0,
            "m" => 60.0,
            "s" => 1.0,
            "ms" => 1e-3,
            "us" | "µs" | "μs" => 1e-6,
            "ns" => 1e-9,
            _ => return None,
        };
        if number.starts_with(['-', '+']) {
            return None;
        }
        total += number.parse::<f64>().ok()? * scale;
        if after.is_empty() {
            return Some(sign * total);
        }
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_go_reads_them() {
        let read = |text: &str| KeepAliveField::Spelled(text.to_owned()).read().ok();
        let lasting =
            [("0", 0), ("0s", 0), ("90", 90_000), ("1.5h", 5_400_000), ("1m30s", 90_000), ("20ms", 20)];
        for (text, millis) in lasting {
            assert!(read(text) == Some(KeepAlive::For(Duration::from_millis(millis))), "{text}");
        }
        for text in ["-1", "-1m", "2562047h47m16.854775807s", "1e300"] {
            assert!(read(text) == Some(KeepAlive::Forever), "{text}");
        }
        for text in ["", "m", "5d", "1h30", "1h-5m", "NaN", "inf", "soon"] {
            assert!(read(text).is_none(), "{text}");
        }
    }
}
