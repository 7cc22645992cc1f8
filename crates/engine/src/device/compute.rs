//! Opens the device that the settings name, and chooses where each model runs.

use std::sync::{Arc, Mutex, PoisonError};

use hf2q_cpu::Cpu;
use hf2q_gpu::Gpu;
use hf2q_graph::{Device, Interpreter, KvType};
use hf2q_models::drafters::Drafting;

use crate::device::offload::Offload;
use crate::memory::budget::Placement;
use crate::{Cache, DeviceKind, Error, Model, STEP_ROWS, Settings, Size, Workload};

/// An open device, and the settings under which models are planned on it. Clones share the device.
#[derive(Clone)]
pub struct Compute {
    pub(crate) settings: Settings,
    device: Arc<Mutex<Arc<dyn Device>>>,
    /// Takes a model that does not fit a GPU which the user did not ask for.
    fallback: Option<Arc<Cpu>>,
    /// Takes the part of a model that does not fit a GPU.
    overflow: Option<Overflow>,
}

#[derive(Clone)]
struct Overflow {
    cpu: Arc<Cpu>,
    /// Whether the GPU's memory is the CPU's too.
    is_unified: bool,
}

impl std::fmt::Display for Compute {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.device.lock().unwrap_or_else(PoisonError::into_inner).fmt(f)
    }
}

/// A hardware GPU that works, unless it is an integrated one that the CPU outruns.
fn gpu_in_place_of(cpu: &Cpu) -> Option<Gpu> {
    use hf2q_gpu::Error::{NoAdapter, OnlySoftware};
    match Gpu::open(false) {
        Ok(gpu) if gpu.is_slower_than(cpu) => tracing::info!("using the CPU, which is faster than {gpu}"),
        Ok(gpu) => return Some(gpu),
        // Many machines have no GPU, but every Mac has one.
        Err(error @ (NoAdapter | OnlySoftware { .. })) if !cfg!(target_vendor = "apple") => {
            tracing::debug!("using the CPU, since {error}");
        }
        Err(error) => tracing::warn!("using the CPU, since {error}"),
    }
    None
}

impl Compute {
    pub fn open(settings: Settings) -> Result<Self, Error> {
        let cpu = Arc::new(Cpu::new(settings.isa, settings.threads));
        let gpu = match settings.device {
            DeviceKind::Cpu | DeviceKind::Reference => None,
            _ if settings.mac_kernels => Some(Gpu::open_like_a_mac()?),
            DeviceKind::Gpu => Some(Gpu::open(true)?),
            DeviceKind::Auto => gpu_in_place_of(&cpu),
        };
        let overflow =
            gpu.as_ref().map(|gpu| Overflow { cpu: cpu.clone(), is_unified: gpu.has_unified_memory() });
        let fallback = (gpu.is_some() && settings.device == DeviceKind::Auto).then(|| cpu.clone());
        let device: Arc<dyn Device> = match gpu {
            Some(gpu) => Arc::new(gpu),
            None if settings.device == DeviceKind::Reference => Arc::new(Interpreter),
            None => cpu,
        };
        Ok(Self { settings, device: Arc::new(Mutex::new(device)), fallback, overflow })
    }

    /// The same device, of which a model may take this much.
    pub fn within(&self, memory: Size) -> Self {
        Self { settings: Settings { memory: Some(memory), ..self.settings.clone() }, ..self.clone() }
    }

    /// The same device, on which state has this type.
    pub fn storing(&self, kv_type: KvType) -> Self {
        Self { settings: Settings { kv_type: Some(kv_type), ..self.settings.clone() }, ..self.clone() }
    }

    /// The same device, on which a sequence has at most this many tokens.
    pub fn with_context(&self, context: usize) -> Self {
        Self { settings: Settings { context: Some(context), ..self.settings.clone() }, ..self.clone() }
    }

    /// The same settings, on another device.
    pub fn moved_to(&self, device: DeviceKind) -> Result<Self, Error> {
        Self::open(Settings { device, ..self.settings.clone() })
    }

