//! Speculative decoding: a drafter guesses the next tokens, and one step of the model checks them all.
//! Invariant: every token is the model's own choice, made from the logits that plain decoding would give. Drafts
//! decide only how many of those choices a step yields.

mod controller;
mod costs;
mod drafter;
mod dump;
mod head;
mod lookup;
mod odds;
mod plan;
mod saved;
mod small_model;
mod speculator;
pub mod sweep;
mod verifier;

use std::fmt;
use std::str::FromStr;

pub(crate) use self::drafter::Stream;
#[cfg(test)]
pub(crate) use self::drafter::{Drafter, Effort, Offer};
pub use self::dump::Probe;
#[cfg(test)]
pub(crate) use self::lookup::Lookup;
pub(crate) use self::plan::Outfit;
pub(crate) use self::speculator::Speculator;
pub(crate) use self::verifier::Verifier;

/// The most rows of one sequence in a step: its last token, and its drafts. A GPU is exact up to here.
pub const MAX_BLOCK: usize = 16;

/// Which drafter guesses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speculate {
    /// For each sequence and step, the one that is measured to gain most, or none.
    #[default]
    Auto,
    Off,
    /// The model's own head, or Gemma's assistant.
    Mtp,
    DFlash,
    /// A smaller model.
    Draft,
    /// What followed the last few tokens earlier in the text.
    Ngram,
}

const NAMES: [(Speculate, &str); 6] = [
    (Speculate::Auto, "auto"),
    (Speculate::Off, "off"),
    (Speculate::Mtp, "mtp"),
    (Speculate::DFlash, "dflash"),
    (Speculate::Draft, "draft"),
    (Speculate::Ngram, "ngram"),
];

impl fmt::Display for Speculate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(NAMES[*self as usize].1)
    }
}

impl FromStr for Speculate {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = NAMES.into_iter().find(|(_, known)| known.eq_ignore_ascii_case(name.trim()));
        let unknown = || format!("`{name}` is not a drafter: use auto, off, mtp, dflash, draft or ngram");
        found.map(|(mode, _)| mode).ok_or_else(unknown)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Speculation {
    /// A drafter that is named always drafts. Give one in a file to [`Model::with_draft`](crate::Model::with_draft).
    pub mode: Speculate,
    /// Fixes the rows of a step, from 2 to [`MAX_BLOCK`]: the last token and its drafts. By default they are measured.
    pub block: Option<usize>,
}

impl Speculation {
    pub const OFF: Self = Self { mode: Speculate::Off, block: None };
}
