//! `hf2q chat`.

mod editor;
mod local;
mod markdown;
mod screen;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::{AtomicBool, Ordering};

use hf2q_engine::images::Image;
use hf2q_engine::{Request, Role};
use serde_json::json;

use self::editor::{Editor, TypedEntry};
use self::screen::Screen;
use crate::answer_args::AnswerArgs;
use crate::commands::generate;
use crate::failure::{CommandError, CommandResult};
use crate::model_args::optional_model;
use crate::partner::{ChatTurn, Ending, GLANCE, Partner, ReplyPart};
use crate::{input, output};

const HELP: &str = "\
/image FILE    show an image with the next message
/system TEXT   set the system message
/retry         answer the last message again
/clear         forget the conversation
/bye           leave, as Ctrl-D does
Ctrl-C stops an answer. For several lines, paste them, press Alt-Enter, or put them between lines of \"\"\".";

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Talk with a model in the terminal
#[derive(clap::Args)]
#[command(after_help = "Examples:
  hf2q chat HuggingFaceTB/SmolLM2-135M-Instruct
  hf2q chat --url http://127.0.0.1:8080")]
#[command(mut_args(|arg| optional_model(arg, Some("url"))))]
pub struct Args {
    /// Do not keep what is typed [default: it is kept in ~/.local/state/hf2q/history]
    #[arg(long)]
    no_history: bool,

    #[command(flatten)]
    answer: AnswerArgs,

    /// Answer this and leave, as `generate` does
    #[arg(value_name = "PROMPT", conflicts_with = "prompt")]
    question: Vec<String>,
}

struct ChatSession {
    partner: Box<dyn Partner>,
    settings: Request,
    screen: Screen,
    system: Option<String>,
    turns: Vec<ChatTurn>,
    /// For the next message.
    images: Vec<Image>,
}

pub fn run(mut args: Args) -> CommandResult {
    if !args.question.is_empty() {
        args.answer.prompt = Some(args.question.join(" "));
        return generate::answer(&args.answer);
    }
    let AnswerArgs { prompt, image, system, json, .. } = &args.answer;
    let settings = args.answer.request()?;
    let images = input::image_files(image)?;
    let partner: Box<dyn Partner> = match args.answer.server()? {
        Some(server) => Box::new(server),
        None => Box::new(local::LocalPartner::start(&args.answer)?),
    };
    let mut editor = Editor::new(!args.no_history)?;
    if editor.is_typed() {
        // Until now Ctrl-C has ended the program. This replaces the line editor's handler, which would drop it.
        _ = ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed));
    }
    let screen = Screen::new(*json);
    if editor.is_typed() {
        screen.note(&format!("Talking with {}. /help lists the commands.", partner.name()));
    }
    let mut chat =
        ChatSession { partner, settings, screen, system: system.clone(), turns: Vec::new(), images };
    let mut first = prompt.clone().map(TypedEntry::Message);
    let mut status = ExitCode::SUCCESS;
    loop {
        let done = match first.take().map_or_else(|| editor.read(), Ok)? {
            TypedEntry::End => break,
            TypedEntry::Message(text) => chat.say(text),
            TypedEntry::Command(name, _) if ["bye", "exit", "quit"].contains(&name.as_str()) => break,
            TypedEntry::Command(name, rest) => chat.obey(&name, &rest),
        };
        match done {
            Err(failure) if failure.is_reader_leaving() => return Err(failure),
            // A person sees the fault and goes on. A script must learn of it.
            Err(failure) if editor.is_typed() => drop(failure.report()),
            Err(failure) => status = failure.report(),
            Ok(()) => {}
        }
    }
    if *json {
        let message =
            |turn: &ChatTurn| json!({"role": turn.role, "content": turn.text, "reasoning": turn.reasoning});
        output::json(&json!({"messages": chat.turns.iter().map(message).collect::<Vec<_>>()}))?;
    }
    Ok(status)
}

/// A path as a terminal writes it when a file is dropped there: in quotes, or with its spaces escaped.
fn dropped_path(text: &str) -> PathBuf {
    let bare = text.trim_matches(['"', '\'']).replace("\\ ", " ");
    input::in_home(&bare).unwrap_or_else(|| bare.into())
}

impl ChatSession {
    fn obey(&mut self, command: &str, rest: &str) -> Result<(), CommandError> {
        match (command, rest) {
            ("help", _) => self.screen.note(HELP),
            ("clear", _) => {
                self.turns.clear();
                self.images.clear();
            }
            ("system", text) => self.system = Some(text.to_owned()).filter(|text| !text.is_empty()),
            ("image", "") => return Err(CommandError::new("name the file: /image photo.png")),
            ("image", path) => self.images.extend(input::image_files(&[dropped_path(path)])?),
            ("retry", _) => {
                let last =
                    self.turns.pop().ok_or_else(|| CommandError::new("nothing has been answered yet"))?;
                let answered = self.answer();
                if self.turns.last().is_some_and(|turn| turn.role == Role::User) {
                    self.turns.push(last);
                }
                return answered;
            }
            _ => return Err(CommandError::new(format!("/{command} is not a command: /help lists them"))),
        }
        Ok(())
    }

    /// A message that gets no answer at all is taken back, so that the turns go on alternating.
    fn say(&mut self, text: String) -> Result<(), CommandError> {
        self.turns
            .push(ChatTurn { images: std::mem::take(&mut self.images), ..ChatTurn::new(Role::User, text) });
        let answered = self.answer();
        self.turns.pop_if(|turn| turn.role == Role::User);
        answered
    }

    /// Adds a turn, with as much as was said. If the conversation has outgrown the context, its start is left out.
    fn answer(&mut self) -> Result<(), CommandError> {
        let mut turn = ChatTurn::new(Role::Assistant, String::new());
        let mut first = 0;
        let ending = loop {
            match self.listen(first, &mut turn)? {
                Ending::TooLong(_) if first + 1 < self.turns.len() => {
                    first += 2 * (self.turns.len() - first).div_ceil(8)
                }
                ending => break ending,
            }
        };
        self.screen.end_answer()?;
        if first > 0 && !matches!(ending, Ending::TooLong(_)) {
            self.turns.drain(..first);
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

    fn listen(&mut self, first: usize, turn: &mut ChatTurn) -> Result<Ending, CommandError> {
        let system = self.system.clone().map(|text| ChatTurn::new(Role::System, text));
        INTERRUPTED.store(false, Ordering::Relaxed);
        let mut reply =
            self.partner.ask(&system.iter().chain(&self.turns[first..]).collect::<Vec<_>>(), &self.settings);
        while !INTERRUPTED.load(Ordering::Relaxed) {
            match reply() {
                None => std::thread::sleep(GLANCE),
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
