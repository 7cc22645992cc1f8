//! Drafts with a smaller model that has the same tokens, and a state of its own.

use std::iter::zip;

use hf2q_state::{Sequence, common_length};
use hf2q_text::Tokenizer;

use super::MAX_BLOCK;
use super::drafter::{Drafter, Effort, Offer, Stream};
use crate::decode::sampler::Scratch;
use crate::{Error, Feed, Runner, STEP_ROWS};

pub(super) struct SmallModel {
    runner: Runner,
    /// At most one for each slot. One whose request has ended waits for that conversation's next turn.
    readers: Vec<Reader>,
    slots: usize,
}

struct Reader {
    owner: Option<u64>,
    /// What its sequence has read, and then what it is about to.
    tokens: Vec<u32>,
    sequence: Sequence,
}

/// Ids that both models use must mean the same bytes. Either may have more, or pad its vocabulary.
pub(super) fn check_tokens(model: &Tokenizer, draft: &Tokenizer) -> Result<(), Error> {
    let differs = |&id: &u32| {
        model.spelling(id) != draft.spelling(id)
            && [model, draft].iter().all(|own| !own.unused_ids().contains(&id))
    };
    let shown = |tokenizer: &Tokenizer, id| String::from_utf8_lossy(tokenizer.spelling(id)).into_owned();
    match (0..model.vocab_size().min(draft.vocab_size()) as u32).find(differs) {
        Some(id) => Err(Error::DraftTokens { id, model: shown(model, id), draft: shown(draft, id) }),
        None => Ok(()),
    }
}

impl SmallModel {
    pub fn new(runner: Runner, slots: usize) -> Self {
        Self { runner, readers: Vec::new(), slots }
    }

    /// The request's own reader, or else the idle one that has most of its tokens, with how many that has.
    fn nearest(&self, number: u64, tokens: &[u32]) -> Option<(usize, usize)> {
        let own = self.readers.iter().position(|reader| reader.owner == Some(number));
        let idle = (0..self.readers.len())
            .filter(|&nth| own.map_or(self.readers[nth].owner.is_none(), |own| nth == own));
        let shared = |nth: usize| {
            common_length(&self.readers[nth].tokens, tokens).min(self.readers[nth].sequence.len())
        };
        idle.map(|nth| (shared(nth), nth)).max()
    }

    /// Readies the request's reader for `tokens`, of which it leaves from 1 to `unread` for the next step.
    fn catch_up(&mut self, number: u64, tokens: &[u32], unread: usize) -> Result<usize, Error> {
        let is_worth = |&(shared, nth): &(usize, usize)| {
            let reader = &self.readers[nth];
            reader.owner.is_some() || self.readers.len() >= self.slots || 2 * shared >= reader.tokens.len()
        };
        let (shared, nth) = self.nearest(number, tokens).filter(is_worth).unwrap_or((0, self.readers.len()));
        if nth == self.readers.len() {
            self.readers.push(Reader {
                owner: None,
                tokens: Vec::new(),
                sequence: self.runner.pool().sequence(),
            });
        }
        let (reader, vocabulary) = (&mut self.readers[nth], self.runner.vocab_size() as u32);
        reader.owner = Some(number);
        reader.sequence.truncate(shared.min(tokens.len() - 1));
        reader.tokens.truncate(reader.sequence.len());
        reader.tokens.extend(&tokens[reader.sequence.len()..]);
        while let first = reader.sequence.len()
            && tokens.len() - first > unread
        {
            let chunk = known(
                &tokens[first..tokens.len() - 1][..STEP_ROWS.min(tokens.len() - 1 - first)],
                vocabulary,
            );
            self.runner.step(&mut [Feed { sequence: &mut reader.sequence, tokens: &chunk, outputs: 0 }])?;
        }
        Ok(nth)
    }

    fn chain(
        &mut self,
        streams: &mut [&mut Stream],
        may_doubt: bool,
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        let (first, vocabulary, mut going) = (streams[0].job, self.runner.vocab_size() as u32, Vec::new());
        for stream in streams {
            going.push((self.catch_up(stream.number, &stream.job.tokens, MAX_BLOCK + 1)?, stream));
        }
        going.sort_by_key(|(nth, _)| *nth);
        while !going.is_empty() {
            let is_going = |nth: usize| going.iter().any(|(own, _)| *own == nth);
            let mut readers: Vec<_> = self
                .readers
                .iter_mut()
                .enumerate()
                .filter(|(nth, _)| is_going(*nth))
                .map(|(_, reader)| reader)
                .collect();
            let unread: Vec<_> = readers
                .iter()
                .map(|reader| known(&reader.tokens[reader.sequence.len()..], vocabulary))
                .collect();
            let mut feeds: Vec<_> = zip(&mut readers, &unread)
                .map(|(reader, tokens)| Feed { sequence: &mut reader.sequence, tokens, outputs: 1 })
                .collect();
            let draws: Vec<_> =
                going.iter().map(|(_, stream)| stream.job.draw(stream.drafts.len())).collect();
            let (plan, batch) = self.runner.prepare(&mut feeds)?;
            let mut rows = zip(readers, plan.run_drawing(batch, first.draws(&draws))?);
            going.retain_mut(|(_, stream)| {
                let Some((reader, outcome)) = rows.next() else { return false };
                reader.sequence.commit(reader.tokens.len() - reader.sequence.len());
                if stream.drafts.is_empty() {
                    reader.sequence.mark();
                }
                let goes_on = stream.guess(outcome, may_doubt, scratch);
                reader.tokens.push(stream.last());
                goes_on
            });
        }
        Ok(())
    }

    /// Its pool is small, so after a fault it starts afresh.
    fn or_clear(&mut self, outcome: Result<(), Error>) -> Result<(), Error> {
        outcome.inspect_err(|_| self.readers.clear())
    }
}

/// Any token will do in place of one that only the target has.
fn known(tokens: &[u32], vocabulary: u32) -> Vec<u32> {
    tokens.iter().map(|&token| if token < vocabulary { token } else { 0 }).collect()
}

impl Drafter for SmallModel {
    fn effort(&self) -> Effort {
        Effort::Chain
    }

    fn offer(&self, stream: &Stream) -> Offer {
        let tokens = &stream.job.tokens;
        let shared = self.nearest(stream.number, tokens).map_or(0, |(shared, _)| shared);
        Offer {
            most: stream.room.min(self.runner.context().saturating_sub(tokens.len())),
            backlog: tokens.len() - shared,
        }
    }

    fn draft(
        &mut self,
        streams: &mut [&mut Stream],
        may_doubt: bool,
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        let outcome = self.chain(streams, may_doubt, scratch);
        self.or_clear(outcome)
    }

    fn follow(&mut self, number: u64, tokens: &[u32]) -> Result<usize, Error> {
        // After a hit in the model's cache it may be far behind, and other streams wait for it.
        let shared = self.nearest(number, tokens).map_or(0, |(shared, _)| shared);
        let tokens = &tokens[..tokens.len().min(self.runner.context()).min(shared + 2 * STEP_ROWS)];
        let outcome = if tokens.len() > shared { self.catch_up(number, tokens, 1).map(drop) } else { Ok(()) };
        self.or_clear(outcome).map(|()| tokens.len().saturating_sub(shared))
    }

    fn retain(&mut self, numbers: &[u64]) {
        self.readers
            .iter_mut()
            .for_each(|reader| reader.owner = reader.owner.filter(|owner| numbers.contains(owner)));
    }
}
