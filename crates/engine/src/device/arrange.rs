//! Decides where a model goes when the devices may be too small for it. The ways are tried from the fastest on:
//!
//! 1. Whole, on one device or on the GPUs together.
//! 2. With its experts in the host's memory, and a cache of them on each card.
//! 3. With its experts, and then whole layers, on the CPU.
//! 4. With the CPU's experts on disk, and a cache of them in memory.

use std::sync::Arc;

use hf2q_graph::Device;

use super::split::{Shares, Split};
use crate::memory::budget::{Placement, USEFUL_CONTEXT};
use crate::{Error, Model, STEP_ROWS, Settings, Workload};

/// Beside an expert cache, state gets one part in so many of what is spare, or more for a useful context.
const STATE_SHARE: u64 = 8;
/// Its share of the host's memory where no ceiling is set. It is not touched until it is used, so other programs keep it.
const HOST_STATE_SHARE: u64 = 4;

#[derive(Clone, Copy)]
pub(super) struct Arranger<'a> {
    pub model: &'a Model,
    pub settings: &'a Settings,
    pub workload: &'a Workload,
    pub cpu: &'a Arc<dyn Device>,
    /// Whether a card's experts may be in the host's memory.
    pub may_pin: bool,
}

impl Arranger<'_> {
    fn place(&self, device: &dyn Device) -> Result<Placement, Error> {
        Placement::new(device, self.model, self.settings, self.workload)
    }

    pub fn is_too_small(&self, device: &dyn Device) -> bool {
        matches!(self.place(device), Err(Error::DoesNotFit { .. }))
    }

    fn asked_context(&self) -> Option<usize> {
        self.workload.length.or(self.settings.context)
    }

    fn useful_context(&self) -> usize {
        self.asked_context().unwrap_or(self.model.trained_context().min(USEFUL_CONTEXT))
    }

    /// If nothing fits, this is the device that comes nearest, so that its refusal names what is really needed.
    pub fn on_cpu(&self) -> Arc<dyn Device> {
        if !self.is_too_small(&**self.cpu) {
            return self.cpu.clone();
        }
        let least = || self.cpu.caching_experts(self.model.graph(), 0, 0);
        self.caching(&**self.cpu, 0, STEP_ROWS).or_else(least).unwrap_or_else(|| self.cpu.clone())
    }

    /// `is_unified` says that the GPU's memory is the CPU's too.
    pub fn on_gpus(&self, gpus: &[Arc<dyn Device>], is_unified: bool) -> Arc<dyn Device> {
        let host = self.cpu.memory();
        let whole = match gpus {
            [gpu] => gpu.clone(),
            _ => Arc::new(self.split(gpus, 0, Some(host))),
        };
        if !self.is_too_small(&*whole) {
            return whole;
        }
        let arranged = if is_unified {
            // A ceiling on memory that both use is not raised by moving weights.
            let left = host.saturating_sub(gpus[0].memory());
            let moved = self.settings.memory.is_none().then(|| self.moving(gpus, left, false)).flatten();
            moved.or_else(|| self.streaming_beside(gpus))
        } else {
            let cached = self.may_pin.then(|| self.caching(&*whole, host, self.useful_context())).flatten();
            cached.or_else(|| self.moving(gpus, host, true))
        };
        arranged.unwrap_or(whole)
    }

    fn split(&self, gpus: &[Arc<dyn Device>], moves: usize, host_bytes: Option<u64>) -> Split {
        let ceiling = self.settings.memory.map(|size| size.0);
        Split::new(gpus, self.cpu, self.model.graph(), moves, host_bytes, ceiling)
    }

    /// The device with the largest expert cache that leaves room for a useful context. That is halved, down to
    /// `least_context`, while it would take most of what is spare.
    fn caching(&self, device: &dyn Device, host_bytes: u64, least_context: usize) -> Option<Arc<dyn Device>> {
        let with_spare = |spare| device.caching_experts(self.model.graph(), spare, host_bytes);
        let least = with_spare(0)?;
        let is_shared = self.settings.memory.is_none() && device.uses_host_memory();
        let share = if is_shared { HOST_STATE_SHARE } else { STATE_SHARE };
        let mut context = self.useful_context();
        loop {
            let settings = Settings { context: Some(context), ..self.settings.clone() };
            let plan =
                Placement::new(&*least, self.model, &settings, self.workload).map(|placed| placed.plan);
            let is_last = self.asked_context().is_some() || context / 2 < least_context;
            if let Ok(plan) = plan {
                let spare = plan.ceiling - plan.weights - plan.buffers;
                let is_known = self.workload.length.is_some();
                let state = if is_known { plan.least_state } else { plan.least_state.max(spare / share) };
                if is_last || state <= spare / 2 {
                    return with_spare(spare - state).filter(|cached| self.place(&**cached).is_ok());
                }
            }
            if is_last {
                return None;
            }
            context /= 2;
        }
    }

    /// The split that keeps the most on the GPUs, if any lets the model fit. The CPU may take `host_bytes`.
    fn moving(&self, gpus: &[Arc<dyn Device>], host_bytes: u64, may_stream: bool) -> Option<Arc<dyn Device>> {
        // The host's limit is left out of the search, since it tightens as the GPU's eases.
        let unbounded = |moves: usize| self.split(gpus, moves, Some(u64::MAX));
        let moves: Vec<usize> = (1..=Shares::most_moves(self.model.graph())).collect();
        // What the host has left beside so many times its state. KV pages may take only half of its room.
        let host_spare = |split: &Split, states: u64| {
            let [fixed, state] = split.host_needs(&self.place(split).ok()?);
            host_bytes.checked_sub(fixed + states * state)
        };
        [self.useful_context(), 1].into_iter().find_map(|context| {
            let is_too_few = |&moves: &usize| {
                !self.place(&unbounded(moves)).is_ok_and(|placed| placed.plan.context >= context)
            };
            let found = unbounded(*moves.get(moves.partition_point(is_too_few))?).with_host(host_bytes);
            if host_spare(&found, 1).is_some() {
                return Some(Arc::new(found) as _);
            }
            let least = found.streaming(0).filter(|_| may_stream)?;
            let streaming = found.streaming(host_spare(&least, 2)?)?;
            host_spare(&streaming, 1).map(|_| Arc::new(streaming) as _)
        })
    }

    /// In one memory a cache serves more choices than whole layers on the GPU would, so the CPU takes all the experts.
    fn streaming_beside(&self, gpus: &[Arc<dyn Device>]) -> Option<Arc<dyn Device>> {
        let split = self.split(gpus, Shares::expert_moves(self.model.graph()), None);
        let cached = self.caching(&split, 0, STEP_ROWS)?;
        self.place(&*cached).is_ok_and(|placed| split.gpu_holds(&placed)).then_some(cached)
    }
}

