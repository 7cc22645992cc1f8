//! The operations. A value is a matrix of f32 with a row for each row of the step.
//! Invariant: a node's inputs come before it, and only `KvCache` and the operations with a recurrent state change
//! anything but their own value.

use std::ops::Range;
use std::sync::Arc;

use crate::{
    Activation, Attention, ClampedSwiglu, Compression, DeltaRule, Function, HyperConnection, Key, KvCacheId,
    LatentAttention, NgramHash, RecurrentId, Rope, Routing, ScoreTerms, SelectiveScan, Weight,
};

/// The value that a node computes, which is also the node's index in its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ValueId(pub usize);

/// Which of a step's rows a value has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Rows {
    All,
    /// Those in [`Batch::outputs`](crate::Batch::outputs), in that order. There may be none.
    Output,
}

/// Narrows causal attention to some of the blocks that have ended by a row, and the entries after the last that has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChosenBlocks {
    /// A `Select` among the blocks.
    pub numbers: ValueId,
    /// The entries in a block.
    pub stride: usize,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    pub width: usize,
    pub rows: Rows,
}

#[derive(Clone, Debug)]
pub enum Op {
    /// A token's row of `table` and then zeros, or the row's ready embedding. With no table, every row is ready.
    Embed {
        table: Option<Weight>,
    },
    /// A row of `table`, which stays on the host: see [`Batch::look_up`](crate::Batch::look_up).
    Lookup {
        table: Weight,
        key: Key,
    },
    /// The rows of `table` that a row's n-grams hash to, side by side. The table is none of [`Op::weights`].
    Ngrams {
        table: Weight,
        hash: Arc<NgramHash>,
    },
    /// `x / sqrt(mean(x²) + eps) * gain`, over each run of as many channels as `gain` has. The runs take its rows in turn.
    RmsNorm {
        x: ValueId,
        gain: Weight,
        eps: f32,
    },
    /// `RmsNorm` of the whole row less its mean.
    LayerNorm {
        x: ValueId,
        gain: Weight,
        eps: f32,
    },
    /// `x` times the transpose of `weight`.
    Matmul {
        x: ValueId,
        weight: Weight,
    },
    /// Adds a vector to each row.
    Bias {
        x: ValueId,
        bias: Weight,
    },
    /// `activation(gate) * up`.
    Gated {
        gate: ValueId,
        up: ValueId,
        activation: Activation,
    },
    ClampedSwiglu {
        gate: ValueId,
        up: ValueId,
        swiglu: ClampedSwiglu,
    },
    Add {
        a: ValueId,
        b: ValueId,
    },
    Map {
        x: ValueId,
        function: Function,
    },
    /// The Walsh-Hadamard transform of each run of `run` channels, a power of two, divided by `sqrt(run)`.
    /// It keeps dot products, and is its own inverse. `signs`, repeated along the row, multiply `x` first.
    Rotate {
        x: ValueId,
        run: usize,
        signs: Option<Weight>,
    },
    /// Sees the row as `lines` equal lines of cells of `size` channels, and lists the cells column by column.
    Transpose {
        x: ValueId,
        lines: usize,
        size: usize,
    },
    /// These channels of each run of `run` channels.
    Slice {
        x: ValueId,
        run: usize,
        channels: Range<usize>,
    },
    /// Cuts both into `runs`, and gives each run of `a` followed by that of `b`.
    Concat {
        a: ValueId,
        b: ValueId,
        runs: usize,
    },
    /// Cuts `x` into runs as wide as the result, and sums them. Run `i` counts `shares[first_share + i]` times.
    Mix {
        x: ValueId,
        shares: ValueId,
        first_share: usize,
    },
    /// `Σ (taps[i][channel] + changes[row][i][group]) · x[row - i]`, with zeros before the sequence's first row in
    /// this step. It keeps no state. `changes` has a value for each tap and each equal group of channels.
    StepConv {
        x: ValueId,
        changes: ValueId,
        taps: Weight,
    },
    /// The numbers of the chosen experts, then their shares. If `fixed` is given it holds the numbers, each
    /// of which is clamped to those that exist.
    Route {
        logits: ValueId,
        fixed: Option<ValueId>,
        routing: Routing,
    },
    /// For each expert of a `route` in turn, an input times the transpose of that expert's rows of `weight`.
    /// `x` is one input for all of them, or one for each.
    RoutedMatmul {
        x: ValueId,
        route: ValueId,
        weight: Weight,
        experts: usize,
    },
    /// Multiplies each chosen expert's run of `x` by that expert's entry in `scales`.
    ExpertScale {
        x: ValueId,
        route: ValueId,
        scales: Weight,
    },
    /// Adds to each chosen expert's run of `x` that expert's row of `biases`.
    ExpertBias {
        x: ValueId,
        route: ValueId,
        biases: Weight,
    },
    /// `Σ taps[channel][i] · x[row - (n - 1) + i]` for `n` taps, with zeros before a sequence's start, plus any
    /// `bias`, and then SiLU if `silu`. The recurrent state holds the last `n - 1` rows.
    Conv {
        x: ValueId,
        taps: Weight,
        bias: Option<Weight>,
        silu: bool,
        state: RecurrentId,
    },
    Delta {
        qkv: ValueId,
        alpha: ValueId,
        beta: ValueId,
        rule: DeltaRule,
        state: RecurrentId,
    },
    Scan {
        inputs: ValueId,
        time: ValueId,
        scan: SelectiveScan,
        state: RecurrentId,
    },
    Compress {
        values: ValueId,
        scores: ValueId,
        compression: Compression,
    },
    /// The shares of a [`HyperConnection`].
    HyperShares {
        logits: ValueId,
        connection: HyperConnection,
    },
    /// Stream `j` becomes `write[j]·update + Σ carry[i][j]·stream i`, by the shares of a `HyperShares`.
    HyperWrite {
        streams: ValueId,
        update: ValueId,
        shares: ValueId,
    },
    /// The mean of the runs of `sigmoid(gate) * x` that are as wide as the result.
    GatedMean {
        gate: ValueId,
        x: ValueId,
    },
    /// A run for each share, which is `x` times that share, plus the same run of `onto`.
    Spread {
        x: ValueId,
        shares: ValueId,
        onto: Option<ValueId>,
    },
    /// Turns each head by the row's position.
    Rope {
        x: ValueId,
        head_dim: usize,
        rope: Arc<Rope>,
    },
    /// Stores each row's keys and values at its index in its sequence's pages, rounded to the
    /// state's type. With nothing to append, it names a KV cache that another graph writes. It has no width.
    /// A KV cache with a stride stores only the rows that end a block, and a latent cache only the keys.
    KvCache {
        cache: KvCacheId,
        append: Option<(ValueId, ValueId)>,
    },
    /// Softmax attention of each row's query heads over its sequence's entries in a `KvCache` node.
    Attend {
        q: ValueId,
        cache: ValueId,
        attention: Attention,
        terms: ScoreTerms,
        chosen: Option<ChosenBlocks>,
    },
    /// One softmax over a window of `recent`, and over the entries of `compressed` whose blocks have ended
    /// by this row: all of them, or those that a `Select` has `chosen`.
    AttendLatent {
        q: ValueId,
        recent: ValueId,
        compressed: Option<ValueId>,
        chosen: Option<ValueId>,
        attention: LatentAttention,
    },
    /// Scores the entries of a latent cache whose blocks have ended by this row, by `Σ shares[h]·relu(q[h]·entry)`
    /// over the heads. The result is the numbers of the best, as many as it is wide, in rising order. A tie goes to
    /// the lower number. If there are too few entries, -1 follows them.
    Select {
        q: ValueId,
        shares: ValueId,
        cache: ValueId,
    },
    /// Keeps the rows whose output is wanted.
    OutputRows {
        x: ValueId,
    },
}

