//! The operations, the graph builder, the device interface and the scalar interpreter.
//!
//! A model family records its forward pass once on a [`Builder`]. A [`Device`] turns the resulting
//! [`Graph`] into a [`Plan`], which runs ragged [`Batch`]es against paged [`State`]. The
//! [`Interpreter`] defines what each operation means, and [`check`] holds other devices to it.

mod batch;
mod buffers;
mod builder;
pub mod check;
mod device;
mod draw;
mod error;
mod experts;
mod folding;
mod function;
mod graph;
mod interpreter;
mod journal;
mod ngrams;
mod op;
mod parameters;
mod rewrite;
mod rope;
mod rotation;
mod rules;
mod stages;
mod state;
mod state_shape;
mod weight;

pub use batch::{Batch, BlockTable, Mutual, RecurrentSlots, Segment};
pub use buffers::{Access, Buffers};
pub use builder::{Builder, Compressed, Extension, KvCache, Route, Shares, Value};
pub use device::{Device, Plan, PlanLimits, host_memory};
pub use draw::{Draw, Drawn, Draws, Outcome};
pub use error::Error;
pub use experts::{ExpertBank, ExpertCacheSize, ExpertPool};
pub use folding::Folding;
pub use function::{Activation, ClampedSwiglu, Function, first_maximum};
pub use graph::{Graph, Tap};
pub use interpreter::Interpreter;
pub use journal::Journal;
pub use ngrams::NgramHash;
pub use op::{ChosenBlocks, Node, Op, Rows, ValueId};
pub use parameters::{
    Attention, Compression, DeltaRule, ExpertGroups, HyperConnection, Key, LatentAttention, Mask, Routing,
    Score, ScoreTerms, SelectiveScan,
};
pub use rewrite::MatmulInput;
pub use rope::{Pairs, Rope};
pub use rules::BatchRules;
pub use stages::{Stage, Stages};
pub use state::{State, StateLayout, own_state};
pub use state_shape::{KvCacheId, KvCacheShape, KvType, PAGE_ROWS, RecurrentId, UnitKind};
pub use weight::{PackedWeights, Weight, WeightBytes};
