//! Keeps a mixture's experts in the host's memory, and those that recent tokens chose on the card. The GPU runs the
//! cache itself, between a router and its matmuls: `admit.wgsl` finds slots for the misses, and `fetch.wgsl` copies
//! them over the bus. In a small step the matmuls do that themselves, and leave a share to `host`.
//! Invariant: a result's bits do not depend on what the cache held.

pub mod host;
mod layout;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use hf2q_graph::Error;
use wgpu::Buffer;

use self::host::mailbox::MOST_PICKS;
use self::host::{Helpers, Helping, Homes};
pub use self::layout::{CacheLayout, MOST_EXPERTS, expert_bytes};
use crate::device::context::Context;

/// The words of a bank's index before each expert's slot: its first expert's id, and its clock.
pub const INDEX_HEAD: usize = 2;

/// The words of [`CacheBuffer::Orders`].
pub mod orders {
    /// The host's parts of the misses, which it writes before each step.
    pub const SHARE_AT: usize = 0;
    /// The stamp of a request for a bank's first weight. Each admission raises it.
    pub const STAMP_AT: usize = 1;
    /// Whether the host has any part of the picks.
    pub const ASKS_AT: usize = 2;
    /// For each pick, zero if it is a hit, or else bit 7 and the host's parts of it.
    pub const PICKS_AT: usize = 4;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CacheBuffer {
    /// All of one weight of a bank, in the host's memory.
    Home {
        bank: usize,
        weight: usize,
    },
    /// That weight's part of every slot.
    Slots {
        pool: usize,
        weight: usize,
    },
    /// After its head, the slot in which each of a bank's experts was last, and then each one's merit.
    Index {
        bank: usize,
    },
    /// For each slot, the id of the expert in it, or zero, and that expert's merit.
    Tenants {
        pool: usize,
    },
    /// Who computes each pick of a small step.
    Orders,
    /// The two sides of the mailbox.
    Requests,
    Answers,
}

#[derive(Default)]
pub struct ExpertCache {
    pub layout: CacheLayout,
    buffers: Mutex<HashMap<CacheBuffer, Buffer>>,
    homes: Mutex<Option<Arc<Homes>>>,
    /// Decided by the first plan.
    pub helpers: OnceLock<Option<Helpers>>,
    turn: Mutex<()>,
}

impl ExpertCache {
    pub fn new(layout: CacheLayout) -> Self {
        Self { layout, ..Self::default() }
    }

    /// Held while a step is submitted, so that no other plan evicts an expert between its fetch and its matmuls.
    pub fn turn(&self) -> Option<MutexGuard<'_, ()>> {
        (!self.layout.pools.is_empty()).then(|| self.turn.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Gives the host its share of the step that is submitted next. Its threads listen while the result lives.
    pub fn ask_for_help(&self, context: &Context) -> Result<Option<Helping>, Error> {
        let Some(Some(helpers)) = self.helpers.get() else { return Ok(None) };
        let (share, helping) = helpers.begin_step();
        self.set_share(context, share)?;
        Ok(helping)
    }

    pub fn set_share(&self, context: &Context, parts: usize) -> Result<(), Error> {
        let buffer = self.buffer(context, CacheBuffer::Orders)?;
        context.queue.write(&buffer, 4 * orders::SHARE_AT as u64, &(parts as u32).to_ne_bytes());
        Ok(())
    }

    /// Filled at their first use.
    pub fn homes(&self, context: &Context) -> Result<Arc<Homes>, Error> {
        Ok(match &mut *self.homes.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(homes) => homes.clone(),
            none => none.insert(Arc::new(Homes::new(context, &self.layout.banks)?)).clone(),
        })
    }

    /// Made by the first plan that binds it.
    pub fn buffer(&self, context: &Context, which: CacheBuffer) -> Result<Buffer, Error> {
        Ok(match self.buffers.lock().unwrap_or_else(PoisonError::into_inner).entry(which) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => entry.insert(self.make(context, which)?).clone(),
        })
    }

    fn make(&self, context: &Context, which: CacheBuffer) -> Result<Buffer, Error> {
        let CacheLayout { banks, pools, .. } = &self.layout;
        match which {
            CacheBuffer::Home { bank, weight } => {
                Ok(self.homes(context)?.weights[bank][weight].buffer().clone())
            }
            CacheBuffer::Requests => Ok(self.homes(context)?.mailbox.requests.buffer().clone()),
            CacheBuffer::Answers => Ok(self.homes(context)?.mailbox.answers.buffer().clone()),
            CacheBuffer::Orders => {
                context.storage("the expert cache's orders", 4 * (orders::PICKS_AT + MOST_PICKS) as u64)
            }
            CacheBuffer::Slots { pool, weight } => {
                let bank = &banks[pools[pool].banks[0]];
                let bytes = pools[pool].slots * expert_bytes(bank, &bank.weights[weight]);
                context.storage("the expert cache", bytes as u64)
            }
            CacheBuffer::Index { bank } => {
                let experts = banks[bank].experts;
                let mut words = vec![0; INDEX_HEAD + 2 * experts];
                // A pool's banks are alike, so no two of its experts have one id.
                words[0] = (1 + bank * experts) as u32;
                context.filled("the expert cache's index", &words)
            }
            CacheBuffer::Tenants { pool } => {
                context.storage("the expert cache's index", 8 * pools[pool].slots as u64)
            }
        }
    }
}