impl Op {
    pub fn inputs(&self) -> Vec<ValueId> {
        self.clone().inputs_mut().into_iter().map(|input| *input).collect()
    }

    pub(crate) fn inputs_mut(&mut self) -> Vec<&mut ValueId> {
        match self {
            Self::Embed { .. }
            | Self::Lookup { .. }
            | Self::Ngrams { .. }
            | Self::KvCache { append: None, .. } => vec![],
            Self::RmsNorm { x, .. }
            | Self::LayerNorm { x, .. }
            | Self::Matmul { x, .. }
            | Self::Bias { x, .. }
            | Self::Map { x, .. }
            | Self::Rotate { x, .. }
            | Self::Transpose { x, .. }
            | Self::Slice { x, .. }
            | Self::Conv { x, .. }
            | Self::HyperShares { logits: x, .. }
            | Self::Rope { x, .. }
            | Self::OutputRows { x } => vec![x],
            Self::Gated { gate: a, up: b, .. }
            | Self::ClampedSwiglu { gate: a, up: b, .. }
            | Self::Add { a, b }
            | Self::Concat { a, b, .. }
            | Self::Scan { inputs: a, time: b, .. }
            | Self::Mix { x: a, shares: b, .. }
            | Self::StepConv { x: a, changes: b, .. }
            | Self::RoutedMatmul { x: a, route: b, .. }
            | Self::ExpertScale { x: a, route: b, .. }
            | Self::ExpertBias { x: a, route: b, .. }
            | Self::Compress { values: a, scores: b, .. }
            | Self::GatedMean { gate: a, x: b }
            | Self::KvCache { append: Some((a, b)), .. } => vec![a, b],
            Self::Attend { q, cache, chosen, .. } => {
                [q, cache].into_iter().chain(chosen.as_mut().map(|chosen| &mut chosen.numbers)).collect()
            }
            Self::Spread { x, shares, onto } => [x, shares].into_iter().chain(onto).collect(),
            Self::Delta { qkv: a, alpha: b, beta: c, .. }
            | Self::HyperWrite { streams: a, update: b, shares: c }
            | Self::Select { q: a, shares: b, cache: c } => vec![a, b, c],
            Self::Route { logits, fixed, .. } => [logits].into_iter().chain(fixed).collect(),
            Self::AttendLatent { q, recent, compressed, chosen, .. } => {
                [q, recent].into_iter().chain(compressed).chain(chosen).collect()
            }
        }
    }

