//! The texts that are scored, and the one that calibrates the peer. No two share a passage.

use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::Bench;
use crate::Result;
use crate::process::Run;

/// About how many chunks of 512 tokens calibrate the peer.
const CALIBRATION_CHUNKS: usize = 32;
const QUESTIONS: [&str; 6] = [
    "How do I keep a sourdough starter alive while I travel?",
    "What is the difference between a mutex and a semaphore? Give an example.",
    "Plan a birthday party for a six-year-old on a small budget.",
    "Why is the sky red at sunset?",
    "Help me prepare for an interview as a nurse.",
    "Is it better to rent or to buy a flat? Weigh both.",
];

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Text {
    Prose,
    Code,
    Chat,
    Foreign,
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// `count` pieces from all over a text.
fn excerpts(text: &[char], count: usize, length: usize) -> Vec<String> {
    let start = |nth: usize| (2 * nth + 1) * text.len().saturating_sub(length) / (2 * count);
    (0..count).map(|nth| text[start(nth)..].iter().take(length).collect()).collect()
}

fn in_turns(lists: &[Vec<String>]) -> String {
    let turns = (0..lists[0].len()).flat_map(|nth| lists.iter().map(move |list| &list[nth][..]));
    turns.collect::<Vec<_>>().join("\n")
}

fn read(path: &Path, flag: &str) -> Result<Vec<char>> {
    let text = std::fs::read_to_string(path);
    Ok(text
        .map_err(|error| format!("{}: {error}. Name a text with {flag}", path.display()))?
        .chars()
        .collect())
}

impl Bench<'_> {
    pub fn chunks(&self, text: Text) -> usize {
        usize::from(self.args.chunks) / if matches!(text, Text::Prose | Text::Code) { 1 } else { 4 }
    }

    pub fn calibration(&self) -> Result<PathBuf> {
        self.kept("calibration.txt", |out| {
            let prose = read(&self.args.prose, "--prose")?;
            let count = CALIBRATION_CHUNKS / 2;
            let parts = [
                excerpts(&prose[..prose.len() / 2], count, 2100),
                excerpts(&self.code("src", "cpp")?, count, 850),
                excerpts(&self.code("conversion", "py")?, count, 850),
            ];
            Ok(std::fs::write(out, in_turns(&parts))?)
        })
    }

    pub fn text(&self, text: Text) -> Result<PathBuf> {
        self.kept(&format!("{text}.txt"), |out| {
            let chunks = self.chunks(text);
            let written = match text {
                Text::Prose => {
                    let prose = read(&self.args.prose, "--prose")?;
                    in_turns(&[excerpts(&prose[prose.len() / 2..], 2 * chunks, 1300)])
                }
                Text::Code => in_turns(&[
                    excerpts(&self.code("common", "cpp")?, chunks, 1100),
                    excerpts(&self.code("gguf-py/gguf", "py")?, chunks, 1100),
                ]),
                Text::Chat => self.chat(chunks)?,
                Text::Foreign => {
                    let path = self.args.foreign.as_ref().ok_or("name a text with --foreign")?;
                    in_turns(&[excerpts(&read(path, "--foreign")?, 2 * chunks, 1300)])
                }
            };
            Ok(std::fs::write(out, written)?)
        })
    }

    /// Some of llama.cpp's own source, as a text of code.
    fn code(&self, folder: &str, ending: &str) -> Result<Vec<char>> {
        let entries = self.args.contest.peers.llama_source().join(folder).read_dir()?;
        let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        paths.retain(|path| path.extension().is_some_and(|own| own == ending));
        paths.sort();
        Ok(paths.iter().map(std::fs::read_to_string).collect::<std::io::Result<String>>()?.chars().collect())
    }

    /// The model's answers, each after its question. In q4_k_m it writes the same kind of text, three times as fast.
    fn chat(&self, chunks: usize) -> Result<String> {
        let mut text = String::new();
        let writer = self
            .kept("writer.gguf", |out| self.convert(out).args(["--quant", "q4_k_m"]).captured().map(drop))?;
        for (seed, question) in QUESTIONS.iter().cycle().enumerate() {
            // No chunk of English has this many bytes.
            if text.len() > 3000 * chunks {
                break;
            }
            let mut generate = Command::new(&self.binary);
            generate.arg("generate").arg(&writer).args(["--prompt", question, "--max-tokens", "300"]);
            let answer = generate.args(["--seed", &seed.to_string()]).text()?;
            text += &format!("User: {question}\nAssistant: {answer}\n");
        }
        Ok(text)
    }
}
