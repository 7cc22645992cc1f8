//! The experts of a mixture, as the units that a device may hold or leave elsewhere.

use std::collections::{HashMap, HashSet};
use std::iter::Sum;

use crate::{Graph, Op, ValueId, Weight};

/// The experts that one router chooses among. Each has an equal share of the rows of every weight.
#[derive(Clone, Debug)]
pub struct ExpertBank {
    pub experts: usize,
    pub weights: Vec<Weight>,
}

impl ExpertBank {
    /// Whether an expert of one fits exactly where an expert of the other does.
    pub fn is_like(&self, other: &Self) -> bool {
        let form = |weight: &Weight| (weight.ty(), weight.rows(), weight.columns());
        self.experts == other.experts && self.weights.iter().map(form).eq(other.weights.iter().map(form))
    }
}

/// Room in an expert cache for the experts of banks that are alike. A *slot* holds one expert of any of them.
/// Invariant: there is a slot for every expert of one bank, so any step's choices fit.
#[derive(Clone, Debug)]
pub struct ExpertPool {
    /// By their places in the list that was divided.
    pub banks: Vec<usize>,
    pub slots: usize,
}

impl ExpertPool {
    /// Pools that hold equal shares of their banks, in `spare` bytes more than the least that they need. `most_slots`
    /// must allow a whole bank. A bank that is alone of its kind would fill a pool, so it gets none.
    pub fn dividing(
        banks: &[ExpertBank],
        spare: u64,
        slot_bytes: impl Fn(&ExpertBank) -> u64 + Copy,
        most_slots: impl Fn(&ExpertBank) -> usize,
    ) -> Vec<Self> {
        const SHARES: usize = 4096;
        let mut kinds: Vec<Vec<usize>> = Vec::new();
        for (nth, bank) in banks.iter().enumerate() {
            match kinds.iter_mut().find(|kind| banks[kind[0]].is_like(bank)) {
                Some(kind) => kind.push(nth),
                None => kinds.push(vec![nth]),
            }
        }
        kinds.retain(|kind| kind.len() > 1);
        let with_share = |share: usize| {
            let mut pools = Vec::new();
            for kind in &kinds {
                let first = &banks[kind[0]];
                let slots_for = |count: usize| (count * first.experts * share / SHARES).max(first.experts);
                let is_enough = |&count: &usize| slots_for(kind.len().div_ceil(count)) <= most_slots(first);
                let count = (1..=kind.len()).find(is_enough).expect("a pool may hold one bank");
                pools.extend((0..count).map(|nth| {
                    let banks: Vec<usize> = kind[nth..].iter().step_by(count).copied().collect();
                    Self { slots: slots_for(banks.len()), banks }
                }));
            }
            pools
        };
        let bytes = |share| Self::size(&with_share(share), banks, slot_bytes).bytes;
        let most = bytes(0).saturating_add(spare);
        let shares: Vec<usize> = (1..=SHARES).collect();
        with_share(shares.partition_point(|&share| bytes(share) <= most))
    }

    pub fn size(
        pools: &[Self],
        banks: &[ExpertBank],
        slot_bytes: impl Fn(&ExpertBank) -> u64,
    ) -> ExpertCacheSize {
        let size = |pool: &Self| {
            let bank = &banks[pool.banks[0]];
            let [bytes, whole_bytes] =
                [pool.slots, pool.banks.len() * bank.experts].map(|slots| slots as u64 * slot_bytes(bank));
            ExpertCacheSize { bytes, whole_bytes }
        };
        pools.iter().map(size).sum()
    }

    /// The place of the pool that has this bank.
    pub fn serving(pools: &[Self], bank: usize) -> usize {
        pools.iter().position(|pool| pool.banks.contains(&bank)).expect("a cached bank has a pool")
    }

    /// By the identity of each weight in the pools: its bank, and its place among that bank's weights.
    pub fn places(pools: &[Self], banks: &[ExpertBank]) -> HashMap<u64, (usize, usize)> {
        let of_bank = |&bank: &usize| {
            banks[bank].weights.iter().enumerate().map(move |(nth, weight)| (weight.identity(), (bank, nth)))
        };
        pools.iter().flat_map(|pool| &pool.banks).flat_map(of_bank).collect()
    }
}

/// How much of the experts a device's cache holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ExpertCacheSize {
    pub bytes: u64,
    /// What all the experts that it serves would take.
    pub whole_bytes: u64,
}

impl ExpertCacheSize {
    pub fn percent(self) -> u64 {
        (100 * self.bytes / self.whole_bytes.max(1)).min(100)
    }
}

impl Sum for ExpertCacheSize {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        let add =
            |a: Self, b: Self| Self { bytes: a.bytes + b.bytes, whole_bytes: a.whole_bytes + b.whole_bytes };
        sizes.fold(Self::default(), add)
    }
}

impl Graph {
    /// In the order of their first use. A weight that two routers share is in the bank of the first.
    pub fn expert_banks(&self) -> Vec<ExpertBank> {
        let mut seen = HashSet::new();
        let mut banks: Vec<(ValueId, ExpertBank)> = Vec::new();
        for node in self.nodes() {
            let Op::RoutedMatmul { route, ref weight, experts, .. } = node.op else { continue };
            if !seen.insert(weight.identity()) {
                continue;
            }
            match banks.iter_mut().find(|(own, _)| *own == route) {
                Some((_, bank)) => bank.weights.push(weight.clone()),
                None => banks.push((route, ExpertBank { experts, weights: vec![weight.clone()] })),
            }
        }
        banks.into_iter().map(|(_, bank)| bank).collect()
    }
}
