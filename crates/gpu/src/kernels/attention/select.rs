//! The kernels that score a latent cache's entries, and choose the best.

use hf2q_graph::{Error, PAGE_ROWS, ValueId};
use minijinja::context;

use super::{LARGEST_HEAD, require_head};
use crate::kernels::builder::KernelBuilder;
use crate::kernels::kv_cache::KvSide;
use crate::kernels::launch::Grid;
use crate::kernels::task::NARROW_ROWS;
use crate::kernels::{FusedGraph, GpuKernel, Resource, ScratchBuffer};

/// The workgroups that score one row's entries in a narrow step.
const SCORING_LAYERS: usize = 1024;
/// The rows that a wide step scores at a time, and the memory that their scores may take.
const SCORED_ROWS: usize = 512;
const SCORE_BYTES: usize = 128 << 20;

pub(in crate::kernels) fn select(
    fused: FusedGraph,
    id: ValueId,
    [q, shares, cache]: [ValueId; 3],
) -> Result<Vec<GpuKernel>, Error> {
    let (cache, shape) = fused.setting.graph.kv_cache_of(cache);
    require_head(shape.key_dim, LARGEST_HEAD)?;
    let most_entries = (fused.setting.pages * PAGE_ROWS / shape.stride).max(1);
    let is_wide = !KernelBuilder::new(fused, id).width().is_narrow();
    let score_bytes = SCORE_BYTES.min(fused.setting.abilities.binding_bytes as usize);
    let lines = if is_wide { (score_bytes / (4 * most_entries)).clamp(1, SCORED_ROWS) } else { NARROW_ROWS };
    let kernel = |scores: bool, chooses: bool| {
        let mut builder = KernelBuilder::new(fused, id);
        let layers = if chooses { 1 } else { SCORING_LAYERS };
        let merits =
            Resource::Scratch(ScratchBuffer::Merits, 4 * lines.min(builder.capacity()) * most_entries);
        let arguments = context! {
            scores,
            layers,
            lines,
            most_entries,
            heads => fused.width_of(shares),
            dim => shape.key_dim,
            stride => shape.stride,
            most => fused.width_of(id),
            kv => builder.kv_type(),
            q => builder.input(q),
            shares => builder.input(shares),
            cache => builder.read_cache(cache, KvSide::Keys, builder.cache_element()),
            merits => builder.write(merits, "u32"),
            result => chooses.then(|| builder.store(id)),
        };
        let grid = if chooses { Grid::RowsUpTo(lines) } else { Grid::Spans { most: layers, each_page: 1 } };
        builder.finish("select.wgsl", 256, (grid, 1), [0, fused.width_of(q) / shape.stride], arguments)
    };
    Ok(if is_wide { vec![kernel(true, true)] } else { vec![kernel(true, false), kernel(false, true)] })
}
