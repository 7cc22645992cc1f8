//! Settles a model's context and the size of its state on a device.
//! Invariant: the plan's total is within its ceiling, and its state holds one whole context.

use hf2q_graph::{Buffers, Device, Graph, KvType, PAGE_ROWS, PlanLimits, StateLayout};

use super::sizing::StateSizing;
use crate::{Cache, Error, MAX_CONTEXT, MemoryPlan, Model, STEP_ROWS, Settings, Size, Workload};

/// The program, its threads and the requests on their way in. A debug build has 34 MB more code.
const PROCESS_BYTES: u64 = (48 << 20) + if cfg!(debug_assertions) { 34_000_000 } else { 0 };
/// The metadata, the tokenizer and the grammars' tree.
const BYTES_A_TOKEN: u64 = 1024;

/// Unless a context is asked for, a model that does not fit leaves room for this one, which an agent's prompt needs.
pub(crate) const USEFUL_CONTEXT: usize = 32_768;
/// The most rows in a prefill step, on any device. A request that arrives during one waits for it.
const MOST_PREFILL_ROWS: usize = 4096;
/// Steps longer than [`STEP_ROWS`] may take one part in so many of what is spare.
const PREFILL_SHARE: u64 = 8;
/// That share beside an expert cache, where each step of a prompt brings in all the other experts.
const CACHING_PREFILL_SHARE: u64 = 4;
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
        let is_worth = |longer: MemoryPlan| match usual.plan.expert_cache {
            0 => is_affordable(longer, usual.plan, PREFILL_SHARE),
            cache => {
                let spare = usual.plan.ceiling - usual.plan.weights + cache;
                longer.buffers <= usual.plan.buffers + spare / CACHING_PREFILL_SHARE
                    && longer.context >= USEFUL_CONTEXT.min(usual.plan.context / 2)
            }
        };
        while rows > STEP_ROWS {
            match with_rows(rows) {
                Ok(longer) if is_worth(longer.plan) => return Ok(longer),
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

    /// The one whose steps have up to this many rows.
    fn with_rows(
        device: &dyn Device,
        model: &Model,
        settings: &Settings,
        workload: &Workload,
        rows: usize,
    ) -> Result<Self, Error> {
        let usual_kv_type = if model.graph().is_f32() { KvType::F32 } else { KvType::F16 };
        let kv_type = settings.kv_type.unwrap_or(usual_kv_type);
        let mut graph = model.graph().with_taps(&workload.taps);
        if kv_type == KvType::Q8 {
            graph = graph.rotated();
        }
        let limits = PlanLimits {
            rows,
            outputs: workload.outputs.clamp(1, STEP_ROWS),
            sequences: workload.sequences.clamp(1, STEP_ROWS),
        };
        let asked_context = workload.length.or(settings.context);
        let sizing = StateSizing {
            device,
            workload,
            empty: StateLayout::empty(&graph, kv_type),
            limits,
            reach: asked_context.unwrap_or(model.trained_context()),
            most_pages: device.max_context_pages(graph.kv_caches(), kv_type).min(MAX_CONTEXT / PAGE_ROWS),
        };

        let ceiling = settings.memory_of(device);
        let expert_cache = device.expert_cache().map_or(0, |size| size.bytes);
        let weights = device.weight_bytes(&graph) + expert_cache;
        let mut buffers = device.buffer_bytes(Buffers::unfused_bytes(&graph, limits) + model.reserved());
        if device.uses_host_memory() {
            buffers += PROCESS_BYTES + BYTES_A_TOKEN * model.vocab_size() as u64 + sizing.spare_unit_bytes();
        }
        let mut room = ceiling.saturating_sub(weights + buffers);
        if let Cache::Within(Size(budget)) = workload.cache {
            room = room.min(budget);
        }

        let longest = sizing.longest_context(room);
        let fitting_context = model.trained_context().min(longest.max(STEP_ROWS));
        let context = asked_context.unwrap_or(fitting_context).max(1);
        let least_state = sizing.least_bytes(context);
        let needed = weights + buffers + least_state;
        if needed > ceiling {
            let device = device.to_string();
            return Err(Error::DoesNotFit {
                device,
                context,
                needed: Size(needed),
                available: Size(ceiling),
            });
        }
        if least_state > room {
            return Err(Error::StateDoesNotFit { context, needed: Size(least_state), budget: Size(room) });
        }
        if sizing.least_pages(context) > sizing.most_pages {
            return Err(Error::ContextTooLarge { device: device.to_string(), context, most: longest });
        }

        let spare = sizing.share_for_cache(room - least_state);
        let snapshots = sizing.snapshots(spare);
        let layout = sizing.layout(sizing.pages(context, least_state + spare, snapshots), snapshots);
        let plan = MemoryPlan {
            ceiling,
            weights,
            expert_cache,
            buffers,
            state: device.state_bytes(&layout),
            least_state,
            context,
            tokens: layout.pages * PAGE_ROWS,
            snapshots: if sizing.snapshot_bytes() > 0 { snapshots } else { 0 },
        };
        Ok(Self { graph, limits, layout, plan })
    }
}

/// Whether `plan` costs at most one part in `share` of the memory that the weights leave, and of the context.
fn is_affordable(plan: MemoryPlan, usual: MemoryPlan, share: u64) -> bool {
    let spare = (usual.ceiling - usual.weights) / share;
    let least_context = usual.context - usual.context / share as usize;
    plan.least() <= usual.least() + spare && plan.context >= least_context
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
        let model = model("gemma4");
        let workload = Workload::generation(1);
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
        let model = model("qwen35");
        let roomy = settings(512);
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
