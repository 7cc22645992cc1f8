//! Measures how fast the compute threads can read memory, which bounds decoding.

use std::time::Instant;

use hf2q_graph::Error;

use crate::Machine;
use crate::memory::Region;
use crate::simd::{Kernel, LANES, Simd};

/// Larger than the caches of all but the largest servers, so more would measure the same.
const MAX_BYTES: usize = 512 << 20;
const ITEM_VECTORS: usize = 1 << 15;
/// One stream does not keep enough requests in flight.
const STREAMS: usize = 4;
/// The processor's own prefetching falls short of what a kernel reaches with this.
const PREFETCH_VECTORS: usize = 16;

/// The best of a few passes, in bytes a second.
pub fn measure(machine: &Machine, bytes: usize) -> Result<f64, Error> {
    let bytes = bytes.clamp(1, MAX_BYTES).next_multiple_of(STREAMS * size_of::<[u32; LANES]>());
    let mut memory = Region::for_streaming::<u8>(bytes, "measuring the memory's speed")?;
    let vectors = memory.view_mut::<[u32; LANES]>();
    machine.pool.for_each_chunk(vectors, ITEM_VECTORS, |_, vectors| vectors.fill([1; LANES]));
    let pass = |_| {
        let start = Instant::now();
        machine.pool.for_each_chunk(vectors, ITEM_VECTORS, |_, vectors| machine.dispatch.run(Read(vectors)));
        bytes as f64 / start.elapsed().as_secs_f64()
    };
    Ok((0..8).map(pass).fold(0.0, f64::max))
}

struct Read<'a>(&'a [[u32; LANES]]);

impl Kernel for Read<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let length = self.0.len() / STREAMS;
        let mut sum = s.int_splat(0);
        for at in 0..length {
            for stream in 0..STREAMS {
                let vector = &self.0[stream * length + at];
                s.prefetch(std::ptr::from_ref(vector).wrapping_add(PREFETCH_VECTORS));
                sum = s.int_add(sum, s.int_load(vector));
            }
        }
        std::hint::black_box(s.int_store(sum));
    }
}
