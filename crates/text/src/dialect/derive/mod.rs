//! Finds how a model writes its replies, by rendering probe conversations and comparing them.
//! What a template writes for the assistant is what its model was trained to write.

mod calls;
mod diff;
mod harmony;
mod probe;
mod turn;

use std::sync::Arc;

use self::probe::Probe;
use self::turn::Turn;
use super::habits::Habits;
use crate::reply::{Frame, Syntax, Thought};
use crate::{ChatTemplate, Tokenizer};

pub struct Writing {
    /// Or why the template gives none.
    pub syntax: Result<Arc<Syntax>, &'static str>,
    /// One call in that syntax, for a prompt that must teach it.
    pub example: String,
    pub thought: Option<Thought>,
    /// Whether every header of the assistant ends as reasoning does, since each follows the end of a message.
    pub header_closes_thought: bool,
    pub frame: Frame,
}

impl Writing {
    pub fn of(template: &ChatTemplate, tokenizer: &Tokenizer, habits: &Habits) -> Self {
        let probe = Probe::new(template, tokenizer, habits);
        let mut turn = Turn::of(&probe);
        let mut syntax =
            if habits.shows_calls { calls::syntax(&probe, &turn) } else { Err("writes no calls") };
        if let Ok(syntax) = &syntax {
            turn.add_frame_before_calls(&probe, syntax);
        }
        if turn.thought.as_ref().is_some_and(harmony::is_used) {
            harmony::widen(syntax.as_mut().ok(), &mut turn.frame);
        }
        turn.frame.closes.sort_by_key(|close| std::cmp::Reverse(close.len()));
        turn.frame.closes.dedup();
        Self {
            example: calls::example(&probe, &turn).unwrap_or_default(),
            syntax: syntax.map(Arc::new),
            header_closes_thought: turn.header_closes_thought(),
            thought: turn.thought,
            frame: turn.frame,
        }
    }
}
