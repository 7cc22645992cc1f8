//! Times each block type on one thread, in nanoseconds a weight:
//! `cargo run --release -p hf2q-quant --example speed [TYPE…]`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use hf2q_quant::{BlockType, UnknownBlockType};

const COLUMNS: usize = 2048;
const VALUES: usize = 32 * COLUMNS;

/// The best of many runs, which leaves out the building of tables and other people's work.
fn nanoseconds(mut work: impl FnMut()) -> f64 {
    let begun = Instant::now();
    let mut best = Duration::MAX;
    let mut runs = 0;
    while runs < 5 || begun.elapsed() < Duration::from_millis(50) {
        let start = Instant::now();
        work();
        best = best.min(start.elapsed());
        runs += 1;
    }
    best.as_secs_f64() * 1e9 / VALUES as f64
}

fn main() -> Result<(), UnknownBlockType> {
    let named = std::env::args().skip(1).map(|name| name.parse()).collect::<Result<Vec<BlockType>, _>>()?;
    let mut state = 1_u64;
    let mut uniform = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f32 / (1 << 24) as f32 - 0.5
    };
    let mut normal = || (0..12).map(|_| uniform()).sum::<f32>();
    let values: Vec<_> = (0..VALUES).map(|_| 0.1 * normal()).collect();
    let importance: Vec<_> = (0..COLUMNS).map(|_| normal().exp()).collect();

    println!("{:8} {:>8} {:>8} {:>8}", "type", "encode", "imatrix", "decode");
    for ty in if named.is_empty() { BlockType::ALL.into() } else { named } {
        let mut bytes = vec![0; ty.row_bytes(VALUES)];
        let mut decoded = vec![0.0; VALUES];
        let [plain, weighted] = [None, Some(importance.as_slice())].map(|importance| {
            nanoseconds(|| ty.encode_weighted(None, &values, importance, black_box(&mut bytes)))
        });
        let decode = nanoseconds(|| ty.decode(&bytes, black_box(&mut decoded)));
        println!("{ty:8} {plain:8.2} {weighted:8.2} {decode:8.2}");
    }
    Ok(())
}
