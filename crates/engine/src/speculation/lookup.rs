//! Drafts what followed the text's last tokens where they stood before: at the longest match, and of those the latest.
//! A scan of 100,000 tokens takes a small part of a step, so there is no index to keep.

use super::drafter::{DecodingRequest, DraftEffort, Drafter, Offer};
use crate::Error;
use crate::decode::sampler::SamplerScratch;

/// A longer match says no more.
const LONGEST: usize = 32;
/// Tokens are scanned this many at a time, so that the search compiles to vector code.
const BLOCK: usize = 32;

pub(crate) struct Lookup;

/// The length of the best match, and where what followed it starts.
fn find(tokens: &[u32]) -> Option<(usize, usize)> {
    let (&last, earlier) = tokens.split_last()?;
    let mut best = None;
    for (nth, block) in earlier.chunks(BLOCK).enumerate().rev() {
        if !block.iter().fold(false, |any, &token| any | (token == last)) {
            continue;
        }
        for end in (nth * BLOCK + 1..=nth * BLOCK + block.len()).rev() {
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
            let length = pairs.take(LONGEST).take_while(|(a, b)| a == b).count();
            if length == LONGEST {
                return Some((length, end));
            } else if length > best.map_or(0, |(length, _)| length) {
                best = Some((length, end));
            }
        }
    }
    best
}

impl Drafter for Lookup {
    fn effort(&self) -> DraftEffort {
        DraftEffort::Free
    }

    fn offer(&self, request: &DecodingRequest) -> Offer {
        Offer { most: request.room, backlog: 0 }
    }

    fn run(&self, request: &DecodingRequest) -> usize {
        find(&request.job.tokens).map_or(0, |(length, _)| length)
    }

    fn draft(
        &mut self,
        requests: &mut [&mut DecodingRequest],
        _: bool,
        _: &mut SamplerScratch,
    ) -> Result<(), Error> {
        for DecodingRequest { job, room, drafts, .. } in requests {
            // A match that reaches the end of the text is a loop, and goes round again.
            let followed = find(&job.tokens).map_or(&[][..], |(_, start)| &job.tokens[start..]);
            drafts.extend(followed.iter().cycle().take(*room));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

        #[test]
        fn the_longest_match_wins_and_then_the_latest(part in prop::collection::vec(0..4u32, 0..90), cut in 0..90usize) {
            let tokens = [&part[..], &[9], &part[..cut.min(part.len())]].concat();
            let length = |end: usize| (1..=end.min(LONGEST)).take_while(|back| tokens[end - back] == tokens[tokens.len() - back]).count();
            let wanted = (1..tokens.len()).map(|end| (length(end), end)).max().filter(|(length, _)| *length > 0);
            prop_assert_eq!(find(&tokens), wanted);
        }
    }
}
