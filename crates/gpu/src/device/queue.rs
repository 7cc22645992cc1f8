//! The device's queue, which notices work that did not run. wgpu takes a Metal command buffer that failed, or that
//! the watchdog ended, for one that succeeded. So each command buffer ends by leaving a *receipt*:
//!
//! - A compute pass adds one to a count. It is a command buffer of its own on Metal, so it does that itself.
//! - The writes that go with a submission store a serial number in a ring, and so do its copies.
//!
//! Invariant: every readback brings the receipts of all earlier work, whoever submitted it. If one is missing, the
//! device is lost for good, since kernels may have run on stale input and written anywhere in any state.

use std::sync::{Mutex, MutexGuard, PoisonError};

use hf2q_graph::Error;
use wgpu::{Buffer, BufferSize, BufferUsages, CommandBuffer, CommandEncoder, ComputePass, WriteOnly};

/// The count of passes, and then the ring.
pub const RECEIPT_WORDS: usize = 1024;
/// Whoever submits also reads back within a few submissions, so far fewer than these are ever unconfirmed.
const RING_SLOTS: u64 = RECEIPT_WORDS as u64 - 1;
pub const LOST_WORK: &str = "some of its work did not run. The system may have ended it for delaying the display, \
                             or for lack of memory: close other programs that use the GPU, or use --device cpu";

/// A compute pass that ends with its receipt.
pub struct EncodedPass(CommandBuffer);

/// What the receipts of one readback must show.
pub struct Expected {
    passes: u32,
    /// The serial numbers after the first, up to the second.
    confirmed: u64,
    serial: u64,
}

#[derive(Default)]
struct Ledger {
    passes: u32,
    /// The last that was given out.
    serial: u64,
    /// The last that a readback has shown.
    confirmed: u64,
    /// Whether writes are waiting for the next submission.
    has_writes: bool,
    is_lost: bool,
    #[cfg(test)]
    dropper: super::dropper::Dropper,
}

impl Ledger {
    /// Whether the writes for the next submission are to be made. Only a test says no.
    fn keeps_writes(&mut self) -> bool {
        #[cfg(test)]
        return self.dropper.keeps_writes(!self.has_writes);
        #[cfg(not(test))]
        true
    }

    fn keeps_commands(&mut self) -> bool {
        #[cfg(test)]
        return self.dropper.keeps_next();
        #[cfg(not(test))]
        true
    }

    fn begin_write(&mut self) -> bool {
        let is_kept = self.keeps_writes();
        self.has_writes = true;
        is_kept
    }
}

pub struct CheckedQueue {
    device: wgpu::Device,
    raw: wgpu::Queue,
    receipts: Buffer,
    /// Where copies find their serial number. Its arrival in `receipts` shows that the writes ran too.
    serials: Buffer,
    counter: wgpu::ComputePipeline,
    counter_bindings: wgpu::BindGroup,
    /// Held during each write and submission, so that no other thread parts a write from its receipt.
    ledger: Mutex<Ledger>,
}

fn word_of(serial: u64) -> usize {
    1 + (serial % RING_SLOTS) as usize
}

