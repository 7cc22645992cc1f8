//! Settles a model's context and the size of its state on a device.
//! Invariant: the plan's total is within its ceiling, and its state holds one whole context.

use hf2q_graph::{Buffers, Device, Graph, KvType, PAGE_ROWS, PlanLimits, StateLayout, UnitKind};
use hf2q_state::Room;

use crate::{Cache, Error, MAX_CONTEXT, MemoryPlan, Model, STEP_ROWS, Settings, Size, Workload};

/// The program, its threads and the requests on their way in. A debug build has 34 MB more code.
const PROCESS_BYTES: u64 = (48 << 20) + if cfg!(debug_assertions) { 34_000_000 } else { 0 };
/// The metadata, the tokenizer and the grammars' tree.
const BYTES_A_TOKEN: u64 = 1024;
/// One turn keeps about four.
const LEAST_SNAPSHOTS: usize = 4;
const SNAPSHOTS_A_CONTEXT: usize = 8;
/// The conversations that a cache holds beside those which are running, each at its longest.
const IDLE_CONTEXTS: usize = 8;

/// The most rows in a step of a prompt, on any device. A request that arrives during one waits for it.
const MOST_PREFILL_ROWS: usize = 4096;
/// Steps longer than [`STEP_ROWS`] may take one part in so many of what is spare.
const PREFILL_SHARE: u64 = 8;
/// The requests that generate at once: on any device, and at most on one that long steps suit.
const USUAL_SLOTS: usize = 8;
const MOST_SLOTS: usize = 32;
/// The windows and recurrent state of the further ones may take one part in so many of what is spare.
const SLOT_SHARE: u64 = 4;

pub(crate) struct Placement {
    pub graph: Graph,
    pub limits: PlanLimits,
    pub layout: StateLayout,
    pub plan: MemoryPlan,
}

impl Placement {
    /// The one with the longest steps that the device gains from and has memory to spare for.
    pub fn new(
        device: &dyn Device,
        model: &Model,
        settings: &Settings,
        workload: &Workload,
    ) -> Result<Self, Error> {
        let with_rows = |rows| Self::with_rows(device, model, settings, workload, rows);
        let usual = with_rows(STEP_ROWS)?;
        let tokens = usual.plan.context * usual.limits.sequences;
        let wanted = device.prefill_rows(&usual.graph).unwrap_or(STEP_ROWS);
        let mut rows = wanted.min(MOST_PREFILL_ROWS).min(tokens.next_power_of_two());
        while rows > STEP_ROWS {
            match with_rows(rows) {
                Ok(longer) if is_affordable(longer.plan, usual.plan, PREFILL_SHARE) => return Ok(longer),
                _ => rows /= 2,
            }
        }
        Ok(usual)
    }

    /// A device that needs long steps to be busy also decodes many sequences in little more time than a few.
    pub fn usual_slots(device: &dyn Device, model: &Model, settings: &Settings, cache: Cache) -> usize {
        let with_slots = |slots| {
            let workload = Workload { cache, ..Workload::generation(slots) };
            Self::with_rows(device, model, settings, &workload, STEP_ROWS).map(|placed| placed.plan)
        };
        if device.prefill_rows(model.graph()).is_none() {
            return USUAL_SLOTS;
        }
        let Ok(usual) = with_slots(USUAL_SLOTS) else { return USUAL_SLOTS };
        let mut slots = MOST_SLOTS;
        while slots > USUAL_SLOTS
            && !with_slots(slots).is_ok_and(|more| is_affordable(more, usual, SLOT_SHARE))
        {
            slots /= 2;
        }
        slots
    }

