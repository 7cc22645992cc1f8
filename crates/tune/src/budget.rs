//! Spends a number of bytes where they save the most.

use std::iter::zip;

/// A mix counts as nearly equal to the best if it loses at most this share more.
const NEARLY_EQUAL: f64 = 0.01;

/// One way to store a tensor.
#[derive(Clone, Copy, Debug)]
pub struct TypeOffer {
    pub bytes: u64,
    pub loss: f64,
    /// What it adds to a step of decoding, in any unit.
    pub time: f64,
}

/// The index of an offer for each tensor, which must have one. `None` if even the smallest are too large.
///
/// Time is given several prices in loss. Of the mixes that these lead to, it takes the fastest whose loss is nearly
/// the least.
pub fn choose(tensors: &[Vec<TypeOffer>], budget: u64) -> Option<Vec<usize>> {
    let total = |chosen: &[usize], of: fn(&TypeOffer) -> f64| -> f64 {
        zip(tensors, chosen).map(|(offers, &nth)| of(&offers[nth])).sum()
    };
    let loss = |chosen: &[usize]| total(chosen, |offer| offer.loss);
    let time = |chosen: &[usize]| total(chosen, |offer| offer.time);
    let mut best = least_loss(tensors, budget)?;
    let most_loss = (1.0 + NEARLY_EQUAL) * loss(&best);
    let highest_price = loss(&best) / time(&best).max(f64::MIN_POSITIVE);
    for halvings in 0..8 {
        let price = highest_price / f64::from(1 << halvings);
        let charged = |offer: &TypeOffer| TypeOffer { loss: offer.loss + price * offer.time, ..*offer };
        let charged: Vec<_> = tensors.iter().map(|offers| offers.iter().map(charged).collect()).collect();
        let mix = least_loss(&charged, budget)?;
        if loss(&mix) <= most_loss && time(&mix) < time(&best) {
            best = mix;
        }
    }
    Some(best)
}

/// From the smallest, it buys the step that saves the most for each byte, until no step can be paid for.
fn least_loss(tensors: &[Vec<TypeOffer>], budget: u64) -> Option<Vec<usize>> {
    let mut chosen: Vec<usize> = tensors.iter().map(|offers| smallest(offers)).collect::<Option<_>>()?;
    let least_bytes = zip(tensors, &chosen).map(|(offers, &nth)| offers[nth].bytes).sum();
    let mut left = budget.checked_sub(least_bytes)?;
    while let Some(upgrade) = best_upgrade(tensors, &chosen, left) {
        chosen[upgrade.tensor] = upgrade.offer;
        left -= upgrade.price;
    }
    Some(chosen)
}

fn smallest(offers: &[TypeOffer]) -> Option<usize> {
    let order = |a: TypeOffer, b: TypeOffer| a.bytes.cmp(&b.bytes).then(a.loss.total_cmp(&b.loss));
    (0..offers.len()).min_by(|&a, &b| order(offers[a], offers[b]))
}

/// A step from a tensor's chosen offer to one with less loss.
struct Upgrade {
    tensor: usize,
    offer: usize,
    price: u64,
    saved_per_byte: f64,
}

/// The last wins a tie.
fn best_upgrade(tensors: &[Vec<TypeOffer>], chosen: &[usize], left: u64) -> Option<Upgrade> {
    let mut best: Option<Upgrade> = None;
    for (tensor, offers) in tensors.iter().enumerate() {
        let current = offers[chosen[tensor]];
        for (offer, candidate) in offers.iter().enumerate() {
            let Some(price) = candidate.bytes.checked_sub(current.bytes) else { continue };
            let saved = current.loss - candidate.loss;
            let saved_per_byte = saved / price as f64;
            let is_best = best.as_ref().is_none_or(|best| saved_per_byte >= best.saved_per_byte);
            if price <= left && saved > 0.0 && is_best {
                best = Some(Upgrade { tensor, offer, price, saved_per_byte });
            }
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_go_where_they_save_the_most_and_never_past_the_budget() {
        let offers =
            |list: [(u64, f64); 3]| list.map(|(bytes, loss)| TypeOffer { bytes, loss, time: 0.0 }).to_vec();
        let tensors = [offers([(30, 0.5), (10, 8.0), (20, 2.0)]), offers([(10, 4.0), (20, 3.9), (30, 0.1)])];
        let cases = [
            ("too little", 19, None),
            ("only the smallest", 29, Some([1, 0])),
            ("the steeper step first", 30, Some([2, 0])),
            ("over a poor step", 50, Some([2, 2])),
            ("everything", 1000, Some([0, 2])),
        ];
        for (why, budget, wanted) in cases {
            assert_eq!(choose(&tensors, budget), wanted.map(Vec::from), "{why}");
        }
    }

    #[test]
    fn a_faster_type_is_taken_only_where_it_loses_nearly_nothing() {
        let offers = |faster_loss| {
            [(1.0, 2.0), (faster_loss, 1.0)].map(|(loss, time)| TypeOffer { bytes: 10, loss, time }).to_vec()
        };
        assert_eq!(choose(&[offers(1.01), offers(1.2), offers(1.005)], 30), Some(vec![1, 0, 1]));
        assert_eq!(choose(&[offers(1.02)], 10), Some(vec![0]));
    }
}
