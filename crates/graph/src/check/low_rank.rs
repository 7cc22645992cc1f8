//! Cases for low-rank hyper-connections, hashed n-grams, and attention to chosen blocks.

use hf2q_quant::BlockType::{F32, Q8_0};

use super::case::{Case, F32_SUMS, HALF_OPERANDS, case, case_of, over_pages, steps_over_pages};
use super::layers::project;
use super::random::Random;
use crate::{Activation, Builder, Graph, KvType, Mask, NgramHash, Tap, Value};

pub fn cases() -> Vec<Case> {
    let ngrams =
        case("hashed n-grams".into(), F32_SUMS, |g, r| g.embed(&r.matrix(F32, [6, 128])) + ngrams(g, r));
    let mut cases = vec![
        Case { steps: steps_over_pages(), ..ngrams },
        case("low-rank hyper-connections".into(), F32_SUMS, |g, r| {
            with_streams(g.input(3 * 70), r, |x, _| x.activate(Activation::Tanh))
        }),
        case("a signed root, at zero and under its floor".into(), F32_SUMS, |g, _| {
            let x = g.input(70);
            x.clamp(-9.0, 0.0).signed_root(0.1).spread(x.slice(0..2).signed_root(1e-6), None)
        }),
        case_of("indexed decoder".into(), 1e-9, indexed().with_taps(&[])),
    ];
    cases.push(over_pages(
        case("selection by many heads".into(), F32_SUMS, |g, _| {
            let x = g.input(96);
            x.slice(0..80).heads(10).select(x.slice(0..10), g.latent_cache(x.slice(88..96), 4), 7)
        }),
        KvType::F16,
    ));
    let shapes = [
        ("large heads", [12, 1, 256], 4, 40),
        ("a few blocks", [4, 2, 32], 4, 3),
        ("blocks that straddle pages", [6, 2, 20], 3, 30),
    ];
    for kv_type in KvType::ALL {
        let tolerance = if kv_type == KvType::F32 { F32_SUMS } else { HALF_OPERANDS };
        for (why, heads, stride, most) in shapes {
            let name = format!("attention to chosen blocks, {why}, {kv_type}");
            let case = case(name, tolerance, |g, r| attend_to_blocks(g.input(96), r, heads, stride, most));
            cases.push(over_pages(case, kv_type));
        }
    }
    cases
}

/// In a small vocabulary the boundary comes often.
fn ngrams<'g>(g: &'g Builder, r: &mut Random) -> Value<'g> {
    let multipliers = vec![0x1234_5678_9abd, 0x0fed_cba9_8765, 0x1357_9bdf_0247];
    let hash = NgramHash { multipliers, heads: vec![0..11, 11..24, 24..41, 41..60], boundary: 2 };
    g.look_up_ngrams(&r.matrix(Q8_0, [64, 32]), &hash)
}

fn with_streams<'g>(
    streams: Value<'g>,
    r: &mut Random,
    block: impl FnOnce(Value<'g>, &mut Random) -> Value<'g>,
) -> Value<'g> {
    let normed = streams.heads(3).rms_norm(&r.matrix(F32, [3, streams.width() / 3]), 1e-6);
    let low_rank = project(normed, r, 10).activate(Activation::Silu);
    let shares = project(normed, r, 3).activate(Activation::Sigmoid);
    let read = normed.gated_mean(project(low_rank, r, streams.width()) * 30.0, 3);
    block(read, r).spread(shares, Some(streams))
}

fn attend_to_blocks<'g>(
    x: Value<'g>,
    r: &mut Random,
    [heads, kv_heads, dim]: [usize; 3],
    stride: usize,
    most: usize,
) -> Value<'g> {
    let g = x.builder();
    // Slices are exact, so the keys round to the same halves on every device.
    let blocks = g.latent_cache(x.slice(80..96), stride);
    let selected = x.slice(0..80).heads(5).select(x.slice(0..5), blocks, most);
    let [q, k, v] = [heads, kv_heads, kv_heads].map(|heads| project(x, r, heads * dim).heads(heads));
    q.attend(g.kv_cache(k, v).among_blocks(selected, stride), Mask::Causal)
}

/// Three streams that take in n-grams, through attention to chosen blocks, in f32.
pub fn indexed() -> Graph {
    let r = &mut Random::new(19);
    let table = r.matrix(F32, [100, 96]);
    Graph::build(|g| {
        let streams = g.embed(&table).repeat(3) + project(ngrams(g, r), r, 3 * 96);
        let streams = with_streams(streams, r, |x, r| {
            project(attend_to_blocks(x.rms(1e-6), r, [4, 2, 32], 4, 5), r, 96)
        });
        g.tap(Tap::Block(0), streams);
        streams.output_rows().gated_mean(streams.output_rows(), 3).matmul(&table)
    })
}
