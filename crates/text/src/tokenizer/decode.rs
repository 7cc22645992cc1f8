//! Turns tokens back into text as they arrive.
//! Invariant: the parts joined equal the lossy UTF-8 reading of all the bytes, wherever tokens end.

use super::Tokenizer;

/// Holds the bytes of a character that its next token will complete.
#[derive(Debug, Default)]
pub struct Detokenizer {
    pending: Vec<u8>,
    drop_space: bool,
}

impl Detokenizer {
    /// For tokens that start a text, such as a reply, where `default` is for tokens that continue
    /// one. SentencePiece puts a space before a text, and this takes it off again.
    pub fn for_new_text(tokenizer: &Tokenizer) -> Self {
        Self { pending: Vec::new(), drop_space: tokenizer.words.prefixes_space() }
    }

    /// The text that this token completes. A control token has none.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> String {
        self.push_bytes(tokenizer.bytes(id))
    }

    pub fn push_bytes(&mut self, mut bytes: &[u8]) -> String {
        if !bytes.is_empty() && std::mem::take(&mut self.drop_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.pending.extend(bytes);
        let last = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let unfinished = str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        let ready = self.pending.len() - if unfinished { last.len() } else { 0 };
        String::from_utf8_lossy(self.pending.drain(..ready).as_slice()).into_owned()
    }

    /// A replacement character if the tokens ended inside a character.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.pending)).into_owned()
    }
}
