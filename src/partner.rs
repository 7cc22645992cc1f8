//! Whoever answers: a model in this process, or a server.

use std::fmt;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use hf2q_engine::images::Image;
use hf2q_engine::{Request, Role, Summary};

/// How long a listener waits between looks at an answer.
pub const GLANCE: Duration = Duration::from_millis(4);

#[derive(Clone)]
pub struct ChatTurn {
    pub role: Role,
    pub text: String,
    pub reasoning: String,
    /// They come before the text.
    pub images: Vec<Image>,
    /// Who wrote an answer.
    pub model: String,
}

impl ChatTurn {
    pub fn new(role: Role, text: String) -> Self {
        Self { role, text, reasoning: String::new(), images: Vec::new(), model: String::new() }
    }
}

pub fn data_url(image: &Image) -> String {
    let kind = match image.bytes() {
        [0x89, ..] => "png",
        [b'G', ..] => "gif",
        [b'R', ..] => "webp",
        _ => "jpeg",
    };
    format!("data:image/{kind};base64,{}", BASE64_STANDARD.encode(image.bytes()))
}

pub enum ReplyPart {
    Reasoning(String),
    Text(String),
    End(Ending),
}

pub enum Ending {
    Whole(Figures),
    Stopped,
    TooLong(String),
    Failed(String),
}

#[derive(Default)]
pub struct Figures {
    pub prompt: usize,
    pub cached: usize,
    pub seconds_to_first: f64,
    pub tokens: usize,
    /// Tokens a second, after the first.
    pub speed: f64,
    pub drafted: usize,
    pub accepted: usize,
    pub was_cut: bool,
    /// The prompt's ids and the answer's, where a server was asked for them.
    pub prompt_ids: Vec<u32>,
    pub ids: Vec<u32>,
}

impl Figures {
    pub fn of(summary: &Summary) -> Self {
        Self {
            prompt: summary.prompt,
            cached: summary.cached,
            seconds_to_first: summary.time_to_first.as_secs_f64(),
            tokens: summary.generated,
            speed: summary.decode_rate(),
            drafted: summary.drafted,
            accepted: summary.accepted,
            was_cut: !summary.reason.is_whole(),
            ..Self::default()
        }
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { prompt, cached, seconds_to_first, tokens, speed, drafted, accepted, was_cut, .. } = self;
        write!(
            f,
            "{speed:.1} tokens/s · wrote {tokens} · read {prompt} ({cached} cached) in {seconds_to_first:.2} s"
        )?;
        if *drafted > 0 {
            write!(f, " · kept {accepted} of {drafted} drafts")?;
        }
        f.write_str(if *was_cut { " · cut at the limit" } else { "" })
    }
}

/// Gives the answer's next part, or `None` if that is not there yet. Dropping it cancels the answer.
pub type ReplyStream = Box<dyn FnMut() -> Option<ReplyPart>>;

pub trait Partner {
    fn name(&self) -> &str;

    /// Whether it takes images.
    fn sees(&self) -> bool;

    /// `settings` has everything but the prompt and its images.
    fn ask(&self, turns: &[&ChatTurn], settings: &Request) -> ReplyStream;
}
