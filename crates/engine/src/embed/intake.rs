//! Checks a request and turns it into token rows, on the caller's thread.

use std::num::NonZeroUsize;

use hf2q_text::Tokenizer;

use super::{Fault, Input, MAX_INPUTS, Passage};

pub(super) struct Intake {
    pub tokenizer: Tokenizer,
    pub context: usize,
    /// Whether the model has a token type for the second text of a pair.
    pub marks_second: bool,
}

/// Cuts the longer of two lengths first, as transformers does.
fn share(room: usize, first: usize, second: usize) -> (usize, usize) {
    let shorter = first.min(second).min(room / 2);
    let longer = first.max(second).min(room - shorter);
    if first > second { (longer, shorter) } else { (shorter, longer) }
}

impl Intake {
    pub fn passages(
        &self,
        passages: Vec<Passage>,
        truncate: Option<NonZeroUsize>,
    ) -> Result<Vec<Input>, Fault> {
        let (first, last) = (self.tokenizer.bos_to_add(), self.tokenizer.eos_to_add());
        each(passages, |index, passage| {
            let (mut body, first, last) = match passage {
                Passage::Text(text) => (self.encode(&text)?, first, last),
                Passage::Tokens(ids) => (ids, None, None),
            };
            let vocabulary = self.tokenizer.vocab_size();
            if let Some(&id) = body.iter().find(|&&id| id as usize >= vocabulary) {
                return Err(Fault::UnknownToken { index, id, vocabulary });
            }
            body.truncate(self.room(index, body.len(), first.iter().chain(&last).count(), truncate)?);
            Ok(Input { tokens: first.into_iter().chain(body).chain(last).collect(), second: None })
        })
    }

    pub fn pairs(
        &self,
        query: &str,
        documents: Vec<String>,
        truncate: Option<NonZeroUsize>,
    ) -> Result<Vec<Input>, Fault> {
        let (first, last) = (self.tokenizer.bos_to_add(), self.tokenizer.eos_to_add());
        let (query, own) = (self.encode(query)?, first.iter().chain(&last).chain(&last).count());
        each(documents, |index, document| {
            let document = self.encode(&document)?;
            let room = self.room(index, query.len() + document.len(), own, truncate)?;
            let kept = share(room, query.len(), document.len());
            let mut tokens: Vec<u32> = first.iter().chain(&query[..kept.0]).chain(&last).copied().collect();
            let second = Some(tokens.len()).filter(|_| self.marks_second);
            tokens.extend(document[..kept.1].iter().chain(&last));
            Ok(Input { tokens, second })
        })
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>, Fault> {
        self.tokenizer.encode_bare(text).map_err(|error| Fault::Tokenize(error.to_string()))
    }

    /// How many tokens of text may stand beside the model's `own`.
    fn room(
        &self,
        index: usize,
        text: usize,
        own: usize,
        truncate: Option<NonZeroUsize>,
    ) -> Result<usize, Fault> {
        let (tokens, context) = (text + own, self.context);
        let most = match truncate {
            _ if tokens == 0 => return Err(Fault::Empty { index }),
            None if tokens > context => return Err(Fault::TooLong { index, tokens, context }),
            None => return Ok(context - own),
            Some(most) => most.get().min(context),
        };
        if most > own { Ok(most - own) } else { Err(Fault::NoRoom(most)) }
    }
}

fn each<T>(items: Vec<T>, input: impl Fn(usize, T) -> Result<Input, Fault>) -> Result<Vec<Input>, Fault> {
    if !(1..=MAX_INPUTS).contains(&items.len()) {
        return Err(Fault::Count(items.len()));
    }
    items.into_iter().enumerate().map(|(index, item)| input(index, item)).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_longer_text_of_a_pair_is_cut_first() {
        let cases =
            [((3, 4), (3, 4)), ((3, 40), (3, 6)), ((40, 3), (6, 3)), ((20, 20), (4, 5)), ((21, 20), (5, 4))];
        for ((first, second), kept) in cases {
            assert_eq!(super::share(9, first, second), kept);
        }
    }
}
