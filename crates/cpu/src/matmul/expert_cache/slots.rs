//! Decides which experts a pool's slots hold.
//!
//! An expert's uses are counted with a half-life, and the count outlives its eviction. Its *merit* is the step until
//! which that count stays above one, so merits compare without being decayed.

/// In steps.
const HALF_LIFE: f64 = 64.0;

/// An expert, by its bank's number and its own.
pub type Tenant = (usize, usize);

/// What is known of one bank's experts.
pub struct BankIndex {
    /// The slot in which each was last. It is still there if the slot says so.
    slots: Vec<usize>,
    merits: Vec<f64>,
    steps: f64,
}

impl BankIndex {
    pub fn new(experts: usize) -> Self {
        Self { slots: vec![0; experts], merits: vec![f64::NEG_INFINITY; experts], steps: 0.0 }
    }

    pub fn count_uses(&mut self, chosen: &[usize]) {
        self.steps += 1.0;
        for &expert in chosen {
            let count = ((self.merits[expert] - self.steps) / HALF_LIFE).exp2();
            self.merits[expert] = self.steps + HALF_LIFE * (count + 1.0).log2();
        }
    }
}

pub struct Slots {
    tenants: Vec<Option<Tenant>>,
    candidates: Vec<(f64, usize)>,
}

impl Slots {
    pub fn new(count: usize) -> Self {
        Self { tenants: vec![None; count], candidates: Vec::with_capacity(count) }
    }

    pub fn find(&self, indexes: &[BankIndex], tenant: Tenant) -> Option<usize> {
        let slot = indexes[tenant.0].slots[tenant.1];
        (self.tenants[slot] == Some(tenant)).then_some(slot)
    }

    /// Empties so many slots of the least merit, but none that `is_needed`, and returns them in their order.
    pub fn vacate(
        &mut self,
        indexes: &[BankIndex],
        count: usize,
        is_needed: impl Fn(Tenant) -> bool,
    ) -> Vec<usize> {
        self.candidates.clear();
        self.candidates.extend(self.tenants.iter().enumerate().filter_map(|(slot, tenant)| match *tenant {
            None => Some((f64::NEG_INFINITY, slot)),
            Some(tenant) if is_needed(tenant) => None,
            Some((bank, expert)) => Some((indexes[bank].merits[expert].max(f64::MIN), slot)),
        }));
        self.candidates.select_nth_unstable_by(count - 1, |a, b| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1)));
        let mut vacated: Vec<usize> = self.candidates[..count].iter().map(|&(_, slot)| slot).collect();
        vacated.sort_unstable();
        for &slot in &vacated {
            self.tenants[slot] = None;
        }
        vacated
    }

    pub fn fill(&mut self, indexes: &mut [BankIndex], slot: usize, tenant: Tenant) {
        self.tenants[slot] = Some(tenant);
        indexes[tenant.0].slots[tenant.1] = slot;
    }
}

#[cfg(test)]
mod tests {
    use hf2q_graph::check::Random;

    use super::*;

    /// The share of choices that were hits, over eight layers of 64 experts with a quarter of them cached.
    fn hit_rate(mut choose: impl FnMut(&mut Random) -> usize) -> f64 {
        let r = &mut Random::new(1);
        let mut indexes: Vec<BankIndex> = (0..8).map(|_| BankIndex::new(64)).collect();
        let mut slots = Slots::new(128);
        let mut hits = 0;
        for step in 0..2000 {
            for bank in 0..8 {
                let expert = choose(r);
                indexes[bank].count_uses(&[expert]);
                if slots.find(&indexes, (bank, expert)).is_some() {
                    hits += usize::from(step >= 1000);
                } else {
                    let slot = slots.vacate(&indexes, 1, |_| false)[0];
                    slots.fill(&mut indexes, slot, (bank, expert));
                }
            }
        }
        hits as f64 / 8000.0
    }

    #[test]
    fn the_cache_keeps_the_experts_that_are_chosen_most() {
        let even = hit_rate(|r| r.below(64));
        assert!((0.22..0.28).contains(&even), "{even}");
        // Knowing the eight favourites would give 74%.
        let skewed = hit_rate(|r| if r.below(10) < 7 { r.below(8) } else { 8 + r.below(56) });
        assert!(skewed > 0.7, "{skewed}");
    }
}
