//! How far a prompt's prefill is, as llama.cpp's server reports it for `return_progress`.

use std::time::Instant;

use hf2q_engine::Event;
use serde_json::{Value, json};

pub(crate) struct PromptProgress {
    total: usize,
    cached: usize,
    started: Instant,
}

impl PromptProgress {
    pub fn new(total: usize) -> Self {
        Self { total, cached: 0, started: Instant::now() }
    }

    /// The value of `prompt_progress`, if the event changes it.
    pub fn after(&mut self, event: &Event) -> Option<Value> {
        let processed = match *event {
            Event::Started { cached } => {
                self.cached = cached;
                self.started = Instant::now();
                cached
            }
            Event::Progress { computed, .. } => computed,
            _ => return None,
        };
        let millis = self.started.elapsed().as_millis() as u64;
        Some(json!({"total": self.total, "cache": self.cached, "processed": processed, "time_ms": millis}))
    }
}
