//! An open device. Invariant: whatever wgpu reports comes back as an [`Error`], not as its default panic.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use hf2q_graph::{Error, PackedWeights};
use wgpu::{Buffer, BufferUsages, BufferView, ErrorFilter, Features, PollType};

use super::adapter::{self, Abilities, MATRIX_FEATURES};
use super::native::{self, Pinned, Side};
use super::pace::Pace;
use super::queue::{CheckedQueue, LOST_WORK};
use super::residency::{KeepAlive, ResidencySet};
use super::stored::{AdapterFiles, PipelineFile};

/// Smaller buffers share allocations of this size, and a larger one has its own. In wgpu's blocks of 256 MiB,
/// each of a mixture's 144 MiB stacks of experts would leave the rest of its block empty.
const BLOCK: u64 = 32 << 20;
/// A thread that sleeps on a result wakes a tenth of a millisecond late, which counts in a large card's short steps.
const SPIN: Duration = Duration::from_millis(20);

pub struct Context {
    pub device: wgpu::Device,
    pub queue: CheckedQueue,
    pub pace: Pace,
    pub keep_alive: KeepAlive,
    pub binding_bytes: u64,
    pub memory: u64,
    /// The most that [`Context::pinned`] buffers may take together.
    pub pinned_memory: u64,
    pub pipeline_file: Option<PipelineFile>,
    /// Each matrix's pieces, packed or in its file's layout.
    pub matrices: PackedWeights<Vec<Buffer>>,
    pub matrices_in_place: PackedWeights<Vec<Buffer>>,
    pub vectors: PackedWeights<Buffer>,
    spin: Duration,
    /// Why the device can no longer be used.
    fault: Arc<OnceLock<String>>,
}

impl Context {
    pub fn open(
        adapter: &wgpu::Adapter,
        abilities: Abilities,
        files: Option<AdapterFiles>,
    ) -> Result<Self, crate::Error> {
        let welcome =
            Features::TIMESTAMP_QUERY | Features::PIPELINE_CACHE | Features::MEMORY_DECORATION_VOLATILE;
        let welcome = adapter.features() & welcome;
        let matrices = if abilities.matrix.is_some() { MATRIX_FEATURES } else { Features::empty() };
        let descriptor = wgpu::DeviceDescriptor {
            required_features: Features::IMMEDIATES | matrices | welcome,
            required_limits: adapter.limits(),
            memory_hints: wgpu::MemoryHints::Manual { suballocated_device_memory_block_size: BLOCK..BLOCK },
            #[allow(unsafe_code)]
            // SAFETY: the only experimental feature is cooperative matrices, in a shape that the adapter lists.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            ..Default::default()
        };
        let opened = match native::open(adapter, &descriptor) {
            Some(opened) => Ok(opened),
            None => pollster::block_on(adapter.request_device(&descriptor)),
        };
        let (device, queue) = opened.map_err(|cause| crate::Error::Refused {
            name: adapter.get_info().name,
            cause: cause.to_string(),
        })?;

        let fault = Arc::new(OnceLock::new());
        let lost = fault.clone();
        let uncaught = fault.clone();
        device.set_device_lost_callback(move |_, why| _ = lost.set(format!("it was lost ({why})")));
        device.on_uncaptured_error(Arc::new(move |error: wgpu::Error| _ = uncaught.set(error.to_string())));
        Ok(Self {
            pipeline_file: files.and_then(|files| PipelineFile::open(&device, files)),
            queue: CheckedQueue::new(&device, queue),
            device,
            pace: Pace::new(abilities.submission_work, abilities.is_large),
            keep_alive: KeepAlive::default(),
            binding_bytes: abilities.binding_bytes,
            memory: adapter::available_memory(adapter),
            pinned_memory: adapter::pinned_memory(adapter),
            matrices: PackedWeights::default(),
            matrices_in_place: PackedWeights::default(),
            vectors: PackedWeights::default(),
            spin: if abilities.is_large { SPIN } else { Duration::ZERO },
            fault,
        })
    }

    /// Runs `work`, and fails if wgpu objected to any of it. `what` and `bytes` describe a lack of memory.
    pub fn checked<T>(
        &self,
        what: &str,
        bytes: u64,
        work: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let [invalid, internal, exhausted] =
            [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory]
                .map(|filter| self.device.push_error_scope(filter));
        let result = work();
        let [exhausted, internal, invalid] =
            [exhausted, internal, invalid].map(|scope| pollster::block_on(scope.pop()));
        if exhausted.is_some() {
            return Err(Error::OutOfMemory { what: what.to_owned(), bytes });
        }
        if let Some(fault) = self.fault.get() {
            return Err(Error::Failed(fault.clone()));
        }
        if let Some(objection) = internal.or(invalid) {
            return Err(Error::Failed(objection.to_string()));
        }
        if self.queue.is_lost() {
            return Err(Error::Failed(LOST_WORK.to_owned()));
        }
        result
    }

