//! Spends a number of bytes where they save the most.

/// One way to store a tensor.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    pub bytes: u64,
    pub loss: f64,
}

/// The index of an offer for each tensor, which must have one. `None` if even the smallest are too large.
///
/// From the smallest, it buys the step that saves the most for each byte, until no step can be paid for.
pub fn choose(tensors: &[Vec<Offer>], budget: u64) -> Option<Vec<usize>> {
    let smallest = |offers: &Vec<Offer>| {
        let order = |a: &Offer, b: &Offer| a.bytes.cmp(&b.bytes).then(a.loss.total_cmp(&b.loss));
        (0..offers.len()).min_by(|a, b| order(&offers[*a], &offers[*b]))
    };
    let mut chosen: Vec<usize> = tensors.iter().map(smallest).collect::<Option<_>>()?;
    let mut left =
        budget.checked_sub(tensors.iter().zip(&chosen).map(|(offers, at)| offers[*at].bytes).sum())?;
    loop {
        let steps = tensors.iter().zip(&chosen).enumerate().flat_map(|(tensor, (offers, &now))| {
            offers.iter().enumerate().filter_map(move |(nth, offer)| {
                let (price, saved) =
                    (offer.bytes.checked_sub(offers[now].bytes)?, offers[now].loss - offer.loss);
                (price <= left && saved > 0.0).then_some((saved / price as f64, price, tensor, nth))
            })
        });
        let Some((_, price, tensor, nth)) = steps.max_by(|a, b| a.0.total_cmp(&b.0)) else {
            return Some(chosen);
        };
        (chosen[tensor], left) = (nth, left - price);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_go_where_they_save_the_most_and_never_past_the_budget() {
        let offers = |list: [(u64, f64); 3]| list.map(|(bytes, loss)| Offer { bytes, loss }).to_vec();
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
