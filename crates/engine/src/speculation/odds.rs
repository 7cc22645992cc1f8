//! How often a drafter is right, by how long it has just been right: moving averages for one request, which lean
//! on slower ones for all requests.

use super::drafter::DraftEffort;

/// The shortest run in each grade.
const GRADES: [usize; 7] = [0, 1, 2, 3, 5, 9, 17];
/// What a lookup is taken to reach in each, before anything is seen. A network starts hopeful, so that it is tried.
const LOOKUP: [f64; 7] = [0.0, 0.12, 0.3, 0.45, 0.6, 0.75, 0.9];
const NETWORK: f64 = 0.7;

#[derive(Clone, Copy, Debug, Default)]
struct HitRate {
    hits: f64,
    tries: f64,
}

impl HitRate {
    fn add(&mut self, hit: bool, memory: f64) {
        let kept = 1.0 - memory.recip();
        self.hits = self.hits * kept + f64::from(u8::from(hit));
        self.tries = self.tries * kept + 1.0;
    }

    /// `prior` counts as `weight` tries.
    fn rate(self, prior: f64, weight: f64) -> f64 {
        (self.hits + prior * weight) / (self.tries + weight)
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct HitRates([HitRate; GRADES.len()]);

impl HitRates {
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(|tally| tally.tries == 0.0)
    }
}

/// One drafter's record with one request.
pub(super) struct Odds<'a> {
    pub effort: DraftEffort,
    pub overall: &'a HitRates,
    pub own: &'a HitRates,
}

fn grade(run: usize) -> usize {
    GRADES.partition_point(|&least| least <= run) - 1
}

/// Counts a draft that followed `run` right ones.
pub(super) fn count(overall: &mut HitRates, own: &mut HitRates, run: usize, hit: bool) {
    overall.0[grade(run)].add(hit, 256.0);
    own.0[grade(run)].add(hit, 24.0);
}

impl Odds<'_> {
    /// The chance that a draft is right, if the `run` before it were.
    pub fn chance(&self, run: usize) -> f64 {
        let rate = |grade: usize, prior: f64, weight| {
            self.own.0[grade].rate(self.overall.0[grade].rate(prior, weight), 3.0)
        };
        match self.effort {
            DraftEffort::Free => rate(grade(run), LOOKUP[grade(run)], 6.0),
            // Where it has not been tried, it is taken to do as well as one draft sooner.
            _ => (0..=grade(run)).fold(NETWORK, |prior, grade| rate(grade, prior, 2.0)),
        }
    }
}
