//! A conversation at the terminal: its turns, and who answers them.

use std::path::PathBuf;

use hf2q_engine::Role;
use hf2q_engine::images::Image;

use super::interrupt;
use super::local::LocalPartner;
use super::screen::Screen;
use super::settings::ChatSettings;
use crate::answer_args::AnswerArgs;
use crate::failure::CommandError;
use crate::partner::{ChatTurn, Ending, GLANCE, Partner, ReplyPart};
use crate::{input, output};

pub struct ChatSession {
    /// Those of the present model.
    pub args: AnswerArgs,
    /// There is none after a model has failed to start and the last one has too.
    partner: Option<Box<dyn Partner>>,
    pub settings: ChatSettings,
    pub screen: Screen,
    pub system: Option<String>,
    pub turns: Vec<ChatTurn>,
    /// How many of the first turns no longer fit the context.
    pub dropped: usize,
    /// For the next message.
    pub images: Vec<Image>,
    /// A file that holds nothing but this conversation, so that `/save` may replace it.
    pub own_file: Option<PathBuf>,
}

fn start_partner(args: &AnswerArgs) -> Result<Box<dyn Partner>, CommandError> {
    Ok(match args.server()? {
        Some(server) => Box::new(server),
        None => Box::new(LocalPartner::start(args)?),
    })
}

impl ChatSession {
    pub fn start(args: AnswerArgs) -> Result<Self, CommandError> {
        Ok(Self {
            settings: ChatSettings::new(args.request()?),
            images: input::image_files(&args.image)?,
            partner: Some(start_partner(&args)?),
            screen: Screen::new(args.json),
            system: args.system.clone(),
            turns: Vec::new(),
            dropped: 0,
            own_file: None,
            args,
        })
    }

    pub fn partner(&self) -> Result<&dyn Partner, CommandError> {
        self.partner.as_deref().ok_or_else(|| CommandError::new("no model is running: name one with /model"))
    }

    /// The conversation goes on with the model of `args`, or if that fails, with the present one.
    pub fn switch(&mut self, mut args: AnswerArgs) -> Result<(), CommandError> {
        args.image.clear();
        let flagged = args.request()?;
        if let Some(server) = args.server()? {
            self.partner = Some(Box::new(server.listed()?));
        } else {
            // A wrong name fails here. The two models may not fit in memory together.
            let opened = LocalPartner::open(&args)?;
            self.partner = None;
            match LocalPartner::start_opened(&args, opened) {
                Ok(partner) => self.partner = Some(Box::new(partner)),
                Err(failure) => {
                    self.partner = start_partner(&self.args).ok();
                    return Err(failure);
                }
            }
        }
        if self.system == self.args.system {
            self.system.clone_from(&args.system);
        }
        self.settings.flagged = flagged;
        self.dropped = 0;
        self.args = args;
        Ok(())
    }

    pub fn replace_turns(&mut self, turns: Vec<ChatTurn>) {
        self.turns = turns;
        self.dropped = 0;
        self.images.clear();
        self.own_file = None;
    }

    /// A message that gets no answer at all is taken back, so that the turns go on alternating.
    pub fn say(&mut self, text: String) -> Result<(), CommandError> {
        let images = std::mem::take(&mut self.images);
        self.turns.push(ChatTurn { images, ..ChatTurn::new(Role::User, text) });
        let answered = self.answer();
        self.turns.pop_if(|turn| turn.role == Role::User);
        answered
    }

    pub fn retry(&mut self) -> Result<(), CommandError> {
        let last = self.turns.pop().ok_or_else(|| CommandError::new("nothing has been answered yet"))?;
        let answered = self.answer();
        if self.turns.last().is_some_and(|turn| turn.role == Role::User) {
            self.turns.push(last);
        }
        answered
    }

    /// Adds a turn, with as much as was said. If the conversation has outgrown the context, its start is left out.
    fn answer(&mut self) -> Result<(), CommandError> {
        let model = self.partner()?.name().to_owned();
        let mut turn = ChatTurn { model, ..ChatTurn::new(Role::Assistant, String::new()) };
        let mut first = self.dropped;
        let ending = loop {
            match self.listen(first, &mut turn)? {
                Ending::TooLong(_) if first + 1 < self.turns.len() => {
                    first += 2 * (self.turns.len() - first).div_ceil(8)
                }
                ending => break ending,
            }
        };
        self.screen.end_answer()?;
        if first > self.dropped && !matches!(ending, Ending::TooLong(_)) {
            self.dropped = first;
            self.screen.note(&format!("The context is full, so the first {first} messages are forgotten."));
        }
        if matches!(ending, Ending::Whole(_)) || !turn.text.is_empty() || !turn.reasoning.is_empty() {
            self.turns.push(turn);
        }
        match ending {
            Ending::Whole(figures) => self.screen.note(&figures.to_string()),
            Ending::Stopped => self.screen.note("Stopped."),
            Ending::TooLong(message) | Ending::Failed(message) => {
                return Err(CommandError::new(output::printable(&message)));
            }
        }
        Ok(())
    }

    /// An earlier message's image would make a model that reads only text refuse every later one.
    fn prompt(&self, first: usize, partner: &dyn Partner) -> Vec<ChatTurn> {
        let system = self.system.clone().map(|text| ChatTurn::new(Role::System, text));
        let mut turns: Vec<_> = system.into_iter().chain(self.turns[first..].iter().cloned()).collect();
        if let [earlier @ .., _] = &mut turns[..]
            && earlier.iter().any(|turn| !turn.images.is_empty())
            && !partner.sees()
        {
            for turn in earlier {
                turn.images.clear();
            }
        }
        turns
    }

    fn listen(&mut self, first: usize, turn: &mut ChatTurn) -> Result<Ending, CommandError> {
        let partner = self.partner()?;
        let prompt = self.prompt(first, partner);
        interrupt::forget();
        let mut reply = partner.ask(&prompt.iter().collect::<Vec<_>>(), &self.settings.request());
        while !interrupt::has_come() {
            match reply() {
                None => {
                    self.screen.draw()?;
                    std::thread::sleep(GLANCE);
                }
                Some(ReplyPart::Reasoning(more)) => {
                    self.screen.reasoning(&more)?;
                    turn.reasoning += &more;
                }
                Some(ReplyPart::Text(more)) => {
                    self.screen.text(&more)?;
                    turn.text += &more;
                }
                Some(ReplyPart::End(ending)) => return Ok(ending),
            }
        }
        Ok(Ending::Stopped)
    }
}
