//! Brings parts of the device's buffers to the host, all with one wait.
//! Invariant: nothing is given out unless all the work before it has run.

use std::ops::Range;

use hf2q_graph::Error;
use wgpu::{Buffer, BufferView};

use super::context::Context;
use super::queue::{EncodedPass, RECEIPT_WORDS};

/// Four-byte words of a buffer.
pub type Words = (Buffer, Range<usize>);

#[derive(Default)]
pub struct Readback {
    // A view must be dropped before its buffer.
    fetched: Option<Fetched>,
    buffer: Option<Buffer>,
}

struct Fetched {
    view: BufferView,
    /// Where each part is in it.
    places: Vec<Range<usize>>,
}

/// Waits for all that was written or submitted, and fails unless it has run.
pub fn confirm(context: &Context) -> Result<(), Error> {
    Readback::default().fetch(context, None, &[], || ())
}

impl Readback {
    /// Submits `pass` and then the copies of `parts`, does `meanwhile`, and waits.
    pub fn fetch(
        &mut self,
        context: &Context,
        pass: Option<EncodedPass>,
        parts: &[Words],
        meanwhile: impl FnOnce(),
    ) -> Result<(), Error> {
        let bytes = |words: usize| 4 * words as u64;
        let total = bytes(parts.iter().map(|(_, words)| words.len()).sum::<usize>() + RECEIPT_WORDS);
        // After a failure the buffer may be mapped or not, so it is dropped.
        let is_mapped = self.fetched.take().is_some();
        let buffer = match self.buffer.take() {
            Some(buffer) if is_mapped && buffer.size() >= total => {
                buffer.unmap();
                buffer
            }
            _ => context.readable("a step's result", total)?,
        };
        let mut encoder = context.queue.encoder();
        let mut places = Vec::new();
        let mut end = 0;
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
        let expected = context.queue.submit_readback(pass, encoder, &buffer, bytes(end));
        let view = context.map(&buffer, meanwhile)?;
        context.queue.confirm(expected, bytemuck::cast_slice(&view[4 * end..][..4 * RECEIPT_WORDS]))?;
        self.fetched = Some(Fetched { view, places });
        self.buffer = Some(buffer);
        Ok(())
    }

    /// Some of the parts that were last fetched, one after another, where the device left them.
    pub fn parts<T: bytemuck::Pod>(&self, parts: Range<usize>) -> &[T] {
        let Fetched { view, places } = self.fetched.as_ref().expect("a fetch comes first");
        bytemuck::cast_slice(&view[4 * places[parts.start].start..4 * places[parts.end - 1].end])
    }
}
