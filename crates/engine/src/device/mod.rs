//! Where models run.

mod arrange;
pub(crate) mod compute;
mod split;
