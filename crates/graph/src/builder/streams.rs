//! A residual of several streams, side by side in a row.

use super::{Value, assert_vector};
use crate::{HyperConnection, Op};

/// How a block reads the streams, and writes to them.
#[derive(Clone, Copy)]
pub struct Shares<'g> {
    value: Value<'g>,
    streams: usize,
}

impl<'g> Value<'g> {
    /// The shares that these logits stand for.
    pub fn hyper_shares(self, connection: HyperConnection) -> Shares<'g> {
        let streams = connection.streams;
        assert!((1..=HyperConnection::MAX_STREAMS).contains(&streams), "{streams} streams");
        assert!([streams, streams * (streams + 2)].contains(&self.width), "{} logits", self.width);
        assert_vector(&connection.base, self.width);
        assert_vector(&connection.scales, if self.width == streams { 1 } else { 3 });
        Shares { value: self.then(Op::HyperShares { logits: self.id, connection }, self.width), streams }
    }

    /// Collapses the streams into one.
    pub fn read_streams(self, shares: Shares<'g>) -> Self {
        self.mix_by(shares.value, 0..shares.streams)
    }

    /// Collapses this many streams into their mean, with each channel behind the sigmoid of its `gate`.
    pub fn gated_mean(self, gate: Self, streams: usize) -> Self {
        gate.assert_shape(self.width, self.rows);
        self.then(Op::GatedMean { gate: gate.id, x: self.id }, self.heads(streams).head_dim())
    }

    /// A stream for each of the `shares`: this value times that share, added to the same stream of `onto`.
    pub fn spread(self, shares: Self, onto: Option<Self>) -> Self {
        let width = shares.width * self.width;
        shares.assert_shape(shares.width, self.rows);
        if let Some(onto) = onto {
            onto.assert_shape(width, self.rows);
        }
        self.then(Op::Spread { x: self.id, shares: shares.id, onto: onto.map(|onto| onto.id) }, width)
    }

    /// Carries the streams over, and adds a block's result to each.
    pub fn write_streams(self, update: Self, shares: Shares<'g>) -> Self {
        shares.value.assert_shape(shares.streams * (shares.streams + 2), self.rows);
        self.assert_shape(shares.streams * update.width, update.rows);
        self.same_shape(Op::HyperWrite { streams: self.id, update: update.id, shares: shares.value.id })
    }
}
