//! Finds stop strings in text that arrives in parts.
//! Invariant: what is let through is the text before the first stop string to end, however the
//! text was cut, and nothing is held back unless it could still begin one.

use std::sync::Arc;

/// Clones share the strings.
#[derive(Clone)]
pub(crate) struct StopStrings {
    stops: Arc<[String]>,
    held: String,
}

impl StopStrings {
    pub fn new(mut stops: Vec<String>) -> Self {
        stops.retain(|stop| !stop.is_empty());
        Self { stops: stops.into(), held: String::new() }
    }

    /// The text that is now safe to show, and the stop string that ends it, if one does.
    pub fn push(&mut self, text: &str) -> (String, Option<String>) {
        self.held.push_str(text);
        let found = self
            .stops
            .iter()
            .filter_map(|stop| self.held.find(stop.as_str()).map(|at| (at + stop.len(), at, stop)));
        if let Some((_, at, stop)) = found.min() {
            self.held.truncate(at);
            return (std::mem::take(&mut self.held), Some(stop.clone()));
        }
        let could_begin = |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let safe = self.held.char_indices().map(|(at, _)| at).find(could_begin).unwrap_or(self.held.len());
        (self.held.drain(..safe).collect(), None)
    }

    /// The held text, once no more will come.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn any_cutting_gives_the_text_before_the_first_stop(parts in vec("[abé]{0,4}", 0..8), stops in vec("[abé]{2,5}", 0..3)) {
            let whole = parts.concat();
            let mut starts = whole.char_indices().map(|(at, c)| &whole[..at + c.len_utf8()]);
            let before_stop = starts.find_map(|start| stops.iter().filter_map(|stop| start.strip_suffix(stop.as_str())).min());

            let mut finder = StopStrings::new(stops.clone());
            let mut shown = String::new();
            let stopped = parts.iter().any(|part| {
                let (text, stop) = finder.push(part);
                shown += &text;
                assert!(finder.held.is_empty() || stops.iter().any(|stop| stop.starts_with(&finder.held)));
                stop.is_some()
            });
            prop_assert_eq!(stopped, before_stop.is_some());
            prop_assert_eq!(shown + &finder.finish(), before_stop.unwrap_or(&whole));
        }
    }
}