    /// The first of [`Op::weights`].
    pub fn weight(&self) -> Option<&Weight> {
        self.weights().first().copied()
    }

    pub fn weights(&self) -> Vec<&Weight> {
        match self {
            Self::Embed { table } => table.iter().collect(),
            Self::Lookup { table: weight, .. }
            | Self::RmsNorm { gain: weight, .. }
            | Self::LayerNorm { gain: weight, .. }
            | Self::Matmul { weight, .. }
            | Self::StepConv { taps: weight, .. }
            | Self::RoutedMatmul { weight, .. }
            | Self::ExpertScale { scales: weight, .. }
            | Self::ExpertBias { biases: weight, .. }
            | Self::Bias { bias: weight, .. } => vec![weight],
            Self::Rotate { signs, .. } => signs.iter().collect(),
            Self::Route { routing, .. } => routing.bias.iter().chain(&routing.expert_scales).collect(),
            Self::Delta { rule, .. } => vec![&rule.decay_rate, &rule.decay_bias],
            Self::Scan { scan, .. } => vec![&scan.decay_rate, &scan.time_bias, &scan.skip],
            Self::Conv { taps, bias, .. } => [taps].into_iter().chain(bias).collect(),
            Self::HyperShares { connection, .. } => vec![&connection.scales, &connection.base],
            Self::Attend { terms, .. } => terms.sinks.iter().chain(&terms.relative_bias).collect(),
            Self::AttendLatent { attention, .. } => vec![&attention.sinks],
            _ => vec![],
        }
    }

    /// The recurrent state that it reads and writes.
    pub fn recurrent_state(&self) -> Option<RecurrentId> {
        self.clone().recurrent_state_mut().copied()
    }

    pub(crate) fn recurrent_state_mut(&mut self) -> Option<&mut RecurrentId> {
        match self {
            Self::Conv { state, .. } | Self::Delta { state, .. } | Self::Scan { state, .. } => Some(state),
            Self::Compress { compression, .. } => Some(&mut compression.state),
            _ => None,
        }
    }

    pub fn writes_state(&self) -> bool {
        matches!(
            self,
            Self::KvCache { append: Some(_), .. }
                | Self::Conv { .. }
                | Self::Delta { .. }
                | Self::Scan { .. }
                | Self::Compress { .. }
        )
    }

    /// Whether a row of the result needs only that row of the inputs, and not its place in the step.
    pub(crate) fn is_row_wise(&self) -> bool {
        matches!(
            self,
            Self::RmsNorm { .. }
                | Self::LayerNorm { .. }
                | Self::Matmul { .. }
                | Self::Bias { .. }
                | Self::Gated { .. }
                | Self::ClampedSwiglu { .. }
                | Self::Add { .. }
                | Self::Map { .. }
                | Self::Rotate { .. }
                | Self::Transpose { .. }
                | Self::GatedMean { .. }
                | Self::Spread { .. }
                | Self::Slice { .. }
                | Self::Concat { .. }
                | Self::Mix { .. }
                | Self::Route { .. }
                | Self::RoutedMatmul { .. }
                | Self::ExpertScale { .. }
                | Self::ExpertBias { .. }
                | Self::HyperShares { .. }
                | Self::HyperWrite { .. }
        )
    }
}
