//! Leaves a mixture's experts in their file, and keeps those that recent tokens chose in a bounded cache.
//! A slot holds one expert's panels of every weight, as loading the whole model would have packed them.

mod slots;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::iter::zip;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use hf2q_graph::{Error, ExpertBank, ExpertCacheSize, ExpertPool, Graph, Weight};

use self::slots::{BankIndex, Slots};
use super::{ExpertChoices, Panels};
use crate::memory::Disjoint;
use crate::pool::ThreadPool;
use crate::simd::LANES;

/// The most that is asked of the disk before it is needed. It lies in the page cache until then.
const READ_AHEAD_BYTES: usize = 32 << 20;
/// The most that one thread reads and packs at a time.
const PIECE_BYTES: usize = 1 << 20;
/// A step with more rows is taken for a prompt's. Those choose nearly every expert, so counting their uses would
/// have each layer evict the next one's.
const DECODING_ROWS: usize = 32;

pub struct ExpertCache {
    banks: Vec<ExpertBank>,
    pools: Vec<ExpertPool>,
    /// For each weight's identity, its bank and its place among that bank's weights.
    places: HashMap<u64, (usize, usize)>,
    allows_int16: bool,
    /// Made by the first step.
    held: Mutex<Option<Held>>,
}

struct Held {
    indexes: Vec<BankIndex>,
    /// Each pool's slots, and its panels of each weight.
    pools: Vec<(Slots, Vec<Panels>)>,
    /// Each thread's copy of what it read.
    buffers: Vec<Vec<u8>>,
    /// The latest route, with each expert's slot in place of its number.
    route: Vec<f32>,
}

/// Some panels of one weight of an expert that is on its way to a slot.
struct Piece {
    expert: usize,
    slot: usize,
    weight: usize,
    panels: Range<usize>,
}

/// The experts of a route, which stay in the cache while this lives.
pub struct Fetched<'a> {
    held: MutexGuard<'a, Option<Held>>,
    pool: usize,
    chosen: usize,
}

fn slot_bytes(bank: &ExpertBank, allows_int16: bool) -> u64 {
    bank.weights
        .iter()
        .map(|weight| Panels::bytes(weight, weight.rows() / bank.experts, allows_int16) as u64)
        .sum()
}

impl ExpertCache {
    /// With `spare` bytes more than the least that a graph's banks need.
    pub fn new(graph: &Graph, spare: u64, allows_int16: bool) -> Self {
        let banks = graph.expert_banks();
        let pools =
            ExpertPool::dividing(&banks, spare, |bank| slot_bytes(bank, allows_int16), |_| usize::MAX);
        let places = ExpertPool::places(&pools, &banks);
        Self { banks, pools, places, allows_int16, held: Mutex::default() }
    }

    /// The bank of a cached weight, and its place among that bank's weights.
    pub fn place_of(&self, weight: &Weight) -> Option<(usize, usize)> {
        self.places.get(&weight.identity()).copied()
    }

    pub fn size(&self) -> ExpertCacheSize {
        let size = ExpertPool::size(&self.pools, &self.banks, |bank| slot_bytes(bank, self.allows_int16));
        let on_its_way = (READ_AHEAD_BYTES as u64).min(size.whole_bytes / 32);
        ExpertCacheSize { bytes: size.bytes + on_its_way, ..size }
    }

    fn pool_of(&self, bank: usize) -> usize {
        ExpertPool::serving(&self.pools, bank)
    }

    fn empty(&self, threads: usize) -> Result<Held, Error> {
        let pool = |pool: &ExpertPool| {
            let bank = &self.banks[pool.banks[0]];
            let panels = |weight| Panels::empty(weight, bank.experts, pool.slots, self.allows_int16);
            Ok((Slots::new(pool.slots), bank.weights.iter().map(panels).collect::<Result<_, Error>>()?))
        };
        Ok(Held {
            indexes: self.banks.iter().map(|bank| BankIndex::new(bank.experts)).collect(),
            pools: self.pools.iter().map(pool).collect::<Result<_, Error>>()?,
            buffers: vec![Vec::new(); threads],
            route: Vec::new(),
        })
    }

    /// Reads those of a route's experts that are missing. `is_new` unless an earlier matmul had this route.
    pub fn fetch(
        &self,
        threads: &ThreadPool,
        bank: usize,
        route: ExpertChoices,
        is_new: bool,
    ) -> Result<Fetched<'_>, Error> {
        let mut guard = self.held.lock().unwrap_or_else(PoisonError::into_inner);
        let held = match &mut *guard {
            Some(held) => held,
            none => none.insert(self.empty(threads.threads())?),
        };
        let pool = self.pool_of(bank);
        let rows = route.rows.chunks_exact(2 * route.chosen);
        let is_decoding = rows.len() <= DECODING_ROWS;
        let mut chosen: Vec<usize> =
            rows.flat_map(|row| &row[..route.chosen]).map(|&expert| expert as usize).collect();
        chosen.sort_unstable();
        chosen.dedup();
        if is_new && is_decoding && !chosen.is_empty() {
            held.indexes[bank].count_uses(&chosen);
        }

