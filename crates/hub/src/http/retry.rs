//! When a request is tried again, and after how long.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant, SystemTime};

use ureq::http::HeaderMap;

use super::header;
use crate::{Error, Result};

const FIRST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(8);
/// The Hub counts requests in windows of five minutes.
const LONGEST_ASKED_WAIT: Duration = Duration::from_secs(600);
const MOST_ASKED_WAITS: u32 = 8;
/// A shorter wait passes without a word.
const WORTH_A_WARNING: Duration = Duration::from_secs(3);

/// Why one try failed.
pub enum Setback {
    /// A broken connection or a busy server, which may have said how long to wait.
    Passing {
        cause: String,
        asked: Option<Duration>,
    },
    Final(Error),
}

impl Setback {
    pub fn passing(cause: impl ToString) -> Setback {
        Setback::Passing { cause: cause.to_string(), asked: None }
    }
}

impl From<Error> for Setback {
    fn from(error: Error) -> Setback {
        Setback::Final(error)
    }
}

/// The wait in `Retry-After`, as seconds or a date, or in the `RateLimit` that the Hub sends in its place.
pub fn asked_wait(headers: &HeaderMap) -> Option<Duration> {
    let seconds = |text: &str| Duration::try_from_secs_f64(text.trim().parse().ok()?).ok();
    let Some(text) = header(headers, "retry-after") else {
        let fields: Vec<_> = header(headers, "ratelimit")?.split(';').map(str::trim).collect();
        let is_spent = fields.contains(&"r=0");
        return if is_spent {
            fields.iter().find_map(|field| seconds(field.strip_prefix("t=")?))
        } else {
            None
        };
    };
    let date = || httpdate::parse_http_date(text).ok();
    seconds(text).or_else(|| Some(date()?.duration_since(SystemTime::now()).unwrap_or_default()))
}

/// The tries of one request since it last gained anything.
pub struct Retries {
    patience: Duration,
    least: u32,
    since: Instant,
    own_waits: u32,
    asked_waits: u32,
}

impl Retries {
    /// Tries again for as long as `patience`, and at least `least` times.
    pub fn new(patience: Duration, least: u32) -> Retries {
        Retries { patience, least, since: Instant::now(), own_waits: 0, asked_waits: 0 }
    }

    pub fn gained(&mut self) {
        *self = Retries::new(self.patience, self.least);
    }

    pub fn run<T>(
        mut self,
        url: &str,
        mut attempt: impl FnMut(&mut Retries) -> Result<T, Setback>,
    ) -> Result<T> {
        loop {
            let (cause, asked) = match attempt(&mut self) {
                Ok(value) => return Ok(value),
                Err(Setback::Final(error)) => return Err(error),
                Err(Setback::Passing { cause, asked }) => (cause, asked),
            };
            let Some(wait) = self.next_wait(asked) else {
                let note = asked.map(|wait| format!(", and asks for a wait of {} s", wait.as_secs()));
                return Err(Error::network(url, cause + &note.unwrap_or_default()));
            };
            if wait >= WORTH_A_WARNING {
                tracing::warn!("{cause}, so trying again in {} s", wait.as_secs());
            }
            std::thread::sleep(wait);
        }
    }

    fn next_wait(&mut self, asked: Option<Duration>) -> Option<Duration> {
        if let Some(wait) = asked {
            self.asked_waits += 1;
            if wait > LONGEST_ASKED_WAIT || self.asked_waits > MOST_ASKED_WAITS {
                return None;
            }
            // A wait that the server has asked for does not use up the patience.
            let wait = wait.max(FIRST_WAIT);
            self.since += wait;
            return Some(wait);
        }
        // Connections that broke together should not return together.
        let jitter = 1.0 + (RandomState::new().hash_one(0) % 256) as f32 / 1024.0;
        let wait = FIRST_WAIT.saturating_mul(1 << self.own_waits.min(16)).min(LONGEST_WAIT).mul_f32(jitter);
        self.own_waits += 1;
        (self.own_waits <= self.least || self.since.elapsed() + wait <= self.patience).then_some(wait)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_asks_for_a_wait_in_several_ways() {
        let in_a_minute = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(60));
        let asked = |name: &'static str, value: &str| {
            let headers = [(name.parse().unwrap(), value.parse().unwrap())].into_iter().collect();
            asked_wait(&headers).map(|wait| wait.as_secs())
        };
        assert_eq!(asked("retry-after", "7"), Some(7));
        assert!(asked("retry-after", &in_a_minute).is_some_and(|seconds| (30..=60).contains(&seconds)));
        assert_eq!(asked("retry-after", "Sun, 06 Nov 1994 08:49:37 GMT"), Some(0));
        assert_eq!(asked("retry-after", "-1e999"), None);
        assert_eq!(asked("ratelimit", "\"api\";r=0;t=55"), Some(55));
        assert_eq!(asked("ratelimit", "\"api\";r=400;t=55"), None);
    }

    #[test]
    fn waits_double_until_they_would_outlast_the_patience() {
        let mut retries = Retries::new(Duration::ZERO, 3);
        let waits: Vec<_> = std::iter::from_fn(|| retries.next_wait(None)).collect();
        assert!(waits.len() == 3 && waits[0] >= FIRST_WAIT && waits[2] >= 4 * FIRST_WAIT, "{waits:?}");
        assert_eq!(retries.next_wait(Some(LONGEST_ASKED_WAIT)), Some(LONGEST_ASKED_WAIT));
        assert_eq!(retries.next_wait(Some(Duration::MAX)), None);
    }
}
