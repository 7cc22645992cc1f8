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
mod graph;
mod interpreter;
mod op;
mod rewrite;
mod rope;
mod state;
mod weight;

pub use batch::{Batch, BatchRules, Segment};
pub use buffers::{Access, Buffers};
pub use builder::{Builder, Log, Value};
pub use device::{Device, Error, Plan, PlanLimits, host_memory};
pub use graph::{Graph, Tap};
pub use interpreter::Interpreter;
pub use op::{Activation, Attention, Mask, Node, Op, Rows, ValueId};
pub use rope::{Pairs, Rope};
pub use state::{KvType, LogId, LogShape, PAGE_ROWS, State, StateLayout, own_state};
pub use weight::{PackedWeights, Weight, WeightBytes};
