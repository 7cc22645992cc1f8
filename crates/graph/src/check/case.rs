//! What a case is, its tolerances, and the steps that it takes.

use hf2q_quant::BlockType;

use super::Random;
use crate::{Builder, Graph, KvType, Value};

pub struct Case {
    pub name: String,
    pub graph: Graph,
    pub kv_type: KvType,
    /// For each step, the rows that each sequence adds.
    pub steps: Vec<Vec<usize>>,
    /// The largest NMSE against the interpreter.
    pub tolerance: f64,
}

/// Sums in f32, in any order.
pub(super) const F32_SUMS: f64 = 1e-10;
/// A device may round operands to 16 bits, unless all weights and the state are f32.
pub(super) const HALF_OPERANDS: f64 = 2e-6;
/// Rounding a normal input to 8 bits in runs of 256 costs about 5e-5.
const INT8_INPUTS: f64 = 1.5e-4;

pub(super) fn matmul_tolerance(ty: BlockType) -> f64 {
    match ty {
        BlockType::F32 => F32_SUMS,
        BlockType::F16 | BlockType::BF16 | BlockType::F8E4M3 => HALF_OPERANDS,
        _ => INT8_INPUTS,
    }
}

pub(super) fn case(
    name: String,
    tolerance: f64,
    forward: impl for<'g> FnOnce(&'g Builder, &mut Random) -> Value<'g>,
) -> Case {
    case_of(name, tolerance, Graph::build(|g| forward(g, &mut Random::new(7))))
}

pub(super) fn case_of(name: String, tolerance: f64, graph: Graph) -> Case {
    // Decode, each size of a few rows, the largest exact step, and two tiled steps with ragged edges.
    let steps =
        [vec![1], vec![2], vec![1, 2], vec![2, 1, 1], vec![7], vec![9, 7], vec![17], vec![40, 1, 26]].into();
    Case { name, graph, kv_type: KvType::F32, steps, tolerance }
}

/// A case of attention as the engine would plan it for this type.
pub(super) fn over_pages(case: Case, kv_type: KvType) -> Case {
    let graph = if kv_type == KvType::Q8 { case.graph.rotated() } else { case.graph };
    Case { graph, kv_type, steps: steps_over_pages(), ..case }
}

/// Prompts that end on, before and after a page's edge, then decoding beside a prompt, and at a depth
/// where a window's pages are used again.
pub(super) fn steps_over_pages() -> Vec<Vec<usize>> {
    [vec![64, 63, 1], vec![1, 1, 1], vec![1, 2, 70, 5], vec![250], vec![1], vec![200], vec![3, 1, 0, 9]]
        .into()
}
