//! Decides which tokens a reply may take next: by its grammar, and by its budget for reasoning.
//! Invariant: a grammar sees the answer and nothing else. Reasoning is free, but must end before the turn does.

use std::collections::VecDeque;

use hf2q_text::reply::{Form, Opening, Parser};
use hf2q_text::{Guide, TokenSet, Tokenizer};

use crate::Failure;

#[derive(Clone, Copy, PartialEq)]
enum ReplyPhase {
    /// The first token says whether the model reasons.
    Undecided,
    Reasoning,
    Answer,
}

#[derive(Clone)]
pub(crate) struct TokenConstraint {
    phase: ReplyPhase,
    guide: Option<Guide>,
    /// For the next token, once it is prepared.
    mask: Option<Result<TokenSet, Failure>>,
    forced: VecDeque<u32>,
    budget: Option<usize>,
    pub reasoned: usize,
    opens_reasoning: Option<u32>,
    ends_reasoning: Vec<u32>,
    /// What follows the end of reasoning, which a grammar would not allow.
    gap: Vec<u32>,
    /// The token that opens a call, where none is wanted.
    forbidden: Option<u32>,
}

fn failure(error: hf2q_text::Error) -> Failure {
    Failure::Grammar(error.to_string())
}

impl TokenConstraint {
    pub fn new(
        tokenizer: &Tokenizer,
        form: &Form,
        guide: Option<Guide>,
        budget: Option<usize>,
    ) -> hf2q_text::Result<Self> {
        let phase = match form.opening {
            Opening::Either => ReplyPhase::Undecided,
            Opening::Reasoning => ReplyPhase::Reasoning,
            Opening::Answer => ReplyPhase::Answer,
        };
        let (ending, gap) = form.thought.map(|thought| (thought.ending(), thought.gap)).unwrap_or_default();
        let mut constraint = Self {
            phase,
            gap: tokenizer.encode_bare(if guide.as_ref().is_some_and(|guide| guide.needs_answer) {
                gap
            } else {
                ""
            })?,
            guide,
            mask: None,
            forced: VecDeque::new(),
            budget,
            reasoned: 0,
            opens_reasoning: form.thought.and_then(|thought| tokenizer.marker_id(thought.open)),
            ends_reasoning: tokenizer.encode_bare(&ending)?,
            forbidden: tokenizer.marker_id(form.syntax.ends()[0]).filter(|_| form.must_not_call),
        };
        if phase == ReplyPhase::Reasoning {
            constraint.check_budget();
        }
        Ok(constraint)
    }

    pub fn forced(&self) -> Option<u32> {
        self.forced.front().copied()
    }

    /// Whether the next token may be any.
    pub fn is_free(&self) -> bool {
        self.forced.is_empty() && self.guide.is_none() && self.forbidden.is_none()
    }

    pub fn is_masking(&self) -> bool {
        self.guide.is_some() && self.phase != ReplyPhase::Reasoning && self.forced.is_empty()
    }

    /// Computes the next mask. It needs no logits, so it can run while the device does.
    pub fn prepare(&mut self) {
        if self.is_masking() && self.mask.is_none() {
            self.mask = self.guide.as_mut().map(|guide| guide.mask().map_err(failure));
        }
    }

    pub fn fault(&self) -> Option<Failure> {
        self.mask.as_ref()?.as_ref().err().cloned()
    }

    /// Takes away the scores of what may not come next. Without `may_end`, that is the `ends` too, unless
    /// the grammar is to decide.
    pub fn restrict(&self, scores: &mut [f32], ends: &[u32], may_end: bool) {
        let opener = self.opens_reasoning.filter(|_| self.phase == ReplyPhase::Undecided);
        let spared = opener.map(|id| (id as usize, scores[id as usize]));
        if let Some(Ok(mask)) = &self.mask {
            for (scores, &allowed) in
                scores.chunks_mut(32).zip(mask.as_slice()).filter(|(_, word)| **word != u32::MAX)
            {
                for (bit, score) in scores.iter_mut().enumerate() {
                    *score = if allowed >> bit & 1 == 1 { *score } else { f32::NEG_INFINITY };
                }
            }
            spared.into_iter().for_each(|(id, score)| scores[id] = score);
        } else if !may_end || self.guide.as_ref().is_some_and(|guide| guide.needs_answer) {
            ends.iter().for_each(|&id| scores[id as usize] = f32::NEG_INFINITY);
        }
        self.forbidden.into_iter().for_each(|id| scores[id as usize] = f32::NEG_INFINITY);
    }

    /// Cuts drafts at the first that is sure to be refused.
    pub fn screen(&mut self, drafts: &mut Vec<u32>) {
        if !self.forced.is_empty() {
            drafts.truncate(
                drafts.iter().zip(&self.forced).take_while(|(draft, forced)| draft == forced).count(),
            );
        } else if let (ReplyPhase::Answer, Some(guide)) = (self.phase, &mut self.guide) {
            drafts.truncate(guide.legal_run(drafts));
        }
    }

    /// Follows a token that did not end the reply, and that `parser` has read.
    pub fn accept(&mut self, id: u32, parser: &Parser) -> Result<(), Failure> {
        let was_forced = self.forced.pop_front().is_some();
        self.mask = None;
        let begins_reasoning = Some(id) == self.opens_reasoning || parser.is_reasoning();
        match (self.phase, &mut self.guide) {
            (ReplyPhase::Reasoning, _) if parser.is_answering() => {
                self.reasoned += 1;
                self.phase = ReplyPhase::Answer;
                self.forced.extend(self.gap.iter().filter(|_| !was_forced));
            }
            (ReplyPhase::Reasoning, _) => {
                self.reasoned += 1;
                if parser.is_reasoning() && !was_forced {
                    self.check_budget();
                }
            }
            (ReplyPhase::Undecided, _) if begins_reasoning => {
                (self.phase, self.reasoned) = (ReplyPhase::Reasoning, 1)
            }
            (ReplyPhase::Undecided, None) if !parser.is_answering() => {}
            (_, guide) => {
                self.phase = ReplyPhase::Answer;
                if let Some(guide) = guide.as_mut().filter(|_| !was_forced) {
                    guide.consume(id).map_err(failure)?;
                }
            }
        }
        Ok(())
    }

    fn check_budget(&mut self) {
        if self.budget.is_some_and(|budget| self.reasoned >= budget) {
            self.forced.extend(&self.ends_reasoning);
        }
    }
}
