//! What a step costs by its rows, measured as the engine runs. Costs are in steps of one row, since a machine's
//! speed drifts and a sequence's depth grows, and both move all steps together.

use std::time::Duration;

use crate::MAX_BLOCK;

/// What a further row is taken to add, until that is measured.
const FIRST_SLOPE: f64 = 0.12;
const LEAST_SLOPE: f64 = 0.02;
/// A figure is forgotten after some hundreds of steps of other sizes, so that a bad one is measured again.
const FADING: f64 = 0.996;
const FORGOTTEN: f64 = 0.25;
const MOST_WEIGHT: f64 = 4.0;
/// No one step moves a figure by more than this factor's logarithm times its gain.
const MOST_SURPRISE: f64 = 0.5;
const DRIFT_GAIN: f64 = 0.3;
/// The first step after a prompt is often slow.
const SETTLING: usize = 2;

#[derive(Clone, Copy, Default)]
struct Figure {
    cost: f64,
    weight: f64,
}

#[derive(Default)]
pub(super) struct Costs {
    /// The seconds that a step of one row takes now.
    unit: f64,
    /// By rows.
    figures: [Figure; MAX_BLOCK + 1],
    last_rows: usize,
    steps: usize,
}

impl Costs {
    pub fn is_settled(&self) -> bool {
        self.steps >= SETTLING
    }

    pub fn in_steps(&self, time: Duration) -> Option<f64> {
        (self.unit > 0.0).then(|| time.as_secs_f64() / self.unit)
    }

    /// Between measured sizes it is a straight line. More rows never cost less.
    pub fn of(&self, rows: usize) -> f64 {
        let known = |rows: usize| {
            let Figure { cost, weight } = self.figures[rows];
            (weight > FORGOTTEN).then_some((rows as f64, cost))
        };
        let (low, low_cost) = (2..=rows).rev().find_map(known).unwrap_or((1.0, 1.0));
        let above = || (rows + 1..=MAX_BLOCK).filter_map(known);
        let slope = match above().next() {
            Some((high, high_cost)) => (high_cost - low_cost) / (high - low),
            None if low > 1.0 => ((low_cost - 1.0) / (low - 1.0)).max(LEAST_SLOPE),
            None => FIRST_SLOPE,
        };
        above().fold(low_cost + slope * (rows as f64 - low), |cost, (_, high)| cost.min(high)).max(1.0)
    }

    pub fn record(&mut self, rows: usize, took: Duration) {
        let seconds = took.as_secs_f64().max(1e-9);
        let expected = self.of(rows);
        let is_repeat = std::mem::replace(&mut self.last_rows, rows) == rows;
        self.steps += 1;
        if self.steps <= SETTLING {
            self.unit = (seconds / expected).min(if self.steps == 1 { f64::MAX } else { self.unit });
            return;
        }
        let surprise = (seconds / (self.unit * expected)).ln();
        let bounded = surprise.clamp(-MOST_SURPRISE, MOST_SURPRISE);
        for figure in &mut self.figures {
            figure.weight *= FADING;
        }
        let Figure { cost, weight } = &mut self.figures[rows];
        // Two steps of one size differ only by drift. Two of different sizes tell how those compare.
        let (own, drift) = match *weight {
            _ if rows == 1 || is_repeat => (0.0, DRIFT_GAIN * bounded),
            ..=FORGOTTEN => (surprise, 0.0),
            weight => (bounded / (1.0 + weight), DRIFT_GAIN / 2.0 * bounded),
        };
        *cost = (expected * own.exp()).min(rows as f64);
        *weight = MOST_WEIGHT.min(*weight + 1.0);
        self.unit *= drift.exp();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_with_a_jump_is_learned_while_the_machine_slows_down() {
        let true_cost =
            |rows: usize| if rows <= 4 { 0.95 + 0.05 * rows as f64 } else { 2.0 + 0.1 * rows as f64 };
        let mut costs = Costs::default();
        for step in 0..900 {
            let rows = [1, 1, 4, 8, 8, 2, 1, 16, 4][step % 9];
            costs.record(rows, Duration::from_secs_f64(0.01 * (1.0 + step as f64 / 450.0) * true_cost(rows)));
        }
        for rows in [1, 2, 3, 4, 8, 12, 16] {
            assert!(
                (costs.of(rows) / true_cost(rows) - 1.0).abs() < 0.03,
                "{rows} rows cost {}",
                costs.of(rows)
            );
        }
    }

    #[test]
    fn one_held_up_step_is_forgotten() {
        let mut costs = Costs::default();
        let mut record =
            |rows, millis, times| (0..times).for_each(|_| costs.record(rows, Duration::from_millis(millis)));
        record(1, 10, 5);
        record(2, 500, 1);
        record(1, 10, 400);
        assert_eq!(costs.of(2), 1.0 + FIRST_SLOPE);
    }
}