        let misses = self.missing(held, bank, chosen.iter().copied());
        if !misses.is_empty() {
            let is_needed = |(own, expert)| own == bank && chosen.binary_search(&expert).is_ok();
            let vacant = held.pools[pool].0.vacate(&held.indexes, misses.len(), is_needed);
            self.read(threads, held, bank, zip(misses.iter().copied(), vacant.iter().copied()))?;
            for (expert, slot) in zip(misses, vacant) {
                held.pools[pool].0.fill(&mut held.indexes, slot, (bank, expert));
            }
        }
        if is_new && 2 * chosen.len() > self.banks[bank].experts {
            self.read_next_bank_ahead(held, bank);
        }

        route.rows.clone_into(&mut held.route);
        for expert in held.route.chunks_exact_mut(2 * route.chosen).flat_map(|row| &mut row[..route.chosen]) {
            let slot = held.pools[pool].0.find(&held.indexes, (bank, *expert as usize));
            *expert = slot.expect("a chosen expert has been read") as f32;
        }
        Ok(Fetched { held: guard, pool, chosen: route.chosen })
    }

    fn missing(&self, held: &Held, bank: usize, experts: impl Iterator<Item = usize>) -> Vec<usize> {
        let slots = &held.pools[self.pool_of(bank)].0;
        experts.filter(|&expert| slots.find(&held.indexes, (bank, expert)).is_none()).collect()
    }

    /// A step that chose most of one bank will choose most of the next, so the disk starts on that during the matmuls.
    fn read_next_bank_ahead(&self, held: &Held, bank: usize) {
        let Some(next) = self.banks.get(bank + 1).filter(|next| self.place_of(&next.weights[0]).is_some())
        else {
            return;
        };
        let misses = self.missing(held, bank + 1, 0..next.experts);
        for expert in misses.into_iter().take(READ_AHEAD_BYTES / slot_bytes(next, self.allows_int16) as usize)
        {
            for weight in &next.weights {
                let rows = weight.rows() / next.experts;
                weight.read_ahead(expert * rows..(expert + 1) * rows);
            }
        }
    }

    /// Reads each expert into its slot, on every thread, while the disk works on those that follow.
    fn read(
        &self,
        threads: &ThreadPool,
        held: &mut Held,
        bank: usize,
        moves: impl Iterator<Item = (usize, usize)>,
    ) -> Result<(), Error> {
        let ExpertBank { experts, weights } = &self.banks[bank];
        let mut pieces = Vec::new();
        for (expert, slot) in moves {
            for (nth, weight) in weights.iter().enumerate() {
                let count = (weight.rows() / experts).div_ceil(LANES);
                let each = (PIECE_BYTES / (LANES * weight.row_bytes())).max(1);
                let piece =
                    |first| Piece { expert, slot, weight: nth, panels: first..count.min(first + each) };
                pieces.extend((0..count).step_by(each).map(piece));
            }
        }
        let rows_of = |piece: &Piece| {
            let rows = weights[piece.weight].rows() / experts;
            let row = |panel: usize| piece.expert * rows + rows.min(panel * LANES);
            row(piece.panels.start)..row(piece.panels.end)
        };
        let read_ahead = |piece: &Piece| weights[piece.weight].read_ahead(rows_of(piece));
        let ahead = READ_AHEAD_BYTES / PIECE_BYTES;
        pieces.iter().take(ahead).for_each(read_ahead);

        let panels = held.pools[self.pool_of(bank)].1.iter_mut();
        let targets: Vec<_> =
            panels.map(Panels::packing).map(|(packer, words)| (packer, Disjoint::new(words))).collect();
        let failure = OnceLock::new();
        threads.for_each(pieces.len(), &mut held.buffers, |buffer, nth| {
            if failure.get().is_some() {
                return;
            }
            if let Some(later) = pieces.get(nth + ahead) {
                read_ahead(later);
            }
            let piece = &pieces[nth];
            let (packer, words) = &targets[piece.weight];
            let place = packer.words_of(piece.slot, piece.panels.clone());
            match weights[piece.weight].read_rows(rows_of(piece), buffer) {
                // SAFETY: each piece is taken once, and no two have the same panels of a slot.
                Ok(()) => packer.pack(buffer, unsafe { words.part(place.start, place.len()) }),
                Err(cause) => {
                    let weight = weights[piece.weight].name().to_owned();
                    _ = failure.set(Error::Unreadable { weight, cause: cause.to_string() });
                }
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }
}

impl Fetched<'_> {
    fn held(&self) -> &Held {
        self.held.as_ref().expect("a fetch has made it")
    }

    /// Those that stand for a weight of the bank, with a matrix for each slot.
    pub fn panels(&self, planned: &Panels) -> &Panels {
        let (_, weight) = planned.cached.expect("the weights of one route are in one bank");
        &self.held().pools[self.pool].1[weight]
    }

    pub fn route(&self) -> ExpertChoices<'_> {
        ExpertChoices { rows: &self.held().route, chosen: self.chosen }
    }
}
