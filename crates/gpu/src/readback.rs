//! Brings parts of the device's buffers to the host, all with one wait.

use std::ops::Range;

use hf2q_graph::Error;
use wgpu::{Buffer, CommandEncoder};

use crate::context::{Context, look};
use crate::step::fill_rows;

/// Values are copied out in rows of this many, so that a large part is shared among threads.
const COPIED_ROW: usize = 4096;

/// Four-byte words of a buffer.
pub type Words = (Buffer, Range<usize>);

#[derive(Default)]
pub struct Readback {
    buffer: Option<Buffer>,
    /// Where each part is in the buffer, while that is mapped.
    parts: Option<Vec<Range<usize>>>,
}

impl Readback {
    /// Submits `encoder` with the copies of `parts`, does `meanwhile`, and waits.
    pub fn fetch(
        &mut self,
        context: &Context,
        mut encoder: CommandEncoder,
        parts: &[Words],
        meanwhile: impl FnOnce(),
    ) -> Result<(), Error> {
        let bytes = |words: usize| 4 * words as u64;
        let total = bytes(parts.iter().map(|(_, words)| words.len()).sum());
        // After a failure the buffer may be mapped or not, so it is dropped.
        let buffer = match (self.buffer.take(), self.parts.take()) {
            (Some(buffer), Some(_)) if buffer.size() >= total => {
                buffer.unmap();
                buffer
            }
            _ => context.readable("a step's result", total)?,
        };
        let (mut places, mut end) = (Vec::new(), 0);
        for (source, words) in parts {
            encoder.copy_buffer_to_buffer(
                source,
                bytes(words.start),
                &buffer,
                bytes(end),
                bytes(words.len()),
            );
            places.push(end..end + words.len());
            end += words.len();
        }
        context.queue.submit([encoder.finish()]);
        context.map(&buffer, meanwhile)?;
        (self.buffer, self.parts) = (Some(buffer), Some(places));
        Ok(())
    }

    /// Puts some of the parts that were last fetched in `values`, one after another.
    pub fn take<T: bytemuck::Pod + Send + Sync>(
        &self,
        parts: Range<usize>,
        values: &mut Vec<T>,
    ) -> Result<(), Error> {
        let (buffer, places) = self.buffer.as_ref().zip(self.parts.as_ref()).expect("a fetch comes first");
        let words = places[parts.start].start..places[parts.end - 1].end;
        values.resize(4 * words.len() / size_of::<T>(), T::zeroed());
        look(buffer, |view| {
            let source: &[T] = bytemuck::cast_slice(&view[4 * words.start..4 * words.end]);
            fill_rows(values, COPIED_ROW, |row, own| {
                own.copy_from_slice(&source[row * COPIED_ROW..][..own.len()])
            });
        })
    }
}
