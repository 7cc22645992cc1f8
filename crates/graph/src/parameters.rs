//! The parameters of the larger operations, each with the formula that it stands for.

use std::ops::Range;

use crate::{RecurrentId, Weight};

/// Which row of a table a row of the step looks up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    Token,
    Position,
    /// Which of a pair of texts the token is in.
    TokenType,
    /// The row's index in its sequence, modulo the table's rows. A table of one row is a constant.
    Phase,
}

/// Query head `i` reads the KV cache's head `i / (heads / KV heads)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attention {
    pub heads: usize,
    /// Multiplies each score.
    pub scale: f32,
    pub mask: Mask,
}

/// What attention's softmax takes beside the products of queries and keys.
#[derive(Clone, Debug, Default)]
pub struct ScoreTerms {
    /// For each head, one more score, which has no value.
    pub sinks: Option<Weight>,
    /// What a score gains by where its key lies. Each head has a row of odd length, whose middle is for the query's own
    /// key. A key beyond either end takes that end's.
    pub relative_bias: Option<Weight>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mask {
    /// A row sees itself and everything before it.
    Causal,
    /// As `Causal`, but only the first row sees the first entry. It is for entries that each stand for
    /// a row and the one before it.
    PastFirst,
    /// A row sees this many entries, ending with itself.
    Window(usize),
    /// A row sees its whole sequence, as far as the step takes it. An encoder's input is one step.
    Whole,
    /// As `Whole`, but no further than this many entries to either side.
    Around(usize),
}

impl Mask {
    /// The first index in its sequence that the row at `index` sees.
    pub fn first_seen(self, index: usize) -> usize {
        match self {
            Self::Causal | Self::Whole => 0,
            Self::PastFirst => index.min(1),
            Self::Window(entries) => (index + 1).saturating_sub(entries),
            Self::Around(reach) => index.saturating_sub(reach),
        }
    }

    /// What the row at `index` sees, of a sequence that has `length` entries after the step.
    pub fn seen(self, index: usize, length: usize) -> Range<usize> {
        let end = match self {
            Self::Causal | Self::PastFirst | Self::Window(_) => index + 1,
            Self::Whole => length,
            Self::Around(reach) => length.min(reach.saturating_add(index + 1)),
        };
        self.first_seen(index)..end
    }
}

/// Attention over latent caches, whose one vector is the key and the value of every head:
/// `Σ exp(scale·q·e)·e / (exp(sink) + Σ exp(scale·q·e))`.
#[derive(Clone, Debug)]
pub struct LatentAttention {
    pub heads: usize,
    pub scale: f32,
    /// The recent entries that a row sees, ending with its own.
    pub window: usize,
    /// One for each head.
    pub sinks: Weight,
}

/// How a router's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Score {
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

/// Chooses the experts with the highest `score + bias`, the highest first and the lower number in a tie.
/// An expert's share is its score, over the sum of the chosen scores if `normalise`, times `scale` and
/// its own entry in `expert_scales`.
#[derive(Clone, Debug)]
pub struct Routing {
    pub chosen: usize,
    pub score: Score,
    pub bias: Option<Weight>,
    pub normalise: bool,
    pub scale: f32,
    pub expert_scales: Option<Weight>,
    pub groups: Option<ExpertGroups>,
}

/// Cuts the experts into `count` runs, and lets only those of the best `kept` be chosen. A run counts by the sum of its
/// two highest `score + bias`, and the lower number wins a tie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertGroups {
    pub count: usize,
    pub kept: usize,
}

impl ExpertGroups {
    pub const MAX_COUNT: usize = 256;

    /// Whether the runs are equal and have two experts each, and the kept ones hold enough to choose from.
    pub fn suit(self, experts: usize, chosen: usize) -> bool {
        let size = experts / self.count.max(1);
        let is_even = size >= 2 && size * self.count == experts && self.count <= Self::MAX_COUNT;
        is_even && self.kept <= self.count && self.kept * size >= chosen
    }
}

impl Routing {
    /// Added to the sum of the chosen scores, which can underflow.
    pub const SUM_FLOOR: f32 = 1e-20;

