//! Pages and fold slots, and the sequences that hold them.
//!
//! The bytes are on a device; this crate decides which page or slot belongs to whom.
//! Invariant: each is either free or in exactly one sequence, and comes back when that is dropped.

mod pool;
mod sequence;

pub use pool::{OutOfPages, PagePool, Room};
pub use sequence::Sequence;
