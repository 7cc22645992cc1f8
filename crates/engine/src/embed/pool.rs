//! One vector from an input's rows.

use std::iter::zip;
use std::ops::Range;

use hf2q_models::Pooling;

#[derive(Clone, Copy)]
pub(super) struct Pooler {
    pub pooling: Pooling,
    /// The length of a row.
    pub width: usize,
    /// The most rows that are left out at an input's start.
    pub unpooled: usize,
    /// Whether a vector is left as long as it is, and not normalised.
    pub keeps_length: bool,
}

impl Pooler {
    /// The rows that pooling may read, of an input of `length`.
    pub fn wanted(self, length: usize) -> Range<usize> {
        match self.pooling {
            Pooling::Mean | Pooling::NestedMean | Pooling::MeanRank => 0..length,
            Pooling::First => 0..length.min(self.unpooled + 1),
            Pooling::Rank => 0..1,
            Pooling::Last | Pooling::Verdict => length - 1..length,
        }
    }

    /// The whole vector, as long as it is, for a model that goes on from there.
    pub fn pooled(self, rows: &[f32], unpooled: usize) -> Vec<f32> {
        let (pooling, unpooled) =
            if self.pooling.reranks() { (Pooling::Mean, 0) } else { (self.pooling, unpooled) };
        Self { pooling, keeps_length: true, ..self }.vector(rows, unpooled, self.width)
    }

    /// `rows` are the wanted ones, of an input whose first `unpooled` do not count. The last always does.
    /// An embedding has its first `dimensions`.
    pub fn vector(self, rows: &[f32], unpooled: usize, dimensions: usize) -> Vec<f32> {
        if self.pooling.reranks() {
            return rows.to_vec();
        }
        let rows: Vec<_> = rows.chunks_exact(self.width).collect();
        let rows = &rows[unpooled.min(rows.len() - 1)..];
        let rows = if self.pooling == Pooling::First { &rows[..1] } else { rows };
        let mut sums = vec![0.0; self.width];
        for row in rows {
            for (sum, &x) in zip(&mut sums, *row) {
                *sum += f64::from(x);
            }
        }
        if self.pooling == Pooling::NestedMean && dimensions < self.width {
            let centre = sums.iter().sum::<f64>() / self.width as f64;
            for sum in sums.iter_mut() {
                *sum -= centre;
            }
        }
        sums.truncate(dimensions);
        let length = sums.iter().map(|sum| sum * sum).sum::<f64>().sqrt().max(f64::MIN_POSITIVE);
        let divisor = if self.keeps_length { rows.len() as f64 } else { length };
        sums.iter().map(|sum| (sum / divisor) as f32).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pool(pooling: Pooling, width: usize) -> Pooler {
        Pooler { pooling, width, unpooled: 0, keeps_length: false }
    }

    #[test]
    fn an_embedding_is_shortened_and_then_normalised() {
        let rows = [1.0, 1.0, -9.0, 2.0, 3.0, -1.0];
        let [mean, nested] = [Pooling::Mean, Pooling::NestedMean].map(|pooling| pool(pooling, 3));
        assert_eq!(mean.vector(&rows, 0, 2), [0.6, 0.8]);
        assert_eq!(nested.vector(&[4.0, 5.0, -6.0], 0, 2), [0.6, 0.8]);
        assert_eq!(nested.vector(&rows, 0, 3), mean.vector(&rows, 0, 3));
        assert_eq!(pool(Pooling::Last, 3).vector(&[0.0; 3], 0, 3), [0.0; 3]);
        assert_eq!(pool(Pooling::Rank, 1).vector(&[-7.5], 0, 1), [-7.5]);
    }

    #[test]
    fn a_prompts_rows_are_left_out_but_never_all_the_rows() {
        let rows = [1.0, 2.0, 6.0];
        let cases = [
            (Pooling::Mean, 0, 3.0),
            (Pooling::Mean, 1, 4.0),
            (Pooling::Mean, 3, 6.0),
            (Pooling::First, 0, 1.0),
            (Pooling::First, 1, 2.0),
            (Pooling::Last, 1, 6.0),
        ];
        for (pooling, unpooled, wanted) in cases {
            let pool = Pooler { unpooled: 1, keeps_length: true, ..pool(pooling, 1) };
            assert_eq!(
                pool.vector(&rows[pool.wanted(3)], unpooled, 1),
                [wanted],
                "{pooling:?} from {unpooled}"
            );
        }
    }
}