    /// A softmax, normalised again over the chosen.
    pub fn top(chosen: usize) -> Self {
        Self {
            chosen,
            score: Score::Softmax,
            bias: None,
            normalise: true,
            scale: 1.0,
            expert_scales: None,
            groups: None,
        }
    }
}

/// The gated delta rule. A row holds every query head, then every key head, then every value head.
/// Queries and keys are divided by `√(Σx² + EPS)`, and queries by `√key_dim` too. Value head `i` uses
/// [`DeltaRule::key_head`], and has a matrix `S` of `key_dim` by `value_dim` in the recurrent state. For each row:
///
/// ```text
/// S *= exp(decay_rate[i] · softplus(alpha[i] + decay_bias[i]))
/// S += k ⊗ sigmoid(beta[i]) · (v − Sᵀk)
/// result = Sᵀq
/// ```
#[derive(Clone, Debug)]
pub struct DeltaRule {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// Whether the value heads of one key head are neighbours. If not, they cycle through the key heads.
    pub grouped: bool,
    pub decay_rate: Weight,
    pub decay_bias: Weight,
}

impl DeltaRule {
    pub const EPS: f32 = 1e-6;

    /// How many neighbouring value heads share a key head.
    pub fn neighbours(&self) -> usize {
        if self.grouped { self.value_heads / self.key_heads } else { 1 }
    }

    pub fn key_head(&self, value_head: usize) -> usize {
        value_head / self.neighbours() % self.key_heads
    }
}

/// Mamba-2's selective scan. A row holds every head's `x`, then every group's `B`, then every group's `C`. Neighbouring
/// heads share a group. Head `i` has a matrix `S` of `state_dim` by `head_dim` in the recurrent state. For each row:
///
/// ```text
/// Δ = softplus(time[i] + time_bias[i])
/// S = exp(decay_rate[i] · Δ) · S + B ⊗ Δ·x
/// result = SᵀC + skip[i] · x
/// ```
#[derive(Clone, Debug)]
pub struct SelectiveScan {
    pub heads: usize,
    pub head_dim: usize,
    pub groups: usize,
    pub state_dim: usize,
    pub decay_rate: Weight,
    pub time_bias: Weight,
    pub skip: Weight,
}

impl SelectiveScan {
    pub fn input_width(&self) -> usize {
        self.heads * self.head_dim + 2 * self.groups * self.state_dim
    }

    /// The channels of a row that hold a head's `x`, `B` and `C`.
    pub fn channels_of(&self, head: usize) -> [Range<usize>; 3] {
        let x = head * self.head_dim;
        let b = self.heads * self.head_dim + head / (self.heads / self.groups) * self.state_dim;
        let c = b + self.groups * self.state_dim;
        [x..x + self.head_dim, b..b + self.state_dim, c..c + self.state_dim]
    }
}

/// Pools each block of `stride` rows into the block's last row, by a softmax of the scores in each
/// channel. Other rows get zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Compression {
    pub stride: usize,
    /// The inputs are twice as wide as the result. The pool takes the first half of the channels from
    /// the block before, if there is one, and the second half from this block.
    pub overlap: bool,
    /// The values and scores of the last `reach() - 1` rows.
    pub state: RecurrentId,
}

impl Compression {
    /// The rows in a pool.
    pub fn reach(self) -> usize {
        self.stride * (1 + usize::from(self.overlap))
    }
}

/// How several residual streams are read and written, from logits `m`, for `n` streams:
///
/// ```text
/// read[i]     = sigmoid(scales[0]·m[i] + base[i]) + eps
/// write[j]    = 2·sigmoid(scales[1]·m[n+j] + base[n+j])
/// carry[i][j] = softmax over j of (scales[2]·m[2n+ni+j] + base[2n+ni+j]), + eps
/// ```
///
/// `carry` is divided by its sums over `i`; then, `iterations - 1` times, by those over `j` and over `i`.
/// Each sum has `eps` added. The result is laid out like `m`. An `m` of width `n` gives `read` alone.
#[derive(Clone, Debug)]
pub struct HyperConnection {
    pub streams: usize,
    pub scales: Weight,
    pub base: Weight,
    pub iterations: usize,
    pub eps: f32,
}

impl HyperConnection {
    pub const MAX_STREAMS: usize = 8;
}
