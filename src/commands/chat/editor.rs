//! Reads messages: with line editing and history at a terminal, and otherwise one from each line.

use std::io::IsTerminal;
use std::path::PathBuf;

use rustyline::error::ReadlineError;
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};

use crate::failure::CommandError;

const BLOCK: &str = "\"\"\"";
const HISTORY_ENTRIES: usize = 1000;

#[derive(Debug, PartialEq)]
pub enum TypedEntry {
    Message(String),
    /// Its name in lower case, and the rest of its line.
    Command(String, String),
    End,
}

pub struct Editor {
    lines: DefaultEditor,
    history: Option<PathBuf>,
    is_typed: bool,
}

/// A path such as `/usr/bin` and a pasted block are messages.
fn entry_of(line: String) -> TypedEntry {
    let (word, rest) = line.trim().split_once(' ').unwrap_or((line.trim(), ""));
    match word.strip_prefix('/').filter(|&name| {
        name == "?" || !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphabetic())
    }) {
        Some(name) if !line.contains('\n') || name == "system" => {
            TypedEntry::Command(name.to_ascii_lowercase(), rest.trim().to_owned())
        }
        _ => TypedEntry::Message(line),
    }
}

fn history_file() -> Option<PathBuf> {
    let folder = hf2q_formats::xdg::state_home()?.join("hf2q");
    std::fs::create_dir_all(&folder).ok()?;
    Some(folder.join("history"))
}

impl Editor {
    pub fn new(keeps_history: bool) -> Result<Self, CommandError> {
        let is_typed = std::io::stdin().is_terminal();
        // With the answers going to a file, the prompt still belongs on the terminal.
        let behavior =
            if is_typed && !std::io::stdout().is_terminal() { Behavior::PreferTerm } else { Behavior::Stdio };
        let config = Config::builder()
            .max_history_size(HISTORY_ENTRIES)?
            .history_ignore_space(true)
            .behavior(behavior);
        let mut lines = DefaultEditor::with_config(config.build())?;
        lines.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
        let history = if is_typed && keeps_history { history_file() } else { None };
        if let Some(path) = &history {
            // There is none before the first chat.
            _ = lines.load_history(path);
        }
        Ok(Self { lines, history, is_typed })
    }

    pub fn is_typed(&self) -> bool {
        self.is_typed
    }

    pub fn read(&mut self) -> Result<TypedEntry, CommandError> {
        loop {
            match self.read_entry() {
                Ok(TypedEntry::Message(text)) if text.trim().is_empty() => {}
                Err(ReadlineError::Interrupted) => eprintln!("To leave, press Ctrl-D or type /bye."),
                Err(ReadlineError::Eof) => return Ok(TypedEntry::End),
                entry => {
                    return entry.map_err(|error| {
                        CommandError::new(format!("could not read a message as UTF-8 text: {error}"))
                    });
                }
            }
        }
    }

    fn read_entry(&mut self) -> Result<TypedEntry, ReadlineError> {
        let line = self.line(">>> ")?;
        let Some(mut block) = line.trim_start().strip_prefix(BLOCK).map(str::to_owned) else {
            self.remember(&line);
            return Ok(entry_of(line));
        };
        while !block.trim_end().ends_with(BLOCK) {
            block += &match self.line("... ") {
                Err(ReadlineError::Eof) => BLOCK.to_owned(),
                line => format!("\n{}", line?),
            };
        }
        let text = block.trim_end().strip_suffix(BLOCK).unwrap_or_default().trim_matches('\n');
        self.remember(text);
        Ok(TypedEntry::Message(text.to_owned()))
    }

    fn line(&mut self, prompt: &str) -> Result<String, ReadlineError> {
        let line = self.lines.readline(if self.is_typed { prompt } else { "" })?;
        Ok(line.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
    }

    /// A chat goes on without its history.
    fn remember(&mut self, text: &str) {
        drop(self.lines.add_history_entry(text));
        if let Some(path) = &self.history {
            _ = self.lines.append_history(path);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_slash_and_a_word_is_a_command() {
        assert_eq!(
            entry_of(" /Image  my photo.png ".into()),
            TypedEntry::Command("image".into(), "my photo.png".into())
        );
        for message in ["/usr/bin is what?", "// a comment", "/", "/clear this\nand that"] {
            assert_eq!(entry_of(message.into()), TypedEntry::Message(message.into()));
        }
    }
}
