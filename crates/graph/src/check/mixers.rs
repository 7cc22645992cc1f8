//! Cases for multi-head latent attention and for Mamba-2.

use hf2q_quant::BlockType::F32;

use super::case::{F32_SUMS, HALF_OPERANDS, case, over_pages, steps_over_pages};
use super::layers::{project, vector};
use super::{Case, Random};
use crate::{Builder, KvType, Mask, SelectiveScan, Value, Weight};

pub fn mixer_cases() -> Vec<Case> {
    let mut cases = vec![
        case("heads joined, in fours and not".into(), F32_SUMS, |g, _| {
            let x = g.input(72).heads(3);
            x.slice(4..24).concat_heads(x.slice(0..8)).concat_heads(x.slice(2..5))
        }),
        case("norm with a gain for each head".into(), F32_SUMS, |g, r| {
            let gains = Weight::encode("gains", F32, [3, 40], &r.values(120, 1.0));
            g.input(120).heads(3).rms_norm(&gains, 1e-5)
        }),
        case("convolution with a bias".into(), F32_SUMS, |g, r| {
            g.input(70).biased_conv_silu(&r.matrix(F32, [70, 4]), Some(&r.vector(70)))
        }),
    ];
    for (why, sizes) in [("large heads", [2, 64, 1, 128]), ("odd heads in groups", [6, 21, 2, 13])] {
        let scan = case(format!("scan, {why}"), F32_SUMS, |g, r| scan(g, r, sizes));
        cases.push(Case { steps: steps_over_pages(), ..scan });
    }
    cases.extend(KvType::ALL.into_iter().flat_map(attention_cases));
    cases
}

fn scan<'g>(g: &'g Builder, r: &mut Random, [heads, head_dim, groups, state_dim]: [usize; 4]) -> Value<'g> {
    // From heads that remember hundreds of rows to heads that remember one.
    let rates: Vec<f32> = (0..heads).map(|head| -0.003 * 5f32.powi(head as i32)).collect();
    let scan = SelectiveScan {
        heads,
        head_dim,
        groups,
        state_dim,
        decay_rate: vector(&rates),
        time_bias: r.vector(heads),
        skip: r.vector(heads),
    };
    let x = g.input(scan.input_width());
    x.scan(x.slice(0..heads) * 4.0, scan)
}

fn attention_cases(kv_type: KvType) -> [Case; 2] {
    let shapes = [
        ("the largest entries", [3, 576, 512], Mask::Causal),
        ("many heads of odd size, past the first entry", [20, 32, 20], Mask::PastFirst),
    ];
    let tolerance = if kv_type == KvType::F32 { F32_SUMS } else { HALF_OPERANDS };
    shapes.map(|(why, [heads, keys, values], mask)| {
        let case = case(format!("attention, values inside keys, {why}, {kv_type}"), tolerance, |g, r| {
            let x = g.input(32);
            let cache = g.latent_kv_cache(project(x, r, keys), values);
            project(x, r, heads * keys).heads(heads).attend(cache, mask)
        });
        over_pages(case, kv_type)
    })
}
