//! One layer's share of a state: its keys, its values or its recurrent state, unit after unit.

use hf2q_graph::{Error, UnitKind};
use wgpu::Buffer;

use crate::device::context::Context;
use crate::device::readback;
use crate::kernels::kv_cache;

pub struct Plane {
    pub kind: UnitKind,
    /// Its share of one unit. The values of a latent cache have none.
    pub unit_bytes: u64,
    /// The units in each piece but the last. A piece that is not in use yet is a buffer of a few bytes.
    piece_units: usize,
    pieces: Vec<Buffer>,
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
        let what = describe(kind);
        let piece_units = kv_cache::piece_pages(context.binding_bytes, unit_bytes).max(1);
        if kind == UnitKind::Recurrent || most_units > kv_cache::most_pages(context.binding_bytes, unit_bytes)
        {
            context.require_binding(what, unit_bytes.saturating_mul(most_units as u64))?;
        }
        let mut plane = Self { kind, unit_bytes, piece_units, pieces: Vec::new() };
        for piece in 0..most_units.div_ceil(piece_units).max(1) {
            plane.pieces.push(context.storage(what, plane.piece_bytes(piece, units))?);
        }
        Ok(plane)
    }

    pub fn piece(&self, piece: usize) -> &Buffer {
        &self.pieces[piece]
    }

    pub fn pieces(&self) -> &[Buffer] {
        &self.pieces
    }

    /// The buffer that holds a unit, and its offset there.
    pub fn place(&self, unit: u32) -> (&Buffer, u64) {
        let unit = unit as usize;
        (&self.pieces[unit / self.piece_units], (unit % self.piece_units) as u64 * self.unit_bytes)
    }

    /// Keeps what it holds, also if it fails.
    pub fn grow(&mut self, context: &Context, units: usize) -> Result<(), Error> {
        for piece in 0..self.pieces.len() {
            let bytes = self.piece_bytes(piece, units);
            grow_buffer(context, describe(self.kind), &mut self.pieces[piece], bytes)?;
        }
        Ok(())
    }

    /// A piece's share of the first `units`.
    fn piece_bytes(&self, piece: usize, units: usize) -> u64 {
        let own_units = units.saturating_sub(piece * self.piece_units).min(self.piece_units);
        own_units as u64 * self.unit_bytes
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
