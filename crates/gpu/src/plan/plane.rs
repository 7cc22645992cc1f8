//! One layer's share of a state: its keys, its values or its recurrent state, unit after unit.

use hf2q_graph::{Error, UnitKind};
use wgpu::Buffer;

use crate::device::context::Context;
use crate::device::readback;

pub struct Plane {
    pub kind: UnitKind,
    /// Its share of one unit. The values of a latent cache have none.
    pub unit_bytes: u64,
    buffer: Buffer,
}

fn describe(kind: UnitKind) -> &'static str {
    if kind == UnitKind::Recurrent { "a layer's recurrent state" } else { "a layer's keys or values" }
}

impl Plane {
    /// It has room for `units`, and may grow to `most_units`.
    pub fn new(
        context: &Context,
        kind: UnitKind,
        unit_bytes: u64,
        units: usize,
        most_units: usize,
    ) -> Result<Self, Error> {
        context.require_binding(describe(kind), unit_bytes.saturating_mul(most_units as u64))?;
        let buffer = context.storage(describe(kind), unit_bytes * units as u64)?;
        Ok(Self { kind, unit_bytes, buffer })
    }

    pub fn buffer(&self) -> &Buffer {
        &self.buffer
    }

    /// The buffer that holds a unit, and its offset there.
    pub fn place(&self, unit: u32) -> (&Buffer, u64) {
        (&self.buffer, u64::from(unit) * self.unit_bytes)
    }

    /// Keeps what it holds, also if it fails.
    pub fn grow(&mut self, context: &Context, units: usize) -> Result<(), Error> {
        grow_buffer(context, describe(self.kind), &mut self.buffer, self.unit_bytes * units as u64)
    }
}

fn grow_buffer(context: &Context, what: &str, buffer: &mut Buffer, bytes: u64) -> Result<(), Error> {
    if bytes <= buffer.size() {
        return Ok(());
    }
    let larger = context.storage(what, bytes)?;
    context.checked(what, bytes, || {
        let mut encoder = context.queue.encoder();
        encoder.copy_buffer_to_buffer(buffer, 0, &larger, 0, buffer.size());
        context.queue.submit_copies(encoder);
        // With the wait, only one buffer is held twice at a time.
        readback::confirm(context)
    })?;
    // The bind groups of programs that are not running would keep its memory.
    std::mem::replace(buffer, larger).destroy();
    Ok(())
}
