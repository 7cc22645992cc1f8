//! Decides which tokens a reply may take next: by its grammar, and by its budget for reasoning.
//! Invariant: a grammar sees the answer and nothing else. Reasoning is free, but must end before the turn does.

use std::collections::VecDeque;
use std::iter::zip;
use std::sync::Arc;
use std::time::Instant;

use hf2q_text::reply::{Form, Opening, Parser};
use hf2q_text::{Guide, TokenSet, Tokenizer};

use super::grammar::GrammarFollower;
use crate::Failure;

#[derive(Clone, Copy, PartialEq)]
enum ReplyPhase {
    /// The first token says whether the model reasons.
    Undecided,
    Reasoning,
    Answer,
}

pub(crate) struct TokenConstraint {
    phase: ReplyPhase,
    grammar: Option<GrammarFollower>,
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

impl TokenConstraint {
    pub fn new(
        tokenizer: &Tokenizer,
        form: &Form,
        guide: Option<Arc<Guide>>,
        budget: Option<usize>,
    ) -> hf2q_text::Result<Self> {
        let phase = match form.opening {
            Opening::Either => ReplyPhase::Undecided,
            Opening::Reasoning => ReplyPhase::Reasoning,
            Opening::Answer => ReplyPhase::Answer,
        };
        let mut constraint = Self {
            phase,
            grammar: guide.map(GrammarFollower::new),
            forced: VecDeque::new(),
            budget,
            reasoned: 0,
            opens_reasoning: None,
            ends_reasoning: Vec::new(),
            gap: Vec::new(),
            forbidden: None,
        };
        if let Some(thought) = &form.thought {
            constraint.opens_reasoning = tokenizer.marker_id(&thought.open);
            constraint.ends_reasoning = tokenizer.encode_bare(&thought.ending())?;
            if constraint.needs_answer() {
                constraint.gap = tokenizer.encode_bare(&thought.gap)?;
            }
        }
        if form.must_not_call {
            constraint.forbidden = tokenizer.marker_id(form.syntax.open());
        }
        if phase == ReplyPhase::Reasoning {
            constraint.check_budget();
        }
        Ok(constraint)
    }

    pub fn forced(&self) -> Option<u32> {
        self.forced.front().copied()
    }

    /// Whether the token `ahead` places after the next may be any, except perhaps an end. Beside a grammar that is
    /// known only of the next, which could be the last of the reasoning.
    pub fn is_free(&self, ahead: usize) -> bool {
        let is_unmasked = self.grammar.is_none() || (ahead == 0 && self.phase == ReplyPhase::Reasoning);
        self.forced.is_empty() && is_unmasked && self.forbidden.is_none()
    }

    /// Whether the grammar decides the next token.
    pub fn is_masking(&self) -> bool {
        self.grammar.is_some() && self.phase != ReplyPhase::Reasoning && self.forced.is_empty()
    }

    pub fn needs_answer(&self) -> bool {
        self.grammar.as_ref().is_some_and(GrammarFollower::needs_answer)
    }

    fn masking_grammar(&mut self) -> Option<&mut GrammarFollower> {
        if self.is_masking() { self.grammar.as_mut() } else { None }
    }

    /// Starts on the next mask. It needs no logits, so it can run while the device does.
    pub fn request_mask(&mut self) {
        if let Some(grammar) = self.masking_grammar() {
            grammar.request_mask();
        }
    }

    /// Returns whether [`TokenConstraint::restrict`] has all that it needs.
    pub fn wait_for_mask(&mut self, deadline: Instant) -> Result<bool, Failure> {
        match self.masking_grammar() {
            Some(grammar) => grammar.wait_for_mask(deadline),
            None => Ok(true),
        }
    }

    /// Takes away the scores of what may not come next. Without `may_end`, that is the `ends` too, unless
    /// the grammar is to decide.
    pub fn restrict(&self, scores: &mut [f32], ends: &[u32], may_end: bool) {
        if self.is_masking()
            && let Some(mask) = self.grammar.as_ref().and_then(GrammarFollower::mask)
        {
            self.restrict_to_grammar(scores, mask);
        } else if !may_end || self.needs_answer() {
            for &id in ends {
                scores[id as usize] = f32::NEG_INFINITY;
            }
        }
        if let Some(id) = self.forbidden {
            scores[id as usize] = f32::NEG_INFINITY;
        }
    }

    /// A model that has not begun its answer may still open its reasoning.
    fn restrict_to_grammar(&self, scores: &mut [f32], mask: &TokenSet) {
        match self.opens_reasoning {
            Some(opener) if self.phase == ReplyPhase::Undecided => {
                let spared = scores[opener as usize];
                apply_mask(scores, mask);
                scores[opener as usize] = spared;
            }
            _ => apply_mask(scores, mask),
        }
    }

    /// Cuts drafts at the first that is sure to be refused. A grammar that cannot tell by the deadline gets none.
    pub fn screen(&mut self, drafts: &mut Vec<u32>, deadline: Instant) {
        if !self.forced.is_empty() {
            let agreeing = zip(&*drafts, &self.forced).take_while(|(draft, forced)| draft == forced).count();
            drafts.truncate(agreeing);
        } else if self.phase == ReplyPhase::Answer
            && let Some(grammar) = &mut self.grammar
        {
            drafts.truncate(grammar.legal_run(drafts, deadline));
        }
    }

    /// Follows a token that did not end the reply, and that `parser` has read.
    pub fn accept(&mut self, id: u32, parser: &Parser) {
        let was_forced = self.forced.pop_front().is_some();
        let begins_reasoning = Some(id) == self.opens_reasoning || parser.is_reasoning();
        match self.phase {
            ReplyPhase::Reasoning => self.accept_reasoning(parser, was_forced),
            ReplyPhase::Undecided if begins_reasoning => {
                self.phase = ReplyPhase::Reasoning;
                self.reasoned = 1;
            }
            ReplyPhase::Undecided if self.grammar.is_none() && !parser.is_answering() => {}
            ReplyPhase::Undecided | ReplyPhase::Answer => {
                self.phase = ReplyPhase::Answer;
                if !was_forced && let Some(grammar) = &mut self.grammar {
                    grammar.consume(id);
                }
            }
        }
    }

    fn accept_reasoning(&mut self, parser: &Parser, was_forced: bool) {
        self.reasoned += 1;
        if parser.is_answering() {
            self.phase = ReplyPhase::Answer;
            if !was_forced {
                self.forced.extend(&self.gap);
            }
        } else if parser.is_reasoning() && !was_forced {
            self.check_budget();
        }
    }

    fn check_budget(&mut self) {
        if self.budget.is_some_and(|budget| self.reasoned >= budget) {
            self.forced.extend(&self.ends_reasoning);
        }
    }
}

/// A mask has a bit for each token, in words of 32.
fn apply_mask(scores: &mut [f32], mask: &TokenSet) {
    for (scores, &allowed) in zip(scores.chunks_mut(32), mask.as_slice()) {
        if allowed == u32::MAX {
            continue;
        }
        for (bit, score) in scores.iter_mut().enumerate() {
            *score = if allowed >> bit & 1 == 1 { *score } else { f32::NEG_INFINITY };
        }
    }
}
