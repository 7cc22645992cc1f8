//! Chooses the host's share of the misses, so that it and the bus finish together.

use super::mailbox::PARTS;

/// The card keeps some share, since the cache admits only what the card reads.
const MOST_PARTS: usize = PARTS * 7 / 8;
/// The weight of the latest step in the host's speed.
const LATEST: f64 = 0.125;
const LONGEST_REST: u32 = 256;

pub struct Balance {
    /// Bytes a second.
    bus: f64,
    host: f64,
    /// The steps that the host still sits out, and those that its last lateness counts as.
    rest: u32,
    penalty: u32,
}

impl Balance {
    pub fn new(bus: f64) -> Self {
        Self { bus, host: bus / 2.0, rest: 0, penalty: 0 }
    }

    pub fn record_speed(&mut self, bytes_a_second: f64) {
        self.host += LATEST * (bytes_a_second - self.host);
    }

    /// The card waited in vain, as it does when other programs hold the cores. Each repeat doubles the host's rest.
    pub fn record_lateness(&mut self) {
        self.rest = self.penalty;
        self.penalty = (2 * self.penalty + 2).min(LONGEST_REST);
    }

    /// The host's [`PARTS`] in the next step.
    pub fn next_share(&mut self) -> usize {
        if self.rest > 0 {
            self.rest -= 1;
            return 0;
        }
        self.penalty = self.penalty.saturating_sub(1);
        ((PARTS as f64 * self.host / (self.host + self.bus)).round() as usize).clamp(1, MOST_PARTS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_share_follows_the_hosts_speed() {
        let mut balance = Balance::new(50e9);
        for (host, want) in [(50e9, 32), (150e9, 48), (1e6, 1), (1e13, 56)] {
            for _ in 0..100 {
                balance.record_speed(host);
            }
            assert_eq!(balance.next_share(), want, "{host:e}");
        }
    }

    #[test]
    fn a_host_that_is_always_late_is_seldom_asked_and_one_that_recovers_always_is() {
        let mut balance = Balance::new(50e9);
        let mut asked = 0;
        for _ in 0..2000 {
            if balance.next_share() > 0 {
                asked += 1;
                balance.record_lateness();
            }
        }
        assert!((8..20).contains(&asked), "{asked}");
        let shares: Vec<usize> = (0..600).map(|_| balance.next_share()).collect();
        assert!(!shares[LONGEST_REST as usize..].contains(&0));
        balance.record_lateness();
        assert!(balance.next_share() > 0, "one lateness is forgiven");
    }
}