    /// Does `work` on the device, which is opened again if it was lost, or failing that on the fallback.
    pub(crate) fn on_device<T>(
        &self,
        work: impl Fn(Arc<dyn Device>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.first_or_fallback(self.live_device(), work)
    }

    /// [`Compute::on_device`], on a device that keeps part of `model` on the CPU if the GPU cannot hold it all.
    pub(crate) fn on_device_for<T>(
        &self,
        model: &Model,
        workload: &Workload,
        work: impl Fn(Arc<dyn Device>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let device = self
            .live_device()
            .map(|gpu| self.offload(&gpu, model, workload).map_or(gpu, |both| Arc::new(both)));
        self.first_or_fallback(device, work)
    }

    fn offload(&self, gpu: &Arc<dyn Device>, model: &Model, workload: &Workload) -> Option<Offload> {
        let Overflow { cpu, is_unified } = self.overflow.as_ref()?;
        let host_bytes = match (is_unified, self.settings.memory) {
            (false, _) => cpu.memory(),
            (true, None) => cpu.memory().saturating_sub(gpu.memory()),
            // A ceiling on memory that both use is not raised by moving weights.
            (true, Some(_)) => return None,
        };
        let Err(Error::DoesNotFit { .. }) = Placement::new(&**gpu, model, &self.settings, workload) else {
            return None;
        };
        Offload::fitting(&[gpu.clone(), cpu.clone()], host_bytes, model, &self.settings, workload)
    }

    fn first_or_fallback<T>(
        &self,
        first: Result<Arc<dyn Device>, Error>,
        work: impl Fn(Arc<dyn Device>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        match (first.and_then(&work), &self.fallback) {
            (Err(error), Some(cpu)) => {
                tracing::warn!("using the CPU, since {error}");
                work(cpu.clone())
            }
            (done, _) => done,
        }
    }

    fn live_device(&self) -> Result<Arc<dyn Device>, Error> {
        let mut device = self.device.lock().unwrap_or_else(PoisonError::into_inner);
        if device.is_lost() {
            *device = Arc::new(Gpu::open(self.settings.device == DeviceKind::Gpu)?);
        }
        Ok(device.clone())
    }

    /// How many requests a server of `model` should generate at once.
    pub fn usual_slots(&self, model: &Model, cache: Cache) -> usize {
        let device = self.device.lock().unwrap_or_else(PoisonError::into_inner).clone();
        Placement::usual_slots(&*device, model, &self.settings, cache)
    }

    pub fn has_gpu(&self) -> bool {
        self.overflow.is_some()
    }

    /// Whether what a model takes on the device is taken from the process's own memory.
    pub fn uses_host_memory(&self) -> bool {
        self.device.lock().unwrap_or_else(PoisonError::into_inner).uses_host_memory()
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The bytes that a model may take.
    pub fn memory(&self) -> u64 {
        self.settings.memory_of(self.device.lock().unwrap_or_else(PoisonError::into_inner).as_ref())
    }

    /// The bytes that a model may take if it does not fit in [`memory`](Self::memory) and the CPU may take it.
    pub fn fallback_memory(&self) -> Option<u64> {
        self.fallback.as_ref().map(|cpu| self.settings.memory_of(cpu.as_ref()))
    }

    /// The same model, whose memory plan has room for its projector, and whose images fit in that room.
    pub(crate) fn fit_projector(&self, model: &Model) -> Result<Model, Error> {
        let Ok(projector) = model.projector() else { return Ok(model.clone()) };
        self.on_device(|device| {
            let (projector, bytes) = projector.clone().fitted(&*device, self.settings.memory_of(&*device));
            Ok(model.with_projector(projector).reserving(bytes))
        })
    }

    /// The drafter that reads the model's hidden states, if it has one.
    pub(crate) fn drafting(&self, model: &Model) -> Result<Option<Drafting>, Error> {
        let apart = self.on_device(|device| Ok(device.exact_rows() < STEP_ROWS))?;
        model.drafting(apart)
    }
}
