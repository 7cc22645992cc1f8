//! Settles a model's context and the size of its state on a device.
//! Invariant: the plan's total is within its ceiling, and its state holds one whole context.

use hf2q_graph::{Buffers, Device, Graph, KvType, PAGE_ROWS, Part, PlanLimits, StateLayout};
use hf2q_state::Room;

use crate::{Cache, Compute, Error, MAX_CONTEXT, MemoryPlan, Model, STEP_ROWS, Size, Workload};

/// The program, its threads and the requests on their way in. A debug build has 34 MB more code.
const PROCESS_BYTES: u64 = (48 << 20) + if cfg!(debug_assertions) { 34_000_000 } else { 0 };
/// The metadata, the tokenizer and the grammars' tree.
const BYTES_A_TOKEN: u64 = 1024;
/// One turn keeps about four.
const LEAST_SNAPSHOTS: usize = 4;
const SNAPSHOTS_A_CONTEXT: usize = 8;
/// The conversations that a cache holds beside those which are running, each at its longest.
const IDLE_CONTEXTS: usize = 8;

pub(crate) struct Placement {
    pub graph: Graph,
    pub limits: PlanLimits,
    pub layout: StateLayout,
    pub plan: MemoryPlan,
}

impl Placement {
    pub fn new(
        device: &dyn Device,
        model: &Model,
        compute: &Compute,
        workload: &Workload,
    ) -> Result<Self, Error> {
        let usual = if model.graph().is_f32() { KvType::F32 } else { KvType::F16 };
        let (kv_type, graph) =
            (compute.settings.kv_type.unwrap_or(usual), model.graph().with_taps(&workload.taps));
        let graph = if kv_type == KvType::Q8 { graph.rotated() } else { graph };
        let [outputs, sequences] =
            [workload.outputs, workload.sequences].map(|most| most.clamp(1, STEP_ROWS));
        let limits = PlanLimits { rows: STEP_ROWS, outputs, sequences };
        let asked = workload.length.or(compute.settings.context);
        let empty = StateLayout::empty(&graph, kv_type);
        let sizing = Sizing { device, reach: asked.unwrap_or(model.trained_context()), sequences, empty };

        let (ceiling, weights) = (compute.memory_of(device), device.weight_bytes(&graph));
        let largest_unit = Part::ALL.map(|part| sizing.empty.unit_bytes(part)).into_iter().max().unwrap_or(0);
        let process = PROCESS_BYTES
            + BYTES_A_TOKEN * model.vocab_size() as u64
            + workload.spare_units as u64 * largest_unit;
        let buffers = Buffers::unfused_bytes(&graph, limits)
            + model.reserved()
            + if device.uses_host_memory() { process } else { 0 };
        let mut room = ceiling.saturating_sub(weights + buffers);
        if let Cache::Within(Size(budget)) = workload.cache {
            room = room.min(budget);
        }

        let has_cache = workload.cache != Cache::Leftover;
        let least_snapshots = workload.length.map_or(usize::from(has_cache) * LEAST_SNAPSHOTS, |_| sequences);
        let most_pages = device.max_pages(graph.logs(), kv_type).min(MAX_CONTEXT / PAGE_ROWS);
        // A cached page that is part full is copied, so it takes one more.
        let copied = usize::from(has_cache);
        let longest =
            sizing.pages_within(room, least_snapshots).min(most_pages).saturating_sub(copied) * PAGE_ROWS;
        let context = asked.unwrap_or(model.trained_context().min(longest.max(STEP_ROWS))).max(1);
        // A workload of known length needs all of its sequences in memory at once.
        let least_pages = context.div_ceil(PAGE_ROWS) * workload.length.map_or(1, |_| sequences) + copied;
        let least_state = sizing.bytes(least_pages, least_snapshots);
        let (needed, device) = (weights + buffers + least_state, device.to_string());
        if needed > ceiling {
            return Err(Error::DoesNotFit {
                device,
                context,
                needed: Size(needed),
                available: Size(ceiling),
            });
        } else if least_state > room {
            return Err(Error::StateDoesNotFit { context, needed: Size(least_state), budget: Size(room) });
        } else if least_pages > most_pages {
            return Err(Error::ContextTooLarge { device, context, most: longest });
        }

        let (share, contexts) = match workload.cache {
            Cache::Leftover => (4, sequences),
            Cache::Modest => (4, sequences + IDLE_CONTEXTS),
            Cache::Ample => (1, sequences + IDLE_CONTEXTS),
            Cache::Within(_) => (1, usize::MAX),
        };
        let spare = (room - least_state) / share;
        let snapshot_bytes = sizing.layout(0, 1).bytes() - sizing.layout(0, 0).bytes();
        let more_snapshots = (spare / 2).checked_div(snapshot_bytes).filter(|_| has_cache).unwrap_or(0);
        let snapshots = least_snapshots
            + (more_snapshots as usize).min(SNAPSHOTS_A_CONTEXT * (sequences + IDLE_CONTEXTS));
        let wanted = contexts.saturating_mul(context.div_ceil(PAGE_ROWS)).min(most_pages);
        let layout = sizing.layout(
            sizing.pages_within(least_state + spare, snapshots).min(wanted).max(least_pages),
            snapshots,
        );
        let (state, tokens) = (sizing.device.state_bytes(&layout), layout.pages * PAGE_ROWS);
        let snapshots = if snapshot_bytes > 0 { snapshots } else { 0 };
        let plan = MemoryPlan { ceiling, weights, buffers, state, least_state, context, tokens, snapshots };
        Ok(Self { graph, limits, layout, plan })
    }
}

struct Sizing<'a> {
    device: &'a dyn Device,
    empty: StateLayout,
    sequences: usize,
    /// No window is longer than this.
    reach: usize,
}

impl Sizing<'_> {
    fn layout(&self, pages: usize, snapshots: usize) -> StateLayout {
        let room = Room { sequences: self.sequences, step_rows: STEP_ROWS, snapshots };
        let window_pages = self.empty.window().map_or(0, |window| room.window_pages(window.min(self.reach)));
        StateLayout { pages, window_pages, fold_slots: room.fold_slots(), ..self.empty.clone() }
    }

    fn bytes(&self, pages: usize, snapshots: usize) -> u64 {
        self.device.state_bytes(&self.layout(pages, snapshots))
    }

    fn pages_within(&self, bytes: u64, snapshots: usize) -> usize {
        let (left, page) =
            (bytes.saturating_sub(self.bytes(0, snapshots)), self.bytes(1, 0) - self.bytes(0, 0));
        left.checked_div(page).unwrap_or(u64::MAX).min(MAX_CONTEXT as u64) as usize
    }
}
