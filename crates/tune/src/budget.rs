//! Spends a number of bytes where they save the most.

use std::iter::zip;

/// One way to store a tensor.
#[derive(Clone, Copy, Debug)]
pub struct TypeOffer {
    pub bytes: u64,
    pub loss: f64,
}

/// The index of an offer for each tensor, which must have one. `None` if even the smallest are too large.
///
/// From the smallest, it buys the step that saves the most for each byte, until no step can be paid for.
pub fn choose(tensors: &[Vec<TypeOffer>], budget: u64) -> Option<Vec<usize>> {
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
        let offers = |list: [(u64, f64); 3]| list.map(|(bytes, loss)| TypeOffer { bytes, loss }).to_vec();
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
}
