//! Turns a reply's tokens into its pieces, and finds the stop strings and the end of a single call.

use std::sync::Arc;

use hf2q_text::reply::{self, Parser};
use hf2q_text::{Detokenizer, Tokenizer};

use crate::decode::stop::StopStrings;
use crate::{FinishReason, Piece};

pub(crate) struct ReplyBuilder {
    pub parser: Parser,
    detokenizer: Detokenizer,
    /// The control tokens that are spelled out: those that the parser must see, or all.
    spoken: Arc<[u32]>,
    stops: StopStrings,
    shows_stop: bool,
    has_called: bool,
}

impl ReplyBuilder {
    pub fn new(
        parser: Parser,
        detokenizer: Detokenizer,
        spoken: Arc<[u32]>,
        stops: StopStrings,
        shows_stop: bool,
    ) -> Self {
        Self { parser, detokenizer, spoken, stops, shows_stop, has_called: false }
    }

    /// What a token lets through, and why the reply ends there. `ending` is a reason that is already known.
    pub fn push(
        &mut self,
        tokenizer: &Tokenizer,
        id: Option<u32>,
        ending: Option<FinishReason>,
    ) -> (Vec<Piece>, Option<FinishReason>) {
        let mut parsed = Vec::new();
        if let Some(id) = id {
            let bytes = if self.spoken.contains(&id) { tokenizer.spelling(id) } else { tokenizer.bytes(id) };
            self.parser.push(&self.detokenizer.push_bytes(bytes), &mut parsed);
        }
        if let Some(ending) = &ending {
            self.parser.push(&self.detokenizer.finish(), &mut parsed);
            self.parser.finish(ending.is_whole(), &mut parsed);
        }
        let mut pieces = Vec::new();
        for piece in parsed {
            if let Piece::Text(text) = piece {
                let (text, stop) = self.stops.push(&text);
                reply::join(&mut pieces, Piece::Text(text));
                if let Some(stop) = stop {
                    if self.shows_stop {
                        reply::join(&mut pieces, Piece::Text(stop.clone()));
                    }
                    return (pieces, Some(FinishReason::Stop(stop)));
                }
                continue;
            }
            let ends_call = piece == Piece::CallEnd;
            reply::join(&mut pieces, Piece::Text(self.stops.finish()));
            pieces.push(piece);
            self.has_called |= ends_call;
            if ends_call && self.parser.form().single_call {
                return (pieces, Some(FinishReason::Calls));
            }
        }
        if ending.is_some() {
            reply::join(&mut pieces, Piece::Text(self.stops.finish()));
        }
        if self.has_called && ending == Some(FinishReason::End) {
            return (pieces, Some(FinishReason::Calls));
        }
        (pieces, ending)
    }
}
