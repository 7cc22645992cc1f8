//! Opens the device that the settings name, and chooses where each model runs.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use hf2q_cpu::Cpu;
use hf2q_gpu::{AdapterChoice, Gpu};
use hf2q_graph::{Device, Interpreter, KvType};
use hf2q_models::drafters::Drafting;

use super::arrange::Arranger;
use crate::memory::budget::Placement;
use crate::{Cache, DeviceKind, Error, Model, STEP_ROWS, Settings, Size, Workload};

/// An open device, and the settings under which models are planned on it. Clones share the device.
#[derive(Clone)]
pub struct Compute {
    pub(crate) settings: Settings,
    /// The CPU, or the interpreter in its place.
    cpu: Arc<dyn Device>,
    /// Those that the settings name. Encoders and projectors use only the first.
    gpus: Arc<Mutex<Vec<OpenGpu>>>,
    /// The machine's other cards, once a model has proved too large for the best.
    other_cards: Arc<Mutex<Option<Vec<OpenGpu>>>>,
    /// Whether the first GPU's memory is the CPU's too.
    is_unified: bool,
}

struct OpenGpu {
    choice: AdapterChoice,
    /// Those that the settings give the CPU.
    threads: usize,
    device: Arc<dyn Device>,
}

impl OpenGpu {
    fn new(choice: AdapterChoice, gpu: Gpu, threads: usize) -> Self {
        // One thread drives the card. A software renderer needs the others itself.
        let helpers = if gpu.is_software() { 0 } else { threads - 1 };
        Self { choice, threads, device: Arc::new(gpu.with_host_threads(helpers)) }
    }

    /// Opens it again if it was lost.
    fn live(&mut self) -> Result<Arc<dyn Device>, Error> {
        if self.device.is_lost() {
            *self = Self::new(self.choice, Gpu::open(self.choice)?, self.threads);
        }
        Ok(self.device.clone())
    }
}

impl std::fmt::Display for Compute {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.first_device().fmt(f)
    }
}

