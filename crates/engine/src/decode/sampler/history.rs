//! The earlier tokens that the penalties count.

use std::collections::{HashMap, VecDeque};

#[derive(Clone, Default)]
pub(super) struct History {
    counts: HashMap<u32, u32>,
    window: Option<usize>,
    /// The tokens that are counted, if there is a window.
    latest: VecDeque<u32>,
}

impl History {
    /// As in transformers: every token is kept, and one that is only in the prompt has a count of zero.
    pub fn after(prompt: &[u32]) -> Self {
        Self { counts: prompt.iter().map(|&token| (token, 0)).collect(), ..Self::default() }
    }

    /// As in llama.cpp: the last `window` tokens count, whether of the prompt or of the output.
    pub fn of_latest(window: usize, prompt: &[u32]) -> Self {
        let mut history = Self { window: Some(window), ..Self::default() };
        for &token in &prompt[prompt.len().saturating_sub(window)..] {
            history.push(token);
        }
        history
    }

    pub fn counts(&self) -> &HashMap<u32, u32> {
        &self.counts
    }

    pub fn push(&mut self, token: u32) {
        *self.counts.entry(token).or_default() += 1;
        let Some(window) = self.window else { return };
        self.latest.push_back(token);
        if self.latest.len() > window
            && let Some(oldest) = self.latest.pop_front()
            && let Some(count) = self.counts.remove(&oldest)
            && count > 1
        {
            self.counts.insert(oldest, count - 1);
        }
    }
}