#[cfg(test)]
mod tests {
    use std::fmt;

    use hf2q_cpu::Cpu;
    use hf2q_fixtures::Tiny;
    use hf2q_graph::check::Trial;
    use hf2q_graph::{ExpertCacheSize, Graph, KvType, Plan, PlanLimits, State, StateLayout};
    use serde_json::json;

    use super::*;

    /// The CPU, with this much memory and no process in it.
    struct Limited {
        device: Arc<dyn Device>,
        memory: u64,
        can_cache: bool,
    }

    impl fmt::Display for Limited {
        fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
            self.device.fmt(f)
        }
    }

    impl Device for Limited {
        fn memory(&self) -> u64 {
            self.memory
        }

        fn uses_host_memory(&self) -> bool {
            false
        }

        fn weight_bytes(&self, graph: &Graph) -> u64 {
            self.device.weight_bytes(graph)
        }

        fn caching_experts(&self, graph: &Graph, spare: u64, host_bytes: u64) -> Option<Arc<dyn Device>> {
            let device = self.device.caching_experts(graph, spare, host_bytes).filter(|_| self.can_cache)?;
            Some(Arc::new(Self { device, ..*self }))
        }

        fn expert_cache(&self) -> Option<ExpertCacheSize> {
            self.device.expert_cache()
        }

        fn state(&self, layout: &StateLayout) -> Result<Arc<dyn State>, hf2q_graph::Error> {
            self.device.state(layout)
        }

        fn plan(
            &self,
            graph: &Graph,
            state: &Arc<dyn State>,
            limits: PlanLimits,
        ) -> Result<Box<dyn Plan>, hf2q_graph::Error> {
            self.device.plan(graph, state, limits)
        }
    }

    #[test]
    fn each_shortage_gets_its_arrangement_and_the_same_bits() {
        let mut tiny = Tiny::default();
        let own = json!({
            "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_hidden_layers": 8, "hidden_size": 64,
            "head_dim": 8, "num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 128,
        });
        tiny.config.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("mixture.gguf");
        tiny.write_gguf(&path, "f16".parse().unwrap()).unwrap();
        let model = &Model::open(path).unwrap();
        let limited = |percent: u64, can_cache| -> Arc<dyn Device> {
            let memory = model.graph().weight_bytes() * percent / 100;
            Arc::new(Limited { device: Arc::new(Cpu::new(None, Some(1))), memory, can_cache })
        };
        let logits = |device: &dyn Device| {
            Trial::new(device, model.graph(), KvType::F16).unwrap().run(&[vec![9], vec![1]]).unwrap()
        };
        let whole = logits(&*limited(200, false));

        // The memory of each GPU and of the host, as percentages of the weights. Then what the description ends with.
        let cases: [(&[u64], bool, u64, bool, &str); 7] = [
            (&[200], true, 200, false, "1 thread)"),
            (&[90, 90], true, 200, false, "for 4 layers"),
            (&[60], true, 200, false, "stay on disk"),
            (&[60], false, 200, false, "thread) for the experts of 5 layers"),
            (&[40], false, 70, false, "stay on disk for the experts of 7 layers"),
            (&[90], false, 180, true, "thread) for the experts of 3 layers"),
            (&[50], false, 75, true, "stay on disk for the experts of 8 layers"),
        ];
        for (cards, can_cache, host, is_unified, ending) in cases {
            let gpus: Vec<_> = cards.iter().map(|&percent| limited(percent, can_cache)).collect();
            let (settings, workload) = (&Settings::default(), &Workload::generation(1));
            let arranger = Arranger { model, settings, workload, cpu: &limited(host, true), may_pin: true };
            let device = arranger.on_gpus(&gpus, is_unified);
            assert!(device.to_string().ends_with(ending), "{cards:?} and {host}: {device}");
            assert_eq!(arranger.place(&*device).unwrap().plan.context, 512);
            assert!(logits(&*device) == whole, "{device}");
            let unpinned = Arranger { may_pin: false, ..arranger }.on_gpus(&gpus, is_unified);
            assert!(arranger.place(&*unpinned).is_ok() && (is_unified || unpinned.expert_cache().is_none()));
        }
    }
}