/// A hardware GPU that works, unless it is an integrated one that the CPU outruns.
fn gpu_in_place_of(cpu: &dyn Device) -> Option<Gpu> {
    use hf2q_gpu::Error::{NoAdapter, OnlySoftware};
    match Gpu::open(AdapterChoice::Hardware) {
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

/// Nobody asked for them, so one that does not work is passed over.
fn open_other_cards(threads: usize) -> Vec<OpenGpu> {
    let open = |choice| {
        let opened =
            Gpu::open(choice).inspect_err(|error| tracing::warn!("a card is left out, since {error}"));
        Some(OpenGpu::new(choice, opened.ok()?, threads))
    };
    AdapterChoice::other_cards().into_iter().filter_map(open).collect()
}

/// Whoever asks for state in f32 wants precision, so then float weights are multiplied in f32 too.
fn wants_f32(settings: &Settings) -> bool {
    settings.kv_type == Some(KvType::F32)
}

fn open_cpu(settings: &Settings) -> Arc<dyn Device> {
    match settings.device {
        DeviceKind::Reference => Arc::new(Interpreter),
        _ if wants_f32(settings) => Arc::new(Cpu::new(settings.isa, settings.threads)),
        _ => Arc::new(Cpu::new(settings.isa, settings.threads).allowing_int16()),
    }
}

impl Compute {
    pub fn open(settings: Settings) -> Result<Self, Error> {
        let cpu = open_cpu(&settings);
        let threads = Cpu::new(settings.isa, settings.threads).threads();
        let choices = settings.device.adapters();
        let gpus: Vec<Gpu> = match settings.device {
            _ if settings.mac_kernels && !choices.is_empty() => vec![Gpu::open_like_a_mac()?],
            DeviceKind::Auto => gpu_in_place_of(&*cpu).into_iter().collect(),
            _ => choices.iter().map(|&choice| Gpu::open(choice)).collect::<Result<_, _>>()?,
        };
        let is_unified = gpus.first().is_some_and(Gpu::has_unified_memory);
        let gpus = gpus.into_iter().zip(choices).map(|(gpu, choice)| OpenGpu::new(choice, gpu, threads));
        Ok(Self {
            settings,
            cpu,
            gpus: Arc::new(Mutex::new(gpus.collect())),
            other_cards: Arc::default(),
            is_unified,
        })
    }

    /// The same device, of which a model may take this much.
    pub fn within(&self, memory: Size) -> Self {
        Self { settings: Settings { memory: Some(memory), ..self.settings.clone() }, ..self.clone() }
    }

    /// The same device, on which state has this type.
    pub fn storing(&self, kv_type: KvType) -> Self {
        let settings = Settings { kv_type: Some(kv_type), ..self.settings.clone() };
        let is_same_cpu = wants_f32(&settings) == wants_f32(&self.settings);
        let cpu = if is_same_cpu { self.cpu.clone() } else { open_cpu(&settings) };
        Self { settings, cpu, ..self.clone() }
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
        let first = self.live_gpus().and_then(|gpus| work(gpus.first().unwrap_or(&self.cpu).clone()));
        self.or_fallback(first, || work(self.cpu.clone()))
    }

    /// [`Compute::on_device`], on a device that has been arranged to hold `model`.
    pub(crate) fn on_device_for<T>(
        &self,
        model: &Model,
        workload: &Workload,
        work: impl Fn(Arc<dyn Device>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let arranger = Arranger { model, settings: &self.settings, workload, cpu: &self.cpu, may_pin: true };
        let first = self.live_gpus().and_then(|mut gpus| {
            let Some(best) = gpus.first() else { return work(arranger.on_cpu()) };
            // Whoever sets a ceiling means to leave memory to other programs, and not to take more cards.
            let may_add =
                !matches!(self.settings.device, DeviceKind::Gpus(_)) && self.settings.memory.is_none();
            if may_add && !best.uses_host_memory() && arranger.is_too_small(&**best) {
                let mut others = self.other_cards.lock().unwrap_or_else(PoisonError::into_inner);
                let threads = self.gpus()[0].threads;
                for other in others.get_or_insert_with(|| open_other_cards(threads)) {
                    gpus.push(other.live()?);
                }
            }
            let device = arranger.on_gpus(&gpus, self.is_unified);
            let pins = !self.is_unified && device.expert_cache().is_some();
            match work(device) {
                // A system may pin less than its driver says.
                Err(error) if pins => {
                    tracing::warn!("the CPU takes the experts that do not fit, since {error}");
                    work(Arranger { may_pin: false, ..arranger }.on_gpus(&gpus, self.is_unified))
                }
                done => done,
            }
        });
        self.or_fallback(first, || work(arranger.on_cpu()))
    }

    fn or_fallback<T>(
        &self,
        first: Result<T, Error>,
        on_cpu: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        match first {
            Err(error) if self.falls_back() => {
                tracing::warn!("using the CPU, since {error}");
                on_cpu()
            }
            done => done,
        }
    }

    /// Whether the CPU takes a model that fails on a GPU, which the user did not ask for.
    fn falls_back(&self) -> bool {
        self.settings.device == DeviceKind::Auto && self.has_gpu()
    }

    fn gpus(&self) -> MutexGuard<'_, Vec<OpenGpu>> {
        self.gpus.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn live_gpus(&self) -> Result<Vec<Arc<dyn Device>>, Error> {
        self.gpus().iter_mut().map(OpenGpu::live).collect()
    }

    /// The first GPU, or else the CPU.
    pub fn first_device(&self) -> Arc<dyn Device> {
        self.gpus().first().map_or(&self.cpu, |gpu| &gpu.device).clone()
    }

    /// How many requests a server of `model` should generate at once.
    pub fn usual_slots(&self, model: &Model, cache: Cache) -> usize {
        Placement::usual_slots(&*self.first_device(), model, &self.settings, cache)
    }

    pub fn has_gpu(&self) -> bool {
        !self.gpus().is_empty()
    }

    /// Whether what a model takes on the device is taken from the process's own memory.
    pub fn uses_host_memory(&self) -> bool {
        self.first_device().uses_host_memory()
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The bytes that a model may take on the first device.
    pub fn memory(&self) -> u64 {
        self.settings.memory_of(&*self.first_device())
    }

    /// Those on all the devices that the settings name.
    pub fn total_memory(&self) -> u64 {
        let of_gpus =
            self.gpus().iter().map(|gpu| self.settings.memory_of(&*gpu.device)).reduce(u64::saturating_add);
        of_gpus.unwrap_or_else(|| self.settings.memory_of(&*self.cpu))
    }

    /// The bytes that a model may take if it does not fit in [`memory`](Self::memory) and the CPU may take it.
    pub fn fallback_memory(&self) -> Option<u64> {
        self.falls_back().then(|| self.settings.memory_of(&*self.cpu))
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
