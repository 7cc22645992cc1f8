//! Where and how models run: the user's settings, and the device that they open.

use std::str::FromStr;
use std::sync::{Arc, Mutex, PoisonError};

use hf2q_cpu::{Cpu, Isa};
use hf2q_gpu::Gpu;
use hf2q_graph::{Device, Interpreter, KvType};

use crate::device::offload::Offload;
use crate::memory::budget::Placement;
use crate::{Cache, Error, Model, Size, Workload};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceKind {
    /// A hardware GPU if there is one that can run the model, otherwise the CPU.
    #[default]
    Auto,
    Cpu,
    /// Any adapter, even a software one.
    Gpu,
    /// The scalar interpreter.
    Reference,
}

impl FromStr for DeviceKind {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "gpu" => Ok(Self::Gpu),
            "reference" => Ok(Self::Reference),
            _ => Err(format!("`{name}` is not a device: use auto, cpu, gpu or reference")),
        }
    }
}

/// `None` leaves a choice to the engine.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub device: DeviceKind,
    /// By default, every core that the process may use.
    pub threads: Option<usize>,
    /// Caps the CPU's instruction set.
    pub isa: Option<Isa>,
    /// The longest sequence. By default the trained length, cut to fit memory.
    pub context: Option<usize>,
    /// What weights, state and buffers may take together. By default the device's memory. On a GPU with memory of
    /// its own this bounds only that, and the CPU takes the rest of a model.
    pub memory: Option<Size>,
    /// By default f16, and f32 for a model whose weights are all f32.
    pub kv_type: Option<KvType>,
}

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

impl Compute {
    pub fn open(settings: Settings) -> Result<Self, Error> {
        let cpu = Arc::new(Cpu::new(settings.isa, settings.threads));
        let gpu = match settings.device {
            DeviceKind::Cpu | DeviceKind::Reference => None,
            DeviceKind::Gpu => Some(Gpu::open(true)?),
            DeviceKind::Auto => Gpu::open(false)
                .inspect_err(|error| match error {
                    hf2q_gpu::Error::Faulty { .. } => tracing::warn!("using the CPU, since {error}"),
                    _ => tracing::debug!("running on the CPU: {error}"),
                })
                .ok(),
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
        let Err(Error::DoesNotFit { .. }) = Placement::new(&**gpu, model, self, workload) else {
            return None;
        };
        Offload::fitting(&[gpu.clone(), cpu.clone()], host_bytes, model, self, workload)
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
        Placement::usual_slots(&*device, model, self, cache)
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The bytes that a model may take.
    pub fn memory(&self) -> u64 {
        self.memory_of(self.device.lock().unwrap_or_else(PoisonError::into_inner).as_ref())
    }

    /// The bytes that a model may take if it does not fit in [`memory`](Self::memory) and the CPU may take it.
    pub fn fallback_memory(&self) -> Option<u64> {
        self.fallback.as_ref().map(|cpu| self.memory_of(cpu.as_ref()))
    }

    pub(crate) fn memory_of(&self, device: &dyn Device) -> u64 {
        self.settings.memory.map_or_else(|| device.memory(), |size| size.0)
    }
}
