//! Measures how fast the compute threads can read memory, which bounds decoding, and how fast they can
//! multiply bytes, which bounds prefill.

use std::hint::black_box;
use std::time::Instant;

use hf2q_graph::Error;

use crate::Machine;
use crate::memory::Region;
#[cfg(target_arch = "x86_64")]
use crate::simd::amx::{self, Amx};
#[cfg(target_arch = "aarch64")]
use crate::simd::neon::{Matrices, MatrixKernel, Neon};
use crate::simd::{IsaDispatch, Kernel, LANES, Simd};

/// Larger than the caches of all but the largest servers, so more would measure the same.
const MAX_BYTES: usize = 512 << 20;
/// No power of two, which would put all the streams in the same sets of the caches.
const ITEM_VECTORS: usize = 36_000;
/// One stream does not keep enough requests in flight.
const STREAMS: usize = 4;
/// The processor's own prefetching falls short of what a kernel reaches with this, and so does asking further ahead.
const PREFETCH_VECTORS: usize = 6;

/// The best of a few passes, in bytes a second.
pub fn bandwidth(machine: &Machine, bytes: usize) -> Result<f64, Error> {
    let bytes = bytes.clamp(1, MAX_BYTES).next_multiple_of(STREAMS * size_of::<[u32; LANES]>());
    let mut memory = Region::for_streaming::<u8>(bytes, "measuring the memory's speed")?;
    let vectors = memory.view_mut::<[u32; LANES]>();
    machine.pool.for_each_chunk(vectors, ITEM_VECTORS, |_, vectors| vectors.fill([1; LANES]));
    let pass = |_| {
        let start = Instant::now();
        machine
            .pool
            .for_each_chunk(vectors, ITEM_VECTORS, |_, vectors| machine.dispatch.run(ReadStreams(vectors)));
        bytes as f64 / start.elapsed().as_secs_f64()
    };
    Ok((0..8).map(pass).fold(0.0, f64::max))
}

/// The best of a few passes, in multiply-adds a second.
pub fn int8_peak(machine: &Machine) -> f64 {
    let pass = |_| {
        let mut counts = vec![0; 32 * machine.pool.threads()];
        let start = Instant::now();
        machine.pool.for_each_chunk(&mut counts, 1, |_, count| count[0] = multiply(machine.dispatch));
        counts.iter().sum::<usize>() as f64 / start.elapsed().as_secs_f64()
    };
    (0..8).map(pass).fold(0.0, f64::max)
}

/// Returns the number of multiply-adds.
fn multiply(dispatch: IsaDispatch) -> usize {
    let mut count = 0;
    #[cfg(target_arch = "aarch64")]
    if let Some(matrices) = Matrices::of(dispatch) {
        matrices.run(PeakDots(&mut count));
        return count;
    }
    #[cfg(target_arch = "x86_64")]
    if let Some(amx) = Amx::open(dispatch, 16) {
        amx.load_inputs::<4>(CODES.as_flattened());
        amx.load_weights::<6>(&CODES);
        for _ in 0..8 * SWEEPS {
            amx.multiply::<0, 4, 6>();
            amx.multiply::<1, 4, 6>();
            amx.multiply::<2, 4, 6>();
            amx.multiply::<3, 4, 6>();
        }
        return 8 * SWEEPS * 4 * amx::ROWS * 64 * LANES;
    }
    dispatch.run(PeakDots(&mut count));
    count
}

/// Dot products with nothing around them, in as many chains as the registers hold.
struct PeakDots<'a>(&'a mut usize);

const CODES: [[u32; LANES]; 64] = [[0x0102_0304; LANES]; 64];
const SWEEPS: usize = 512;

impl Kernel for PeakDots<'_> {
    const USES_DOT: bool = true;

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let chains = const {
            if S::ACCUMULATORS >= 16 {
                12
            } else if S::WIDE_DOT {
                5
            } else {
                4
            }
        };
        let inputs = black_box([[0x0506_0708; 4]; 3]);
        let mut sums = [s.int_splat(0); 12];
        for _ in 0..SWEEPS {
            for codes in black_box(&CODES) {
                for chain in 0..chains {
                    sums[chain] = s.dot4(sums[chain], s.int_load(codes), &inputs[chain / 4], chain % 4);
                }
            }
        }
        for sum in &sums[..chains] {
            black_box(s.int_store(*sum));
        }
        *self.0 = SWEEPS * CODES.len() * chains * 4 * LANES;
    }
}

#[cfg(target_arch = "aarch64")]
impl MatrixKernel for PeakDots<'_> {
    #[inline(always)]
    fn run(self, s: Neon<true>, m: Matrices) {
        let [a, b] = black_box([[0x0506_0708; 4]; 2]);
        let mut sums = [s.int_splat(0); 4];
        for _ in 0..SWEEPS {
            for codes in black_box(&CODES) {
                for (chain, sum) in sums.iter_mut().enumerate() {
                    *sum = m.dot8(
                        *sum,
                        s.int_load(codes),
                        if chain < 2 { [&a, &b] } else { [&b, &a] },
                        chain % 2,
                    );
                }
            }
        }
        *self.0 = SWEEPS * CODES.len() * sums.len() * 8 * LANES;
        black_box(sums);
    }
}

struct ReadStreams<'a>(&'a [[u32; LANES]]);

impl Kernel for ReadStreams<'_> {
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
        black_box(s.int_store(sum));
    }
}
