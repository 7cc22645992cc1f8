//! Graphs of the usual shapes with random weights, and steps for them, on which devices are timed.

use hf2q_graph::check::Random;
use hf2q_graph::{Activation, Batch, Builder, Graph, Mask, PAGE_ROWS, Pairs, Rope, Value, Weight};
use hf2q_quant::BlockType;

/// Llama-3.1-8B's.
pub const WIDTH: usize = 4096;
const HEAD: usize = 128;
/// The query heads of each KV head.
const GROUP: usize = 4;

/// A few rows repeat, since encoding takes time.
fn matrix(random: &mut Random, ty: BlockType, [rows, columns]: [usize; 2]) -> Weight {
    Weight::new("synthetic", ty, [rows, columns], random.matrix(ty, [16, columns]).bytes().repeat(rows / 16))
}

fn add_feed_forward<'g>(random: &mut Random, x: Value<'g>, [width, hidden]: [usize; 2]) -> Value<'g> {
    let h = x.rms_norm(&random.vector(width), 1e-5);
    let [gate, up] = [0, 1].map(|_| h.matmul(&matrix(random, BlockType::Q4K, [hidden, width])));
    x + gate.gate(Activation::Silu, up).matmul(&matrix(random, BlockType::Q6K, [width, hidden]))
}

fn add_attention<'g>(g: &'g Builder, random: &mut Random, x: Value<'g>, width: usize) -> Value<'g> {
    let rope = Rope::new(Pairs::Adjacent, HEAD, 5e5);
    let h = x.rms_norm(&random.vector(width), 1e-5);
    let [q, k, v] =
        [(BlockType::Q4K, width), (BlockType::Q4K, width / GROUP), (BlockType::Q6K, width / GROUP)]
            .map(|(ty, rows)| h.matmul(&matrix(random, ty, [rows, width])).heads(rows / HEAD));
    let attended = q.rope(&rope).attend(g.kv_cache(k.rope(&rope), v), Mask::Causal);
    x + attended.matmul(&matrix(random, BlockType::Q4K, [width, width]))
}

/// A feed-forward block, whose weights overflow any cache.
pub fn feed_forward() -> Graph {
    Graph::build(|g| add_feed_forward(&mut Random::new(5), g.input(WIDTH), [WIDTH, 3 * WIDTH]))
}

/// Attention with no matmul around it.
pub fn attention() -> Graph {
    Graph::build(|g| {
        let x = g.input(WIDTH);
        let own = WIDTH / GROUP;
        let [k, v] = [0..own, own..2 * own].map(|channels| x.slice(channels).heads(own / HEAD));
        x.heads(WIDTH / HEAD).attend(g.kv_cache(k, v), Mask::Causal)
    })
}

/// Layers of a Llama in q4_k_m. `width` is a multiple of 512.
pub fn llama_layers(layers: usize, width: usize) -> Graph {
    let random = &mut Random::new(5);
    Graph::build(|g| {
        let mut x = g.input(width);
        for _ in 0..layers {
            x = add_attention(g, random, x, width);
            x = add_feed_forward(random, x, [width, width / 2 * 7]);
        }
        x
    })
}

/// The first rows of a sequence, which takes the first pages.
pub fn step(rows: usize, width: usize) -> Batch {
    let mut random = Random::new(5);
    let mut batch = Batch::default();
    batch.begin_sequence(0, &(0..rows.div_ceil(PAGE_ROWS) as u32).collect::<Vec<_>>());
    for row in 0..rows {
        batch.push_ready(&random.values(width, 1.0), row as u32, true);
    }
    batch
}
