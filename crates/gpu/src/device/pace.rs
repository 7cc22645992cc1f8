//! Sizes submissions by how fast the device has been. Windows and Linux end one after about two seconds, and macOS
//! also ends one of a few hundred milliseconds that delays the display.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// How long a submission should take. Some kernels are several times slower than a step's average.
const SUBMISSION_TIME: Duration = Duration::from_millis(50);
/// The multiplications in a submission before any step has been timed.
const FIRST_WORK: u64 = 25_000_000_000;
/// With fewer, a slice of a matmul would leave a GPU idle.
const LEAST_WORK: u64 = 2_000_000_000;

pub struct Pace {
    work: AtomicU64,
    least_work: u64,
    most_work: u64,
}

impl Pace {
    /// A large card keeps to `most_work`, which takes it far less than any watchdog allows.
    pub fn new(most_work: u64, is_large: bool) -> Self {
        let least_work = if is_large { most_work } else { LEAST_WORK.min(most_work) };
        let work = FIRST_WORK.clamp(least_work, most_work);
        Self { work: AtomicU64::new(work), least_work, most_work }
    }

    /// The multiplications after which a submission ends.
    pub fn work(&self) -> u64 {
        self.work.load(Ordering::Relaxed)
    }

    /// Takes the multiplications of a step, and its time.
    pub fn record(&self, work: u64, time: Duration) {
        // A short step that fitted one submission is mostly overhead, and says nothing of the device's speed.
        if work < self.work() && time < SUBMISSION_TIME {
            return;
        }
        let fitting = work as f64 * SUBMISSION_TIME.div_duration_f64(time);
        self.work.store((fitting as u64).clamp(self.least_work, self.most_work), Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_submission_holds_what_the_device_does_in_fifty_milliseconds() {
        const BILLION: u64 = 1_000_000_000;
        // The billions of multiplications in a step, its milliseconds, and then the billions in a submission.
        let cases = [
            ("a slow GPU", 4000, 20_000, 10),
            ("a faster one", 4000, 2500, 80),
            ("one that is faster than the bound", 4000, 500, 100),
            ("a short step of decode", 8, 30, 25),
            ("a step of decode that is too long for one submission", 8, 100, 4),
            ("a stall", 8, 60_000, 2),
            ("a clock that did not move", 4000, 0, 100),
        ];
        for (why, work, milliseconds, want) in cases {
            let pace = Pace::new(100 * BILLION, false);
            pace.record(work * BILLION, Duration::from_millis(milliseconds));
            assert!(pace.work().abs_diff(want * BILLION) <= 1, "{why}: {}", pace.work());
        }
    }

    #[test]
    fn a_stall_does_not_shorten_a_large_cards_submissions() {
        let pace = Pace::new(1 << 42, true);
        pace.record(1 << 33, Duration::from_secs(1));
        assert_eq!(pace.work(), 1 << 42);
    }

    #[test]
    #[ignore = "needs a GPU or lavapipe"]
    fn a_step_that_is_timed_sets_the_pace() {
        use hf2q_graph::check::Trial;
        use hf2q_graph::{Graph, KvType};

        let gpu = crate::Gpu::open_with(true, crate::GpuOptions::default()).unwrap();
        let graph = Graph::build(|g| g.input(64) * 2.0);
        let mut trial = Trial::new(&gpu, &graph, KvType::F16).unwrap();
        gpu.context.pace.work.store(1, Ordering::Relaxed);
        trial.run(&[vec![1]]).unwrap();
        assert_eq!(gpu.context.pace.work(), LEAST_WORK);
    }
}