    fn with_rows(
        device: &dyn Device,
        model: &Model,
        settings: &Settings,
        workload: &Workload,
        rows: usize,
    ) -> Result<Self, Error> {
        let usual = if model.graph().is_f32() { KvType::F32 } else { KvType::F16 };
        let (kv_type, graph) = (settings.kv_type.unwrap_or(usual), model.graph().with_taps(&workload.taps));
        let graph = if kv_type == KvType::Q8 { graph.rotated() } else { graph };
        let [outputs, sequences] =
            [workload.outputs, workload.sequences].map(|most| most.clamp(1, STEP_ROWS));
        let limits = PlanLimits { rows, outputs, sequences };
        let asked = workload.length.or(settings.context);
        let empty = StateLayout::empty(&graph, kv_type);
        let sizing = Sizing { device, reach: asked.unwrap_or(model.trained_context()), limits, empty };

        let (ceiling, weights) = (settings.memory_of(device), device.weight_bytes(&graph));
        let largest_unit =
            UnitKind::ALL.map(|kind| sizing.empty.unit_bytes(kind)).into_iter().max().unwrap_or(0);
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
        let most_pages = device.max_pages(graph.kv_caches(), kv_type).min(MAX_CONTEXT / PAGE_ROWS);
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

/// Whether `plan` costs at most one part in `share` of the memory that the weights leave, and of the context.
fn is_affordable(plan: MemoryPlan, usual: MemoryPlan, share: u64) -> bool {
    let spare = (usual.ceiling - usual.weights) / share;
    let least_context = usual.context - usual.context / share as usize;
    plan.least() <= usual.least() + spare && plan.context >= least_context
}

struct Sizing<'a> {
    device: &'a dyn Device,
    empty: StateLayout,
    limits: PlanLimits,
    /// No window is longer than this.
    reach: usize,
}

impl Sizing<'_> {
    fn layout(&self, pages: usize, snapshots: usize) -> StateLayout {
        let room = Room { sequences: self.limits.sequences, step_rows: self.limits.rows, snapshots };
        let window_pages = self.empty.window().map_or(0, |window| room.window_pages(window.min(self.reach)));
        StateLayout { pages, window_pages, recurrent_slots: room.recurrent_slots(), ..self.empty.clone() }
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

#[cfg(test)]
mod tests {
    use std::fmt;
    use std::sync::Arc;

    use hf2q_graph::{Interpreter, Plan, State};

    use super::*;

    /// The interpreter, as a card that wants long steps.
    struct Card;

    impl fmt::Display for Card {
        fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("a card")
        }
    }

    impl Device for Card {
        fn memory(&self) -> u64 {
            80 << 30
        }

        fn uses_host_memory(&self) -> bool {
            false
        }

        fn prefill_rows(&self, _: &Graph) -> Option<usize> {
            Some(8192)
        }

        fn state(&self, layout: &StateLayout) -> Result<Arc<dyn State>, hf2q_graph::Error> {
            Interpreter.state(layout)
        }

        fn plan(
            &self,
            graph: &Graph,
            state: &Arc<dyn State>,
            limits: PlanLimits,
        ) -> Result<Box<dyn Plan>, hf2q_graph::Error> {
            Interpreter.plan(graph, state, limits)
        }
    }

    fn model(family: &str) -> Model {
        Model::open(format!("{}/../../tests/stored/{family}.gguf", env!("CARGO_MANIFEST_DIR"))).unwrap()
    }

    fn settings(context: usize) -> Settings {
        Settings { context: Some(context), ..Settings::default() }
    }

    fn within(settings: &Settings, memory: u64) -> Settings {
        Settings { memory: Some(Size(memory)), ..settings.clone() }
    }

    #[test]
    fn steps_are_long_only_where_the_device_gains_and_memory_is_spare() {
        let (model, workload) = (model("gemma4"), Workload::generation(1));
        let place = |device: &dyn Device, settings: &Settings| {
            Placement::new(device, &model, settings, &workload).unwrap()
        };
        let roomy = settings(20_000);
        assert_eq!(place(&Interpreter, &roomy).limits.rows, STEP_ROWS);
        assert_eq!(place(&Card, &settings(700)).limits.rows, 1024);

        let long = place(&Card, &roomy);
        assert_eq!(long.limits.rows, MOST_PREFILL_ROWS);
        assert!(long.layout.window_pages * PAGE_ROWS > MOST_PREFILL_ROWS, "a window has room for the step");
        let usual = Placement::with_rows(&Card, &model, &roomy, &workload, STEP_ROWS).unwrap();
        assert_eq!(place(&Card, &within(&roomy, usual.plan.least())).limits.rows, STEP_ROWS);
    }

    #[test]
    fn slots_are_many_only_on_a_card_with_room_for_their_state() {
        let (model, roomy) = (model("qwen35"), settings(512));
        let slots = |device: &dyn Device, settings: &Settings, cache| {
            Placement::usual_slots(device, &model, settings, cache)
        };
        assert_eq!(slots(&Interpreter, &roomy, Cache::Modest), USUAL_SLOTS);
        assert_eq!(slots(&Card, &roomy, Cache::Modest), MOST_SLOTS);

        let workload = Workload { cache: Cache::Modest, ..Workload::generation(USUAL_SLOTS) };
        let usual = Placement::with_rows(&Card, &model, &roomy, &workload, STEP_ROWS).unwrap().plan;
        for memory in [usual.least(), 1] {
            assert_eq!(slots(&Card, &within(&roomy, memory), Cache::Modest), USUAL_SLOTS);
        }
        assert_eq!(slots(&Card, &roomy, Cache::Within(Size(usual.least_state))), USUAL_SLOTS);
    }
}
