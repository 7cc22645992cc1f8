//! What a search works on: groups of values, each value with the weight that its error carries.

use std::iter::zip;

use super::deal::{deal, starts};
use super::sums::{Sums, Term};
use crate::Isa;
use crate::lanes::{self, LANES, Lanes};

pub const MAX_GROUP: usize = 32;

/// Whole blocks to encode. With importances, they are whole rows of that many columns.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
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
pub enum Weights<'a> {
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
    /// [`Weights::Given`] times `sqrt(variance + x²)`.
    Scaled(&'a [f32], Variances),
}

impl<'a> Rows<'a> {
    pub fn variances(self, span: usize, multiple: f32) -> Variances {
        let mut each = lanes::run(self.isa, Sums { values: self.values, span, term: Term::Square });
        each.iter_mut().for_each(|sum| *sum = multiple * *sum / span as f32);
        Variances { span, each }
    }

    /// [`Weights::Scaled`] by these variances, if there are importances.
    pub fn scaled_weights(self, span: usize, multiple: f32) -> Option<Weights<'a>> {
        self.importance.map(|importance| Weights::Scaled(importance, self.variances(span, multiple)))
    }

    /// Spells out [`Rows::scaled_weights`], or else [`Weights::Square`].
    pub fn scaled_weights_or_squares(self, span: usize, multiple: f32) -> Vec<f32> {
        let mut weights: Vec<_> = self.values.iter().map(|x| x * x).collect();
        if let Some(importance) = self.importance {
            let spans = zip(weights.chunks_exact_mut(span), importance.chunks_exact(span).cycle());
            for ((squares, importance), variance) in zip(spans, self.variances(span, multiple).each) {
                zip(squares, importance)
                    .for_each(|(square, given)| *square = given * (variance + *square).sqrt());
            }
        }
        weights
    }

    /// For the types that the reference encodes only with importances.
    pub fn importance_or_ones(self) -> &'a [f32] {
        self.importance.unwrap_or(&[1.0; MAX_GROUP])
    }

    pub fn in_groups(self, group: usize, weights: Weights<'a>) -> Source<'a> {
        Source { values: self.values, group, weights }
    }
}

/// Consecutive groups of `group` values: 8, 16 or 32.
pub struct Source<'a> {
    pub values: &'a [f32],
    pub group: usize,
    pub weights: Weights<'a>,
}

impl Source<'_> {
    pub fn groups(&self) -> usize {
        self.values.len() / self.group
    }

    /// The first group of each batch of sixteen.
    pub fn batches(&self) -> impl Iterator<Item = usize> + use<> {
        (0..self.groups()).step_by(LANES)
    }
}

/// A batch of groups, one in each lane.
pub struct Groups<V> {
    len: usize,
    /// The lanes that hold a group of their own.
    pub count: usize,
    x: [V; MAX_GROUP],
    weights: [V; MAX_GROUP],
}

impl<V: Lanes> Groups<V> {
    #[inline(always)]
    pub fn new(source: &Source) -> Self {
        Groups { len: source.group, count: 0, x: [V::zero(); MAX_GROUP], weights: [V::zero(); MAX_GROUP] }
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

    /// [`Groups::terms`] in fours, which unrolls the hottest loops.
    #[inline(always)]
    pub fn quads(&self) -> impl Iterator<Item = (&[V; 4], &[V; 4])> {
        zip(self.x().as_chunks().0, self.weights().as_chunks().0)
    }

    /// Fills the lanes with the groups from `first`.
    #[inline(always)]
    pub fn load(&mut self, source: &Source, first: usize) {
        self.count = source.groups().saturating_sub(first).min(LANES);
        let starts = starts(first, source.groups(), self.len);
        let (x, weights) = (&mut self.x[..self.len], &mut self.weights[..self.len]);
        for (nth, x) in x.as_chunks_mut().0.iter_mut().enumerate() {
            *x = deal(source.values, &starts, nth);
        }
        if let Weights::Given(given) | Weights::Scaled(given, _) = source.weights {
            let starts = starts.map(|start| start % (given.len() / 8));
            for (nth, weights) in weights.as_chunks_mut().0.iter_mut().enumerate() {
                *weights = deal(given, &starts, nth);
            }
        }
        let shared = match &source.weights {
            Weights::SquareAndVariance(variances) | Weights::Scaled(_, variances) => {
                V::load(&starts.map(|start| variances.each[8 * start / variances.span]))
            }
            Weights::MagnitudeAndRms => {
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
                Weights::Square | Weights::SquareAndVariance(_) => shared + x * x,
                Weights::Magnitude | Weights::MagnitudeAndRms => shared + x.abs(),
                Weights::Given(_) => *weight,
                Weights::Scaled(..) => *weight * (shared + x * x).sqrt(),
            };
        }
    }

    /// The value of the greatest magnitude in each group, with its sign. The first wins a tie.
    #[inline(always)]
    pub fn peak(&self) -> V {
        let (mut peak, mut magnitude) = (V::zero(), V::zero());
        for &x in self.x() {
            peak = x.abs().above(magnitude).pick(x, peak);
            magnitude = magnitude.at_least(x.abs());
        }
        peak
    }

    /// The least and the greatest value of each group. The first wins a tie between zeros.
    #[inline(always)]
    pub fn range(&self) -> (V, V) {
        let (mut low, mut high) = (self.x[0], self.x[0]);
        for &x in self.x() {
            (low, high) = (low.at_most(x), high.at_least(x));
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