impl CheckedQueue {
    pub fn new(device: &wgpu::Device, raw: wgpu::Queue) -> Self {
        let descriptor = wgpu::BufferDescriptor {
            label: Some("receipts"),
            size: 4 * RECEIPT_WORDS as u64,
            usage: BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST,
            mapped_at_creation: false,
        };
        let receipts = device.create_buffer(&descriptor);
        let serials = device.create_buffer(&descriptor);
        let counter = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some("receipt.wgsl"),
            layout: None,
            module: &device.create_shader_module(wgpu::include_wgsl!("receipt.wgsl")),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        let counter_bindings = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &counter.get_bind_group_layout(0),
            entries: &[wgpu::BindGroupEntry { binding: 0, resource: receipts.as_entire_binding() }],
        });
        Self {
            device: device.clone(),
            raw,
            receipts,
            serials,
            counter,
            counter_bindings,
            ledger: Mutex::default(),
        }
    }

    pub fn encoder(&self) -> CommandEncoder {
        self.device.create_command_encoder(&Default::default())
    }

    /// The result may be submitted at any later time, or never.
    pub fn encode_pass(&self, encode: impl FnOnce(&mut ComputePass)) -> EncodedPass {
        let mut encoder = self.encoder();
        let mut pass = encoder.begin_compute_pass(&Default::default());
        encode(&mut pass);
        pass.set_pipeline(&self.counter);
        pass.set_bind_group(0, &self.counter_bindings, &[]);
        pass.dispatch_workgroups(1, 1, 1);
        drop(pass);
        EncodedPass(encoder.finish())
    }

    /// The write runs at the start of the next submission.
    pub fn write(&self, buffer: &Buffer, offset: u64, bytes: &[u8]) {
        let mut ledger = self.ledger();
        if ledger.begin_write() {
            self.raw.write_buffer(buffer, offset, bytes);
        }
    }

    /// [`CheckedQueue::write`], of the first `size` bytes as `fill` makes them.
    pub fn write_with(&self, buffer: &Buffer, size: BufferSize, fill: impl FnOnce(WriteOnly<[u8]>)) {
        let mut ledger = self.ledger();
        // wgpu reports why it gives no view.
        if ledger.begin_write()
            && let Some(mut view) = self.raw.write_buffer_with(buffer, 0, size)
        {
            fill(view.slice(..));
        }
    }

    pub fn submit_writes(&self) {
        self.submit(&mut self.ledger(), None, None);
    }

    pub fn submit_pass(&self, pass: EncodedPass) {
        self.submit(&mut self.ledger(), Some(pass), None);
    }

    pub fn submit_copies(&self, mut copies: CommandEncoder) {
        let mut ledger = self.ledger();
        self.add_receipt(&mut ledger, &mut copies);
        self.submit(&mut ledger, None, Some(copies));
    }

    /// Submits `pass` and `copies`, and then copies the receipts to this offset of `readable`.
    pub fn submit_readback(
        &self,
        pass: Option<EncodedPass>,
        mut copies: CommandEncoder,
        readable: &Buffer,
        offset: u64,
    ) -> Expected {
        let mut ledger = self.ledger();
        self.add_receipt(&mut ledger, &mut copies);
        copies.copy_buffer_to_buffer(&self.receipts, 0, readable, offset, self.receipts.size());
        self.submit(&mut ledger, pass, Some(copies));
        Expected { passes: ledger.passes, confirmed: ledger.confirmed, serial: ledger.serial }
    }

    pub fn confirm(&self, expected: Expected, receipts: &[u32]) -> Result<(), Error> {
        let mut serials = expected.confirmed + 1..=expected.serial;
        let has_all = receipts[0] == expected.passes
            && serials.all(|serial| receipts[word_of(serial)] == serial as u32);
        let mut ledger = self.ledger();
        ledger.is_lost |= !has_all;
        if ledger.is_lost {
            return Err(Error::Failed(LOST_WORK.to_owned()));
        }
        ledger.confirmed = ledger.confirmed.max(expected.serial);
        Ok(())
    }

    pub fn is_lost(&self) -> bool {
        self.ledger().is_lost
    }

    /// The nanoseconds in a tick of the device's clock.
    pub fn timestamp_period(&self) -> f32 {
        self.raw.get_timestamp_period()
    }

    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Writes the next serial number to its slot in `ring`, and returns that offset.
    fn write_serial(&self, ledger: &mut Ledger, ring: &Buffer) -> u64 {
        ledger.serial += 1;
        let offset = 4 * word_of(ledger.serial) as u64;
        if ledger.begin_write() {
            self.raw.write_buffer(ring, offset, &(ledger.serial as u32).to_ne_bytes());
        }
        offset
    }

    fn add_receipt(&self, ledger: &mut Ledger, copies: &mut CommandEncoder) {
        let offset = self.write_serial(ledger, &self.serials);
        copies.copy_buffer_to_buffer(&self.serials, offset, &self.receipts, offset, 4);
    }

    /// `copies` already have their receipt.
    fn submit(&self, ledger: &mut Ledger, pass: Option<EncodedPass>, copies: Option<CommandEncoder>) {
        if ledger.has_writes && copies.is_none() {
            self.write_serial(ledger, &self.receipts);
        }
        ledger.has_writes = false;
        ledger.passes = ledger.passes.wrapping_add(u32::from(pass.is_some()));
        let commands = [pass.map(|pass| pass.0), copies.map(CommandEncoder::finish)];
        self.raw.submit(commands.into_iter().flatten().filter(|_| ledger.keeps_commands()));
    }

    /// Starts again as a new queue would, and will drop the command buffer of this number.
    #[cfg(test)]
    pub fn restart_dropping(&self, nth: Option<usize>) {
        self.raw.write_buffer(&self.receipts, 0, &[0; 4 * RECEIPT_WORDS]);
        self.raw.write_buffer(&self.serials, 0, &[0; 4 * RECEIPT_WORDS]);
        self.raw.submit([]);
        *self.ledger() = Ledger { dropper: super::dropper::Dropper::of(nth), ..Ledger::default() };
    }

    /// The command buffers since the restart.
    #[cfg(test)]
    pub fn command_buffers(&self) -> usize {
        self.ledger().dropper.seen()
    }
}
