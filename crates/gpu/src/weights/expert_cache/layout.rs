//! Chooses the banks that a card caches, and divides its memory among their pools. A pool has a buffer for each weight.

use std::collections::HashMap;

use hf2q_graph::{ExpertBank, ExpertCacheSize, ExpertPool, Graph, Weight};

use crate::weights::{TILE_ROWS, packed_bytes, pieces};

/// `admit.wgsl` has three words of a workgroup's memory for each.
pub const MOST_EXPERTS: usize = 1024;
/// `fetch.wgsl` has two bindings for each.
const MOST_WEIGHTS: usize = 4;

#[derive(Default)]
pub struct CacheLayout {
    pub banks: Vec<ExpertBank>,
    pub pools: Vec<ExpertPool>,
    places: HashMap<u64, (usize, usize)>,
}

/// One expert's part of a weight.
pub fn expert_bytes(bank: &ExpertBank, weight: &Weight) -> usize {
    packed_bytes(weight, weight.rows() / bank.experts)
}

fn slot_bytes(bank: &ExpertBank) -> u64 {
    bank.weights.iter().map(|weight| expert_bytes(bank, weight) as u64).sum()
}

fn whole_bytes(bank: &ExpertBank) -> u64 {
    slot_bytes(bank) * bank.experts as u64
}

fn can_cache(bank: &ExpertBank, binding_bytes: u64) -> bool {
    let is_whole_tiles = |weight: &Weight| (weight.rows() / bank.experts).is_multiple_of(TILE_ROWS);
    bank.experts <= MOST_EXPERTS
        && bank.weights.len() <= MOST_WEIGHTS
        && bank
            .weights
            .iter()
            .all(|weight| is_whole_tiles(weight) && pieces(weight, binding_bytes).len() == 1)
        && most_slots(bank, binding_bytes) >= bank.experts
}

fn most_slots(bank: &ExpertBank, binding_bytes: u64) -> usize {
    let largest = bank.weights.iter().map(|weight| expert_bytes(bank, weight)).max();
    (binding_bytes / largest.unwrap_or(1) as u64) as usize
}

impl CacheLayout {
    /// For as many of a graph's banks as `host_bytes` hold, with `spare` bytes more than the least that they need.
    pub fn new(graph: &Graph, spare: u64, host_bytes: u64, binding_bytes: u64) -> Self {
        let mut left = host_bytes;
        let mut banks = graph.expert_banks();
        banks.retain(|bank| {
            let rest = left.checked_sub(whole_bytes(bank)).filter(|_| can_cache(bank, binding_bytes));
            rest.inspect(|&rest| left = rest).is_some()
        });
        let divide = |banks: &[ExpertBank]| {
            ExpertPool::dividing(banks, spare, slot_bytes, |bank| most_slots(bank, binding_bytes))
        };
        // A bank that gets no pool stays on the card, and must not be pinned too.
        let places = ExpertPool::places(&divide(&banks), &banks);
        banks.retain(|bank| places.contains_key(&bank.weights[0].identity()));
        let pools = divide(&banks);
        Self { places: ExpertPool::places(&pools, &banks), banks, pools }
    }

    /// With a slot for every expert, which saves nothing but lets a check run the cache's kernels on a single bank.
    pub fn whole(graph: &Graph) -> Self {
        let banks = graph.expert_banks();
        let pool = |(nth, bank): (usize, &ExpertBank)| ExpertPool { banks: vec![nth], slots: bank.experts };
        let pools: Vec<ExpertPool> = banks.iter().enumerate().map(pool).collect();
        Self { places: ExpertPool::places(&pools, &banks), banks, pools }
    }

    /// The bank of a cached weight, and its place among that bank's weights.
    pub fn place_of(&self, weight: &Weight) -> Option<(usize, usize)> {
        self.places.get(&weight.identity()).copied()
    }

    pub fn pool_of(&self, bank: usize) -> usize {
        ExpertPool::serving(&self.pools, bank)
    }

    pub fn size(&self) -> ExpertCacheSize {
        ExpertPool::size(&self.pools, &self.banks, slot_bytes)
    }
}

#[cfg(test)]
mod tests {
    use hf2q_graph::check::{Random, mixture};
    use hf2q_quant::BlockType::{Q4_0, Q8_0};

    use super::*;

    #[test]
    fn any_layout_keeps_within_its_memory_and_has_room_for_a_whole_bank() {
        let graph = mixture(&[Q8_0, Q4_0, Q8_0, Q8_0, Q4_0, Q8_0, Q8_0], 16);
        let all: u64 = graph.expert_banks().iter().map(whole_bytes).sum();
        let r = &mut Random::new(3);
        let mut most_pools = 0;
        for _ in 0..200 {
            let [spare, host, binding] = [all, 2 * all, all / 3].map(|end| r.below(end as usize) as u64);
            let least = CacheLayout::new(&graph, 0, host, binding).size();
            let layout = CacheLayout::new(&graph, spare, host, binding);
            assert!(layout.size().bytes <= least.bytes + spare && layout.size().whole_bytes <= host);
            for ExpertPool { banks, slots } in &layout.pools {
                let bank = &layout.banks[banks[0]];
                let fits = |weight| (slots * expert_bytes(bank, weight)) as u64 <= binding;
                assert!(*slots >= bank.experts && bank.weights.iter().all(fits));
                assert!(banks.iter().all(|&nth| layout.banks[nth].is_like(bank)));
            }
            most_pools = most_pools.max(layout.pools.len());
        }
        assert!(most_pools > 2);
        let half = CacheLayout::new(&graph, all / 4, all, all).size();
        assert!(half.whole_bytes == all && half.percent() >= 50, "{half:?}");
    }
}
