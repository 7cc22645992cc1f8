//! Checks a request and turns it into token rows, on the caller's thread.

use std::num::NonZeroUsize;

use hf2q_text::Tokenizer;

use super::framing::{Framed, Framing};
use super::{EmbedError, Input, MAX_INPUTS, Passage};

pub(super) struct EmbedIntake {
    pub tokenizer: Tokenizer,
    pub framing: Framing,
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

impl EmbedIntake {
    pub fn passages(
        &self,
        passages: Vec<Passage>,
        truncate: Option<NonZeroUsize>,
    ) -> Result<Vec<Input>, EmbedError> {
        each(passages, |index, passage| {
            let (Framed { opening, body, closing }, unpooled) = match passage {
                Passage::Text(text) => (self.frame(&text)?, self.framing.unpooled),
                Passage::Tokens(ids) => {
                    (Framed::plain(&self.tokenizer, self.body_of(index, &ids)?.to_vec()), 0)
                }
            };
            let room = self.room(index, body.len(), opening.len() + closing.len(), truncate)?;
            Ok(Input { tokens: [&opening, self.cut(&body, room), &closing].concat(), second: None, unpooled })
        })
    }

    pub fn pairs(
        &self,
        query: &str,
        documents: Vec<String>,
        truncate: Option<NonZeroUsize>,
    ) -> Result<Vec<Input>, EmbedError> {
        if let Some([before, between, after]) = &self.framing.pair {
            let closing = self.encode(after)?;
            return each(documents, |index, document| {
                let mut tokens = self.encode(&[before, query, between, &document].concat())?;
                tokens.truncate(self.room(index, tokens.len(), closing.len(), truncate)?);
                tokens.extend(&closing);
                Ok(Input { tokens, ..Input::default() })
            });
        }
        let first = self.tokenizer.bos_to_add();
        let last = self.tokenizer.eos_to_add();
        let between: Vec<u32> = last.into_iter().chain(self.tokenizer.separator_to_add()).collect();
        let own = first.iter().chain(&between).chain(&last).count();
        let query = self.frame(query)?.body;
        each(documents, |index, document| {
            let document = self.encode(&document)?;
            let room = self.room(index, query.len() + document.len(), own, truncate)?;
            let kept = share(room, query.len(), document.len());
            let mut tokens: Vec<u32> =
                first.iter().chain(self.cut(&query, kept.0)).chain(&between).copied().collect();
            let second = self.marks_second.then_some(tokens.len());
            tokens.extend(self.cut(&document, kept.1).iter().chain(&last));
            Ok(Input { tokens, second, unpooled: 0 })
        })
    }

    /// The ids between the model's own opening and closing tokens. Ids without those were made by another
    /// tokenizer, as LangChain's are unless it is told otherwise, and would give a meaningless vector.
    fn body_of<'i>(&self, index: usize, ids: &'i [u32]) -> Result<&'i [u32], EmbedError> {
        if ids.is_empty() {
            return Err(EmbedError::Empty { index });
        }
        let vocabulary = self.tokenizer.vocab_size();
        if let Some(&id) = ids.iter().find(|&&id| id as usize >= vocabulary) {
            return Err(EmbedError::UnknownToken { index, id, vocabulary });
        }
        let mut body = ids;
        if let Some(id) = self.tokenizer.bos_to_add() {
            body = body.strip_prefix(&[id]).ok_or(EmbedError::ForeignTokens { index, edge: "start", id })?;
        }
        if let Some(id) = self.tokenizer.eos_to_add() {
            body = body.strip_suffix(&[id]).ok_or(EmbedError::ForeignTokens { index, edge: "end", id })?;
        }
        Ok(body)
    }

    /// At most `most` of a text's tokens, from the side that the model's tokenizer keeps.
    fn cut<'i>(&self, tokens: &'i [u32], most: usize) -> &'i [u32] {
        let excess = tokens.len().saturating_sub(most);
        if self.tokenizer.truncates_left() { &tokens[excess..] } else { &tokens[..tokens.len() - excess] }
    }

    fn frame(&self, text: &str) -> Result<Framed, EmbedError> {
        self.framing.frame(&self.tokenizer, text).map_err(|error| EmbedError::Tokenize(error.to_string()))
    }

    fn encode(&self, text: &str) -> Result<Vec<u32>, EmbedError> {
        self.tokenizer.encode_bare(text).map_err(|error| EmbedError::Tokenize(error.to_string()))
    }

    /// How many tokens of text may stand beside the model's `own`.
    fn room(
        &self,
        index: usize,
        text: usize,
        own: usize,
        truncate: Option<NonZeroUsize>,
    ) -> Result<usize, EmbedError> {
        let tokens = text + own;
        let context = self.context;
        let most = match truncate {
            _ if tokens == 0 => return Err(EmbedError::Empty { index }),
            None if tokens > context => return Err(EmbedError::TooLong { index, tokens, context }),
            None => return Ok(context - own),
            Some(most) => most.get().min(context),
        };
        if most > own { Ok(most - own) } else { Err(EmbedError::NoRoom(most)) }
    }
}

fn each<T>(
    items: Vec<T>,
    input: impl Fn(usize, T) -> Result<Input, EmbedError>,
) -> Result<Vec<Input>, EmbedError> {
    if !(1..=MAX_INPUTS).contains(&items.len()) {
        return Err(EmbedError::Count(items.len()));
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
