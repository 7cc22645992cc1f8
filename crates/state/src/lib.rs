//! Pages and recurrent slots, the sequences that hold them, and the prefix cache that keeps them afterwards.
//!
//! The bytes are on a device; this crate decides which unit belongs to whom.
//! Invariant: a unit is free exactly when nothing holds it, and rows that two holders share are never written.

mod cache;
mod content;
mod disk;
mod hit;
mod pool;
mod sequence;
mod tree;

pub use cache::PrefixCache;
pub use content::key_by_content;
pub use disk::{Disk, DiskError, Fingerprint, Persistence};
pub use hit::Hit;
pub use pool::{OutOfPages, PagePool, Room};
pub use sequence::Sequence;
pub use tree::{Salt, common_length};
