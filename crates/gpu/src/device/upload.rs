//! Writes the rows that the host makes for a step straight into memory that the GPU copies from.

use std::thread;

use wgpu::util::StagingBelt;
use wgpu::{Buffer, BufferSize, WriteOnly};

use super::context::Context;

/// The rows that one thread prepares, while the GPU waits.
const THREAD_ROWS: usize = 64;
const MOST_THREADS: usize = 16;
/// wgpu allocates staging memory for each write, which for more than this takes longer than the write.
const SMALL_BYTES: u64 = 1 << 20;

pub struct Upload {
    belt: StagingBelt,
}

impl Upload {
    /// `most_bytes` is the most that one write has.
    pub fn new(context: &Context, most_bytes: u64) -> Self {
        Self { belt: StagingBelt::new(context.device.clone(), most_bytes) }
    }

    /// Has `fill` write the first `words` of `buffer`, ahead of all later submissions.
    pub fn write(
        &mut self,
        context: &Context,
        buffer: &Buffer,
        words: usize,
        fill: impl FnOnce(WriteOnly<[u8]>),
    ) {
        let Some(bytes) = BufferSize::new(4 * words as u64) else { return };
        if bytes.get() <= SMALL_BYTES {
            return context.queue.write_with(buffer, bytes, fill);
        }
        let mut encoder = context.queue.encoder();
        fill(self.belt.write_buffer(&mut encoder, buffer, 0, bytes).slice(..));
        self.belt.finish_and_recall_on_submit(&encoder);
        context.queue.submit_copies(encoder);
    }
}

/// Has `fill` make each row from its number, on several threads if there are many.
pub fn fill_rows(mut bytes: WriteOnly<[u8]>, width: usize, fill: impl Fn(usize, &mut [f32]) + Sync) {
    let row_bytes = 4 * width;
    let Some(rows) = bytes.len().checked_div(row_bytes) else { return };
    let fill_from = &|first: usize, mut bytes: WriteOnly<[u8]>| {
        let mut values = vec![0.0; width];
        for row in first.. {
            let Some(mut own) = bytes.split_off(..row_bytes) else { break };
            fill(row, &mut values);
            own.copy_from_slice(bytemuck::cast_slice(&values));
        }
    };
    if rows <= 2 * THREAD_ROWS {
        return fill_from(0, bytes);
    }
    let each = THREAD_ROWS.max(rows.div_ceil(MOST_THREADS));
    thread::scope(|scope| {
        for first in (0..rows).step_by(each) {
            let own = bytes.split_off(..each.min(rows - first) * row_bytes).expect("the rows are within it");
            scope.spawn(move || fill_from(first, own));
        }
    });
}
