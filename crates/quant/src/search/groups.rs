//! What a search works on: groups of values, each value with the weight that its error carries.

use std::iter::zip;

use super::deal::{deal, starts};
use super::sums::{SpanSums, Term};
use crate::Isa;
use crate::lanes::{self, LANES, Lanes};

pub const MAX_GROUP: usize = 32;

/// Whole blocks to encode. With importances, they are whole rows of that many columns.
#[derive(Clone, Copy)]
pub struct EncoderInput<'a> {
    pub isa: Isa,
    pub values: &'a [f32],
    pub importance: Option<&'a [f32]>,
}

/// A multiple of the mean square, for each run of `span` values.
pub struct Variances {
    span: usize,
    each: Vec<f32>,
}

/// The weight of a value `x`.
pub enum ErrorWeights<'a> {
    /// `x²`.
    Square,
    /// `x²` plus the variance.
    SquareAndVariance(Variances),
    /// `|x|`.
    Magnitude,
    /// `|x|` plus the group's root mean square.
    MagnitudeAndRms,
    /// One for each value, starting over at the slice's end.
    Given(&'a [f32]),
    /// [`ErrorWeights::Given`] times `sqrt(variance + x²)`.
    Scaled(&'a [f32], Variances),
}

impl<'a> EncoderInput<'a> {
    pub fn variances(self, span: usize, multiple: f32) -> Variances {
        let mut each = lanes::run(self.isa, SpanSums { values: self.values, span, term: Term::Square });
        for sum in each.iter_mut() {
            *sum = multiple * *sum / span as f32;
        }
        Variances { span, each }
    }

    /// [`ErrorWeights::Scaled`] by these variances, if there are importances.
    pub fn scaled_weights(self, span: usize, multiple: f32) -> Option<ErrorWeights<'a>> {
        self.importance.map(|importance| ErrorWeights::Scaled(importance, self.variances(span, multiple)))
    }

    /// Spells out [`EncoderInput::scaled_weights`], or else [`ErrorWeights::Square`].
    pub fn scaled_weights_or_squares(self, span: usize, multiple: f32) -> Vec<f32> {
        let mut weights: Vec<_> = self.values.iter().map(|x| x * x).collect();
        if let Some(importance) = self.importance {
            let spans = zip(weights.chunks_exact_mut(span), importance.chunks_exact(span).cycle());
            for ((squares, importance), variance) in zip(spans, self.variances(span, multiple).each) {
                for (square, given) in zip(squares, importance) {
                    *square = given * (variance + *square).sqrt();
                }
            }
        }
        weights
    }

    /// For the types that the reference encodes only with importances.
    pub fn importance_or_ones(self) -> &'a [f32] {
        self.importance.unwrap_or(&[1.0; MAX_GROUP])
    }

    pub fn in_groups(self, group: usize, weights: ErrorWeights<'a>) -> WeightedGroups<'a> {
        WeightedGroups { values: self.values, group, weights }
    }
}

/// Consecutive groups of `group` values: 8, 16 or 32.
pub struct WeightedGroups<'a> {
    pub values: &'a [f32],
    pub group: usize,
    pub weights: ErrorWeights<'a>,
}

impl WeightedGroups<'_> {
    pub fn groups(&self) -> usize {
        self.values.len() / self.group
    }

    /// The first group of each batch of sixteen.
    pub fn batches(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.groups()).step_by(LANES)
    }
}

/// A batch of groups, one in each lane.
pub struct GroupBatch<V> {
    len: usize,
    /// The lanes that hold a group of their own.
    pub count: usize,
    x: [V; MAX_GROUP],
    weights: [V; MAX_GROUP],
}

impl<V: Lanes> GroupBatch<V> {
    #[inline(always)]
    pub fn new(source: &WeightedGroups) -> Self {
        GroupBatch { len: source.group, count: 0, x: [V::zero(); MAX_GROUP], weights: [V::zero(); MAX_GROUP] }
    }

    #[inline(always)]
    pub fn x(&self) -> &[V] {
        &self.x[..self.len]
    }

    #[inline(always)]
    pub fn x_mut(&mut self) -> &mut [V] {
        &mut self.x[..self.len]
    }

    #[inline(always)]
    pub fn weights(&self) -> &[V] {
        &self.weights[..self.len]
    }

    /// Each value with its weight.
    #[inline(always)]
    pub fn terms(&self) -> impl Iterator<Item = (&V, &V)> {
        zip(self.x(), self.weights())
    }

    /// [`GroupBatch::terms`] in fours, which unrolls the hottest loops.
    #[inline(always)]
    pub fn quads(&self) -> impl Iterator<Item = (&[V; 4], &[V; 4])> {
        zip(self.x().as_chunks().0, self.weights().as_chunks().0)
    }

    /// Fills the lanes with the groups from `first`.
    #[inline(always)]
    pub fn load(&mut self, source: &WeightedGroups, first: usize) {
        self.count = source.groups().saturating_sub(first).min(LANES);
        let starts = starts(first, source.groups(), self.len);
        let x = &mut self.x[..self.len];
        let weights = &mut self.weights[..self.len];
        for (nth, x) in x.as_chunks_mut().0.iter_mut().enumerate() {
            *x = deal(source.values, &starts, nth);
        }
        if let ErrorWeights::Given(given) | ErrorWeights::Scaled(given, _) = source.weights {
            let starts = starts.map(|start| start % (given.len() / 8));
            for (nth, weights) in weights.as_chunks_mut().0.iter_mut().enumerate() {
                *weights = deal(given, &starts, nth);
            }
        }
        let shared = match &source.weights {
            ErrorWeights::SquareAndVariance(variances) | ErrorWeights::Scaled(_, variances) => {
                V::load(&starts.map(|start| variances.each[8 * start / variances.span]))
            }
            ErrorWeights::MagnitudeAndRms => {
                let mut squares = V::zero();
                for &x in &*x {
                    squares = squares + x * x;
                }
                (squares / V::splat(self.len as f32)).sqrt()
            }
            _ => V::zero(),
        };
        for (weight, &x) in zip(weights, &*x) {
            *weight = match source.weights {
                ErrorWeights::Square | ErrorWeights::SquareAndVariance(_) => shared + x * x,
                ErrorWeights::Magnitude | ErrorWeights::MagnitudeAndRms => shared + x.abs(),
                ErrorWeights::Given(_) => *weight,
                ErrorWeights::Scaled(..) => *weight * (shared + x * x).sqrt(),
            };
        }
    }

    /// The value of the greatest magnitude in each group, with its sign. The first wins a tie.
    #[inline(always)]
    pub fn peak(&self) -> V {
        let mut peak = V::zero();
        let mut magnitude = V::zero();
        for &x in self.x() {
            peak = x.abs().above(magnitude).pick(x, peak);
            magnitude = magnitude.at_least(x.abs());
        }
        peak
    }

    /// The least and the greatest value of each group. The first wins a tie between zeros.
    #[inline(always)]
    pub fn range(&self) -> (V, V) {
        let mut low = self.x[0];
        let mut high = self.x[0];
        for &x in self.x() {
            low = low.at_most(x);
            high = high.at_least(x);
        }
        (low, high)
    }

    /// `w·x` for each value.
    #[inline(always)]
    pub fn weigh(&self, products: &mut [V; MAX_GROUP]) {
        for (product, (&x, &weight)) in zip(products, self.terms()) {
            *product = weight * x;
        }
    }

    #[inline(always)]
    pub fn total_weight(&self) -> V {
        let mut total = V::zero();
        for &weight in self.weights() {
            total = total + weight;
        }
        total
    }
}
