//! One vector from an input's rows.

use std::iter::zip;
use std::ops::Range;

use hf2q_models::Pooling;

/// The rows that pooling reads, of an input of `length`.
pub(super) fn wanted(pooling: Pooling, length: usize) -> Range<usize> {
    match pooling {
        Pooling::Mean | Pooling::NestedMean => 0..length,
        Pooling::First | Pooling::Rank => 0..1,
        Pooling::Last => length - 1..length,
    }
}

/// `rows` are the wanted ones. An embedding has its first `dimensions`, and a length of 1.
pub(super) fn pool(pooling: Pooling, rows: &[f32], width: usize, dimensions: usize) -> Vec<f32> {
    if pooling == Pooling::Rank {
        return rows.to_vec();
    }
    let mut sums = vec![0.0; width];
    for row in rows.chunks_exact(width) {
        zip(&mut sums, row).for_each(|(sum, &x)| *sum += f64::from(x));
    }
    if pooling == Pooling::NestedMean && dimensions < width {
        let centre = sums.iter().sum::<f64>() / width as f64;
        sums.iter_mut().for_each(|sum| *sum -= centre);
    }
    sums.truncate(dimensions);
    let length = sums.iter().map(|sum| sum * sum).sum::<f64>().sqrt().max(f64::MIN_POSITIVE);
    sums.iter().map(|sum| (sum / length) as f32).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_embedding_is_shortened_and_then_normalised() {
        let rows = [1.0, 1.0, -9.0, 2.0, 3.0, -1.0];
        assert_eq!(pool(Pooling::Mean, &rows, 3, 2), [0.6, 0.8]);
        assert_eq!(pool(Pooling::NestedMean, &[4.0, 5.0, -6.0], 3, 2), [0.6, 0.8]);
        assert_eq!(pool(Pooling::NestedMean, &rows, 3, 3), pool(Pooling::Mean, &rows, 3, 3));
        assert_eq!(pool(Pooling::Last, &[0.0; 3], 3, 3), [0.0; 3]);
        assert_eq!(pool(Pooling::Rank, &[-7.5], 1, 1), [-7.5]);
    }
}
