//! The commands that start with a slash.

use std::path::{Path, PathBuf};

use super::interrupt;
use super::saved::{LoadedChat, SavedChat};
use super::session::ChatSession;
use super::settings::ChatSettings;
use crate::answer_args::AnswerArgs;
use crate::failure::CommandError;
use crate::input;

const HELP: &str = "\
/image FILE      show an image with the next message
/system TEXT     set the system message
/set NAME VALUE  set sampling, as in /set temperature 0.2; /set lists it
/model NAME      go on with another model
/retry           answer the last message again
/clear           forget the conversation
/save FILE       save the conversation
/load FILE       go on with a saved one
/bye             leave, as Ctrl-D does
Ctrl-C stops an answer. For several lines, paste them, press Alt-Enter, or put them between lines of \"\"\".";

/// Gives the chat's arguments as they would be with another model.
pub type ArgsFor<'a> = &'a dyn Fn(&str) -> Result<AnswerArgs, CommandError>;

/// A path as a terminal writes it when a file is dropped there: in quotes, or with its spaces escaped.
fn dropped_path(text: &str) -> PathBuf {
    let bare = text.trim_matches(['"', '\'']).replace("\\ ", " ");
    input::in_home(&bare).unwrap_or_else(|| bare.into())
}

fn first_word(text: &str) -> (&str, &str) {
    text.split_once(|c: char| c.is_whitespace() || c == '=')
        .map_or((text, ""), |(word, rest)| (word, rest.trim()))
}

impl ChatSession {
    pub fn obey(&mut self, command: &str, rest: &str, args_for: ArgsFor) -> Result<(), CommandError> {
        match (command, rest) {
            ("help" | "?", _) => self.screen.note(HELP),
            ("clear", _) => self.replace_turns(Vec::new()),
            ("system", text) => self.system = Some(text.to_owned()).filter(|text| !text.is_empty()),
            ("image", "") => return Err(CommandError::new("name the file: /image photo.png")),
            ("image", path) => self.images.extend(input::image_files(&[dropped_path(path)])?),
            ("retry", _) => self.retry()?,
            ("set", "") => self.screen.note(&self.settings.describe()),
            ("set", _) => match first_word(rest) {
                // Ollama's spellings.
                ("system", text) => self.obey("system", text, args_for)?,
                ("parameter", rest) => self.obey("set", rest, args_for)?,
                (name, "" | "default") => self.settings.set(name, None)?,
                (name, value) => self.settings.set(name, Some(value))?,
            },
            ("model", "") => self.introduce()?,
            ("model", name) => {
                let args = args_for(&dropped_path(name).to_string_lossy())?;
                interrupt::ending_the_program(|| self.switch(args))?;
                self.introduce()?;
            }
            ("save" | "load", "") => {
                return Err(CommandError::new(format!("name the file: /{command} chat.json")));
            }
            ("save", path) => self.save(&dropped_path(path))?,
            ("load", path) => self.load(&dropped_path(path))?,
            _ => return Err(CommandError::new(format!("/{command} is not a command: /? lists them"))),
        }
        Ok(())
    }

    fn introduce(&self) -> Result<(), CommandError> {
        self.screen.note(&format!("Talking with {}.{}", self.partner()?.name(), self.unseen_images()?));
        Ok(())
    }

    fn unseen_images(&self) -> Result<&'static str, CommandError> {
        let are_unseen = self.turns.iter().any(|turn| !turn.images.is_empty()) && !self.partner()?.sees();
        Ok(if are_unseen {
            " This model reads only text, so it will not see the earlier images."
        } else {
            ""
        })
    }

    fn save(&mut self, path: &Path) -> Result<(), CommandError> {
        if self.turns.is_empty() {
            return Err(CommandError::new("nothing has been answered yet"));
        } else if path.exists() && self.own_file != path.canonicalize().ok() {
            return Err(CommandError::new(format!(
                "{} already holds something else: choose another name",
                path.display()
            )));
        }
        let chat = SavedChat {
            model: self.partner().map(|partner| partner.name().to_owned()).unwrap_or_default(),
            system: self.system.clone(),
            sampling: self.settings.values(),
            turns: self.turns.clone(),
        };
        chat.write(path)?;
        self.own_file = path.canonicalize().ok();
        self.screen.note(&format!("Saved {} messages in {}.", self.turns.len(), path.display()));
        Ok(())
    }

    fn load(&mut self, path: &Path) -> Result<(), CommandError> {
        let LoadedChat { chat, title, has_more } = SavedChat::read(path)?;
        let mut settings = ChatSettings::new(self.settings.flagged.clone());
        for (name, value) in &chat.sampling {
            settings.set(name, Some(&value.to_string()))?;
        }
        self.settings = settings;
        self.system = chat.system;
        self.replace_turns(chat.turns);
        if !has_more {
            self.own_file = path.canonicalize().ok();
        }
        let mut note =
            format!("Loaded \"{title}\", with {} messages.{}", self.turns.len(), self.unseen_images()?);
        if !chat.model.is_empty() && chat.model != self.partner()?.name() {
            note += &format!(" It was held with {}, and /model changes to that.", chat.model);
        }
        self.screen.note(&note);
        Ok(())
    }
}
