//! A model in this process.

use std::task::{Context, Poll, Waker};

use hf2q_engine::images::image_mark;
use hf2q_engine::{
    Cache, Conversation, Engine, EngineOptions, Event, Events, Message, Piece, Prompt, Refusal, Request,
};
use hf2q_library::{InputKind, Named};

use crate::answer_args::AnswerArgs;
use crate::failure::CommandError;
use crate::model_args::Opened;
use crate::partner::{ChatTurn, Ending, Figures, Partner, ReplyPart, ReplyStream};

pub struct LocalPartner {
    engine: Engine,
    id: String,
    sees: bool,
    is_raw: bool,
}

impl LocalPartner {
    pub fn start(args: &AnswerArgs) -> Result<Self, CommandError> {
        Self::start_opened(args, Self::open(args)?)
    }

    pub fn open(args: &AnswerArgs) -> Result<Opened, CommandError> {
        args.open(InputKind::Images)
    }

    pub fn start_opened(args: &AnswerArgs, opened: Opened) -> Result<Self, CommandError> {
        let options = EngineOptions { cache: Cache::Modest, ..EngineOptions::default() };
        let sees = opened.model.projector().is_ok();
        let Named { id, model: engine } = args.start_opened(opened, options)?;
        Ok(Self { engine, id, sees, is_raw: args.raw })
    }
}

fn next_part(events: &mut Events) -> Option<ReplyPart> {
    loop {
        let Poll::Ready(event) = events.poll_next(&mut Context::from_waker(Waker::noop())) else {
            return None;
        };
        return Some(match event.unwrap_or(Event::Failed(hf2q_engine::Failure::Stopped)) {
            Event::Piece(Piece::Reasoning(more)) => ReplyPart::Reasoning(more),
            Event::Piece(Piece::Text(more)) => ReplyPart::Text(more),
            Event::Finished(summary) => ReplyPart::End(Ending::Whole(Figures::of(&summary))),
            Event::Failed(failure) => ReplyPart::End(Ending::Failed(failure.to_string())),
            _ => continue,
        });
    }
}

impl Partner for LocalPartner {
    fn name(&self) -> &str {
        &self.id
    }

    fn sees(&self) -> bool {
        self.sees
    }

    fn ask(&self, turns: &[&ChatTurn], settings: &Request) -> ReplyStream {
        let mut images = Vec::new();
        let mut messages = Vec::new();
        for turn in turns {
            let marks: String = (images.len()..images.len() + turn.images.len()).map(image_mark).collect();
            images.extend(turn.images.iter().cloned());
            messages.push(Message {
                reasoning: turn.reasoning.clone(),
                ..Message::new(turn.role, marks + &turn.text)
            });
        }
        let prompt = if self.is_raw {
            Prompt::Text(messages.into_iter().map(|message| message.content).collect())
        } else {
            Prompt::Chat(Conversation::new(messages))
        };
        match self.engine.submit(Request { prompt, images, ..settings.clone() }) {
            Ok(mut generation) => Box::new(move || next_part(&mut generation.events)),
            Err(refusal) => {
                let ending =
                    if matches!(refusal, Refusal::TooLong { .. }) { Ending::TooLong } else { Ending::Failed };
                Box::new(move || Some(ReplyPart::End(ending(refusal.to_string()))))
            }
        }
    }
}
