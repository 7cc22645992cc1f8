//! The host's share of a small step's misses. Its threads compute sums from the pinned copy, while the card computes
//! the hits and reads the other misses over the bus. `misses.wgsl` is the card's side.
//!
//! Invariant: the host's sums have the card's bits, and the card computes whatever the host is late with. So neither
//! the share nor any timing changes a result.

mod balance;
#[cfg(target_arch = "x86_64")]
mod blocks;
mod helpers;
mod homes;
#[cfg(target_arch = "x86_64")]
mod lanes;
pub mod mailbox;
#[cfg_attr(not(target_arch = "x86_64"), path = "no_sums.rs")]
mod sums;

pub use self::helpers::{Helpers, Helping};
pub use self::homes::{Homes, Portion, Worker};
pub use self::sums::can_sum;
