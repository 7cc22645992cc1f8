//! Speculative decoding: a drafter guesses the next tokens, and one step of the model checks them all.
//! Invariant: every token is the model's own choice, made from the logits that plain decoding would give. Drafts
//! decide only how many of those choices a step yields.

mod controller;
mod costs;
mod drafter;

mod head;
mod links;
mod lookup;
mod odds;
mod plan;
mod probe;
mod saved;
mod small_model;
mod speculator;

mod verifier;

pub(crate) use self::drafter::DecodingRequest;
#[cfg(test)]
pub(crate) use self::drafter::{DraftEffort, Drafter, Offer};
#[cfg(test)]
pub(crate) use self::lookup::Lookup;
pub(crate) use self::plan::SpeculationPlan;
pub use self::probe::Probe;
pub(crate) use self::speculator::Speculator;
pub(crate) use self::verifier::Verifier;
