//! Settles a model's context and the size of its state on a device.

use hf2q_graph::{Buffers, Device, Graph, KvType, PAGE_ROWS, PlanLimits, StateLayout};
use hf2q_state::Room;

use crate::memory::Budget;
use crate::{Compute, Error, STEP_ROWS, Size, Workload};

pub(crate) struct Placement {
    pub device: String,
    pub context: usize,
    pub layout: StateLayout,
}

impl Placement {
    pub fn new(
        device: &dyn Device,
        graph: &Graph,
        limits: PlanLimits,
        trained: usize,
        compute: &Compute,
        workload: &Workload,
    ) -> Result<Self, Error> {
        let kv_type =
            compute.settings.kv_type.unwrap_or(if graph.is_f32() { KvType::F32 } else { KvType::F16 });
        let asked = workload.length.or(compute.settings.context);
        let mut layout = StateLayout::empty(graph, kv_type);
        let room =
            Room { sequences: limits.sequences, step_rows: limits.rows, marks: workload.length.is_some() };
        let reach = layout.window().map(|window| window.min(asked.unwrap_or(trained)));
        layout.window_pages = reach.map_or(0, |rows| room.window_pages(rows));
        layout.fold_slots = room.fold_slots();
        let budget = Budget {
            available: compute.memory_of(device),
            fixed: graph.weight_bytes() + Buffers::unfused_bytes(graph, limits) + layout.bytes(),
            page_bytes: layout.page_bytes(),
            max_pages: device.max_pages(graph.logs(), kv_type),
        };
        let context = asked.unwrap_or(trained.min(budget.longest_context().max(STEP_ROWS))).max(1);
        // A workload of known length needs all of its sequences in memory at once.
        let held = match workload.length {
            Some(_) => context.div_ceil(PAGE_ROWS).saturating_mul(PAGE_ROWS * limits.sequences),
            None => context,
        };
        let device = device.to_string();
        if budget.bytes_for(held) > budget.available {
            let (needed, available) = (Size(budget.bytes_for(held)), Size(budget.available));
            return Err(Error::DoesNotFit { device, context: held, needed, available });
        }
        if held > budget.longest_context() {
            return Err(Error::ContextTooLarge { device, context: held, most: budget.longest_context() });
        }
        if context > trained {
            tracing::warn!(
                "a context of {context} is past the {trained} tokens that the model was trained on"
            );
        } else if asked.is_none() && context < trained {
            tracing::info!("the context is cut from {trained} to {context} tokens to fit in memory");
        }
        layout.pages = budget.pool_pages(context, limits.sequences).max(held.div_ceil(PAGE_ROWS));
        Ok(Self { device, context, layout })
    }
}