    /// A buffer of zeros that kernels can read and write.
    pub fn storage(&self, what: &str, bytes: u64) -> Result<Buffer, Error> {
        self.require_binding(what, bytes)?;
        self.buffer(what, bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC)
    }

    /// Memory that both the host and kernels can use. It starts with any contents.
    pub fn pinned(&self, what: &str, bytes: u64, side: Side) -> Result<Pinned, Error> {
        let lack = || Error::OutOfMemory { what: what.to_owned(), bytes };
        self.checked(what, bytes, || native::pin(&self.device, bytes.max(16), side).ok_or_else(lack))
    }

    /// Refuses a size that no kernel can bind.
    pub fn require_binding(&self, what: &str, bytes: u64) -> Result<(), Error> {
        if bytes > self.binding_bytes {
            let what = format!("{what}, since this GPU's buffers hold at most {}", self.binding_bytes);
            return Err(Error::OutOfMemory { what, bytes });
        }
        Ok(())
    }

    pub fn filled(&self, what: &str, words: &[u32]) -> Result<Buffer, Error> {
        let buffer = self.storage(what, size_of_val(words) as u64)?;
        self.queue.write(&buffer, 0, bytemuck::cast_slice(words));
        Ok(buffer)
    }

    /// A buffer that the host can read.
    pub fn readable(&self, what: &str, bytes: u64) -> Result<Buffer, Error> {
        self.buffer(what, bytes, BufferUsages::MAP_READ)
    }

    pub fn buffer(&self, what: &str, bytes: u64, usage: BufferUsages) -> Result<Buffer, Error> {
        let descriptor = wgpu::BufferDescriptor {
            label: Some(what),
            // A binding must hold at least one element.
            size: bytes.max(16),
            usage: usage | BufferUsages::COPY_DST,
            mapped_at_creation: false,
        };
        self.checked(what, bytes, || Ok(self.device.create_buffer(&descriptor)))
    }

    /// Where the system would unwire them between steps, it is asked not to while the result lives.
    pub fn keep_resident<'b>(
        &self,
        buffers: impl Iterator<Item = &'b Buffer>,
    ) -> Option<Arc<dyn ResidencySet>> {
        native::residency_set(&self.device, buffers).inspect(|set| self.keep_alive.watch(set))
    }

    pub fn is_lost(&self) -> bool {
        self.fault.get().is_some() || self.queue.is_lost()
    }

    /// Does `meanwhile`, waits for everything that was submitted, and maps a readable buffer.
    pub fn map(&self, buffer: &Buffer, meanwhile: impl FnOnce()) -> Result<BufferView, Error> {
        let (sender, mapped) = mpsc::sync_channel(1);
        buffer.map_async(wgpu::MapMode::Read, .., move |result| _ = sender.send(result));
        meanwhile();
        self.wait_spinning(self.spin)?;
        mapped.recv().map_err(unreadable)?.map_err(unreadable)?;
        buffer.get_mapped_range(..).map_err(unreadable)
    }

    /// Waits for everything that was submitted.
    pub fn wait(&self) -> Result<(), Error> {
        self.wait_spinning(Duration::ZERO)
    }

    /// Asks the GPU over and over for up to `spin`, and then sleeps until it is done.
    fn wait_spinning(&self, spin: Duration) -> Result<(), Error> {
        let poll = || {
            let start = Instant::now();
            while start.elapsed() < spin && !self.device.poll(PollType::Poll)?.is_queue_empty() {
                std::hint::spin_loop();
            }
            self.device.poll(PollType::wait_indefinitely())
        };
        // wgpu panics here if the device is lost during the wait.
        match catch_unwind(AssertUnwindSafe(poll)) {
            Ok(polled) => polled.map(drop).map_err(|error| Error::Failed(error.to_string())),
            Err(_) => {
                Err(Error::Failed(self.fault.get_or_init(|| "it stopped answering".to_owned()).clone()))
            }
        }
    }
}

fn unreadable(error: impl std::error::Error) -> Error {
    Error::Failed(format!("its result could not be read: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[ignore = "needs a GPU or lavapipe"]
    fn what_wgpu_objects_to_is_an_error_and_not_a_panic() {
        let context = crate::Gpu::open_with(true, crate::GpuOptions::default()).unwrap().context;
        let buffer = context.storage("a test", 16).unwrap();
        let write = |offset| {
            context.checked("a test", 4, || {
                context.queue.write(&buffer, offset, &[0; 4]);
                context.queue.submit_writes();
                context.wait()
            })
        };
        assert!(matches!(write(16), Err(Error::Failed(_))));
        write(0).expect("a refused call leaves the device usable");
        context.device.destroy();
        assert!(matches!(write(0), Err(Error::Failed(_))));
    }
}
