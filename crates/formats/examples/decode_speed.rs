//! Prints how long one thread takes to decode each tensor of a checkpoint, in pieces as conversion does.
//!
//! `cargo run --release -p hf2q-formats --example decode_speed CHECKPOINT [ADAPTER]`

use std::path::PathBuf;
use std::time::{Duration, Instant};

use hf2q_formats::checkpoint::{Adapter, Checkpoint};

const PIECE_VALUES: usize = 1 << 16;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut folders = std::env::args_os().skip(1).map(PathBuf::from);
    let mut checkpoint = Checkpoint::open(&folders.next().ok_or("name a checkpoint's folder")?)?;
    if let Some(adapter) = folders.next() {
        checkpoint = checkpoint.with_adapter(&Adapter::open(&adapter)?)?;
    }
    for (name, tensor) in checkpoint.tensors().iter().filter(|(_, tensor)| tensor.values() > PIECE_VALUES) {
        let mut piece = vec![0.0; PIECE_VALUES.next_multiple_of(tensor.shape[tensor.shape.len() - 1])];
        // Each piece counts with its best time, which other work on the machine seldom disturbs.
        let mut best = vec![Duration::MAX; tensor.values() / piece.len()];
        for _ in 0..5 {
            for (index, best) in best.iter_mut().enumerate() {
                let start = Instant::now();
                tensor.read(index * piece.len(), &mut piece)?;
                *best = start.elapsed().min(*best);
            }
        }
        let each = best.iter().sum::<Duration>().as_nanos() as f64 / (best.len() * piece.len()) as f64;
        println!("{each:.2} ns a weight: {name}, {tensor:?}");
    }
    Ok(())
}
