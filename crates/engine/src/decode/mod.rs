//! From a row of logits to a token and its text.

pub(crate) mod answer;
pub(crate) mod constraint;
mod grammar;
pub(crate) mod job;
pub(crate) mod sampler;
pub(crate) mod stop;
