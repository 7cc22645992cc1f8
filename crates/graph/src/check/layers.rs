//! Cases for what lies beyond the plain decoder: experts, recurrence, compression and several streams.
//! Whatever is chosen by rank is ranked from f32 matmuls, so that no device's rounding changes the choice.

use hf2q_quant::BlockType::{self, F32};

use super::case::{F32_SUMS, HALF_OPERANDS, case, case_of, matmul_tolerance, over_pages, steps_over_pages};
use super::{Case, Random};
use crate::{
    Activation, ClampedSwiglu, Compressed, DeltaRule, ExpertGroups, Graph, HyperConnection, Key, KvType,
    Mask, Pairs, Rope, Routing, Score, Tap, Value, Weight,
};

pub fn layer_cases() -> Vec<Case> {
    let mut cases = row_cases();
    cases.extend(routing_cases());
    cases.extend(recurrent_cases());
    cases.extend(KvType::ALL.into_iter().flat_map(latent_cases));
    for (name, graph) in [("hybrid decoder", hybrid()), ("sparse decoder", sparse())] {
        cases.push(case_of(name.into(), 1e-9, graph.with_taps(&[])));
    }
    cases
}

pub(super) fn vector(values: &[f32]) -> Weight {
    Weight::encode("vector", F32, [1, values.len()], values)
}

pub(super) fn project<'g>(x: Value<'g>, r: &mut Random, width: usize) -> Value<'g> {
    x.matmul(&r.matrix(F32, [width, x.width()]))
}

fn row_cases() -> Vec<Case> {
    let mut cases = vec![
        case("layer norm, far from zero".into(), F32_SUMS, |g, r| {
            g.input(390).bias(Some(&vector(&[9.0; 390]))).layer_norm(
                &r.vector(390),
                Some(&r.vector(390)),
                1e-12,
            )
        }),
        case("scale, cap and clamp".into(), F32_SUMS, |g, _| {
            let x = g.input(70) * 40.0;
            x.soft_cap(30.0) + x.clamp(-10.0, f32::INFINITY)
        }),
        case("slices of heads, joined".into(), F32_SUMS, |g, _| {
            let x = g.input(90);
            x.heads(3).slice(7..24).concat(x.slice(1..2)).repeat(2).output_rows()
        }),
        case("mix of runs, and of one".into(), F32_SUMS, |g, _| {
            let x = g.input(210);
            x.mix(x.slice(4..7)).mix(x.slice(0..1))
        }),
        case("convolution within a step".into(), F32_SUMS, |g, r| {
            let x = g.input(96);
            let first = (x * 0.5).step_conv(&r.matrix(F32, [2, 96]), project(x, r, 2 * 6));
            let taps = r.matrix(F32, [10, 96]).slice(5..10);
            x + project(first, r, 96).step_conv(&taps, x.slice(3..3 + 5 * 16))
        }),
        case("tables by token, type and phase".into(), F32_SUMS, |g, r| {
            let x = g.embed(&r.matrix(F32, [50, 64]));
            let tables = [(Key::Token, BlockType::Q8_0, 50), (Key::TokenType, F32, 2), (Key::Phase, F32, 4)];
            tables.into_iter().fold(x, |x, (key, ty, rows)| x + g.look_up(&r.matrix(ty, [rows, 64]), key))
        }),
        case("matmuls of slices of one weight".into(), matmul_tolerance(BlockType::Q8_0), |g, r| {
            let x = g.input(64);
            let weight = r.matrix(BlockType::Q8_0, [45, 64]);
            x.matmul(&weight.slice(7..45)).concat(x.matmul(&weight.slice(0..7)))
        }),
        case("grouped matmul".into(), F32_SUMS, |g, r| {
            g.input(192).grouped_matmul(3, &r.matrix(F32, [60, 64]))
        }),
        case("factors beside a matrix and beside experts".into(), F32_SUMS, |g, r| {
            let x = g.input(64);
            let route = x.matmul(&r.matrix(F32, [3, 64]).with_factors(&[-2.0])).route(Routing::top(2));
            x.routed_matmul(route, &r.matrix(F32, [3 * 21, 64]).with_factors(&[0.5, 3.0, -1.0]))
        }),
        case("experts with biases and a clamped SwiGLU".into(), F32_SUMS, |g, r| {
            biased_mixture(g.input(64), r)
        }),
        case("clamped SwiGLU, far beyond its limits".into(), F32_SUMS, |g, _| {
            let x = g.input(140);
            let swiglu = ClampedSwiglu { alpha: 1.702, limit: 7.0 };
            (x.slice(0..70) * 200.0).clamped_swiglu(swiglu, x.slice(70..140) * 20.0)
        }),
        case("hyper-connections".into(), F32_SUMS, |g, r| {
            let streams = with_streams(g.input(4 * 70), r, |x, _| x.activate(Activation::Tanh));
            streams.concat(collapse(streams, r))
        }),
    ];
    for activation in Activation::ALL {
        cases.push(case(
            format!("{activation:?}, near zero, in the tails and as a gate"),
            F32_SUMS,
            |g, r| {
                let x = g.input(70);
                let tails = (x * 100.0).activate(activation) * 0.01;
                x.activate(activation) + tails + project(x, r, 70).gate(activation, project(x, r, 70))
            },
        ));
    }
    cases
}

fn routing_cases() -> Vec<Case> {
    let r = &mut Random::new(5);
    let mut extra = |experts| Some(r.vector(experts));
    let grouped =
        |chosen, count, kept| Routing { groups: Some(ExpertGroups { count, kept }), ..Routing::top(chosen) };
    let routings = [
        ("a softmax", 256, Routing::top(8)),
        ("every expert, as scored", 3, Routing { normalise: false, ..Routing::top(3) }),
        ("each expert's own scale", 128, Routing { expert_scales: extra(128), ..Routing::top(1) }),
        ("a biased sigmoid", 300, Routing { score: Score::Sigmoid, bias: extra(300), ..Routing::top(6) }),
        ("groups", 256, Routing { score: Score::Sigmoid, bias: extra(256), ..grouped(8, 8, 4) }),
        ("groups with no bias, all of which is needed", 21, grouped(6, 7, 2)),
        (
            "a root, scaled",
            20,
            Routing { score: Score::SqrtSoftplus, bias: extra(20), scale: 1.5, ..Routing::top(4) },
        ),
    ];
    // Each expert gives its own number and a 1, so both the order of choice and the shares show.
    fn shown<'g>(x: Value<'g>, route: crate::Route<'g>, experts: usize) -> Value<'g> {
        let one = (x.slice(0..2) * 0.0).bias(Some(&vector(&[1.0, 0.0])));
        let rows: Vec<f32> = (0..experts).flat_map(|n| [n as f32 / experts as f32, 0.0, 1.0, 0.0]).collect();
        let marks = one.routed_matmul(route, &Weight::encode("marks", F32, [2 * experts, 2], &rows));
        marks.concat(marks.combine(route))
    }
    let routed = |(why, experts, routing): (&str, usize, Routing)| {
        case(format!("route by {why}"), F32_SUMS, |g, _| {
            let x = g.input(experts);
            shown(x, x.route(routing), experts)
        })
    };
    let mut cases: Vec<Case> = routings.map(routed).into();
    cases.push(case("route through ties".into(), F32_SUMS, |g, _| {
        let x = g.input(70).clamp(-1.0, 0.0);
        shown(x, x.route(Routing::top(5)), 70)
    }));
    cases.push(case("route through ties of groups".into(), F32_SUMS, |g, _| {
        let x = g.input(24).clamp(-1.0, 0.0);
        shown(x, x.route(Routing { score: Score::Sigmoid, ..grouped(5, 6, 2) }), 24)
    }));
    cases.push(case("route by a table, with repeats and numbers out of range".into(), F32_SUMS, |g, r| {
        let x = g.embed(&r.matrix(F32, [50, 12]));
        let numbers: Vec<f32> = (0..150).map(|_| r.below(16) as f32 - 2.0).collect();
        let routing = Routing { score: Score::SqrtSoftplus, ..Routing::top(3) };
        shown(x, x.route_by_token(&Weight::encode("table", F32, [50, 3], &numbers), routing), 12)
    }));
    cases
}

pub fn expert_case(ty: BlockType) -> Case {
    // Three matmuls, and the slope of the activation. The odd count of outputs misaligns the experts.
    case(format!("experts, {ty}"), 6.0 * matmul_tolerance(ty), |g, r| {
        let x = g.input(256);
        mixture(x, r, ty, [5, 2], [256, 37])
    })
}

fn mixture<'g>(
    x: Value<'g>,
    r: &mut Random,
    ty: BlockType,
    [experts, chosen]: [usize; 2],
    [inner, outputs]: [usize; 2],
) -> Value<'g> {
    let route = project(x, r, experts).route(Routing::top(chosen));
    let [gate, up] = [0, 1].map(|_| x.routed_matmul(route, &r.matrix(ty, [experts * inner, x.width()])));
    gate.gate(Activation::Silu, up)
        .routed_matmul(route, &r.matrix(ty, [experts * outputs, inner]))
        .combine(route)
}

/// The limit is low enough for many values to reach it.
fn biased_mixture<'g>(x: Value<'g>, r: &mut Random) -> Value<'g> {
    const EXPERTS: usize = 5;
    let route = project(x, r, EXPERTS).route(Routing::top(2));
    let mut linear = |x: Value<'g>, [outputs, inputs]: [usize; 2]| {
        let biases = Weight::encode("biases", F32, [EXPERTS, outputs], &r.values(EXPERTS * outputs, 0.5));
        x.routed_matmul(route, &r.matrix(F32, [EXPERTS * outputs, inputs])).expert_bias(route, Some(&biases))
    };
    let [gate, up] = [0, 1].map(|_| linear(x, [96, 64]));
    linear(gate.clamped_swiglu(ClampedSwiglu { alpha: 1.702, limit: 0.8 }, up), [37, 96]).combine(route)
}

fn recurrent_cases() -> Vec<Case> {
    let mut cases = vec![
        case("convolution".into(), F32_SUMS, |g, r| g.input(70).conv_silu(&r.matrix(F32, [70, 4]))),
        case("convolution of two taps".into(), F32_SUMS, |g, r| {
            g.input(16).conv_silu(&r.matrix(F32, [16, 2]))
        }),
        case("delta rule, large heads".into(), F32_SUMS, |g, r| {
            delta(g.input(32), r, [1, 2, 128, 128], false)
        }),
        case("delta rule, odd heads".into(), F32_SUMS, |g, r| delta(g.input(32), r, [2, 6, 20, 24], false)),
        case("delta rule, grouped heads".into(), F32_SUMS, |g, r| {
            delta(g.input(32), r, [2, 4, 32, 32], true)
        }),
    ];
    for (stride, overlap) in [(4, true), (3, false), (128, false)] {
        cases.push(case(format!("compress {stride} rows"), F32_SUMS, |g, _| {
            let x = g.input(140);
            x.slice(0..70).compress(x.slice(70..140) * 3.0, stride, overlap)
        }));
    }
    cases.into_iter().map(|case| Case { steps: steps_over_pages(), ..case }).collect()
}

fn delta<'g>(
    x: Value<'g>,
    r: &mut Random,
    [key_heads, value_heads, key_dim, value_dim]: [usize; 4],
    grouped: bool,
) -> Value<'g> {
    // From heads that remember hundreds of rows to heads that remember one.
    let rates: Vec<f32> = (0..value_heads).map(|head| -0.003 * 5f32.powi(head as i32)).collect();
    let decay_rate = vector(&rates);
    let decay_bias = r.vector(value_heads);
    let width = 2 * key_heads * key_dim + value_heads * value_dim;
    let qkv = project(x, r, width).conv_silu(&r.matrix(F32, [width, 4]));
    let rule = DeltaRule { key_heads, value_heads, key_dim, value_dim, grouped, decay_rate, decay_bias };
    qkv.delta_rule(project(x, r, value_heads) * 4.0, project(x, r, value_heads), rule)
}

fn latent_cases(kv_type: KvType) -> Vec<Case> {
    let shapes = [
        ("a window alone", [3, 40], 9, None, None),
        ("large heads and long blocks", [2, 512], 128, Some(128), None),
        ("all of short blocks", [20, 32], 70, Some(4), None),
        ("chosen blocks", [4, 64], 16, Some(4), Some(6)),
        ("more chosen blocks than a page", [4, 64], 16, Some(4), Some(80)),
    ];
    let tolerance = if kv_type == KvType::F32 { F32_SUMS } else { HALF_OPERANDS };
    let latent = |(why, heads, window, stride, most)| {
        let name = format!("latent attention, {why}, {kv_type}");
        let case = case(name, tolerance, |g, r| latent(g.input(96), r, heads, window, stride, most));
        over_pages(case, kv_type)
    };
    shapes.map(latent).into()
}

fn latent<'g>(
    x: Value<'g>,
    r: &mut Random,
    [heads, dim]: [usize; 2],
    window: usize,
    stride: Option<usize>,
    most: Option<usize>,
) -> Value<'g> {
    let g = x.builder();
    let rope = Rope { first_channel: dim - 16, ..Rope::new(Pairs::Adjacent, 16, 1e4) };
    let mut compressed = Compressed::None;
    if let Some(stride) = stride {
        let width = if most.is_some() { 2 * dim } else { dim };
        let pooled = project(x, r, width).compress(project(x, r, width), stride, most.is_some());
        let lagging = Rope { lag: stride as u32 - 1, ..rope.clone() };
        let cache = g.latent_cache(pooled.rms_norm(&r.vector(dim), 1e-6).rope(&lagging), stride);
        // Slices are exact, so the keys round to the same halves on every device. Two heads give ties at zero.
        let select = |most| {
            x.slice(0..64).heads(2).select(x.slice(0..2), g.latent_cache(x.slice(64..96), stride), most)
        };
        compressed = most.map_or(Compressed::All(cache), |most| Compressed::Chosen(cache, select(most)));
    }
    let recent = g.latent_cache(project(x, r, dim).rope(&rope), 1);
    let q = project(x, r, heads * dim).heads(heads).rope(&rope);
    q.attend_latent(recent, window, compressed, &r.vector(heads)).rope(&rope.reversed())
}

fn connection(r: &mut Random, scales: usize, logits: usize) -> HyperConnection {
    HyperConnection {
        streams: 4,
        scales: r.vector(scales),
        base: r.vector(logits),
        iterations: 20,
        eps: 1e-6,
    }
}

fn with_streams<'g>(
    streams: Value<'g>,
    r: &mut Random,
    block: impl FnOnce(Value<'g>, &mut Random) -> Value<'g>,
) -> Value<'g> {
    let shares = project(streams.rms(1e-6), r, 24).hyper_shares(connection(r, 3, 24));
    streams.write_streams(block(streams.read_streams(shares), r), shares)
}

fn collapse<'g>(streams: Value<'g>, r: &mut Random) -> Value<'g> {
    streams.read_streams(project(streams.rms(1e-6), r, 4).hyper_shares(connection(r, 1, 4)))
}

/// A delta-rule layer and a gated attention layer, each with experts, in f32.
pub fn hybrid() -> Graph {
    let r = &mut Random::new(13);
    let table = r.matrix(F32, [100, 64]);
    Graph::build(|g| {
        let mut x = g.embed(&table) * 8.0;
        for layer in 0..2 {
            let h = x.rms_norm(&r.vector(64), 1e-6);
            let mixed = if layer == 0 {
                project(h, r, 64)
                    .gate(Activation::Silu, delta(h, r, [1, 2, 32, 32], false).rms_norm(&r.vector(32), 1e-6))
            } else {
                let both = project(h, r, 128).heads(2);
                let keys = project(h, r, 32);
                let seen =
                    both.slice(0..32).attend_scaled(g.kv_cache(keys, keys.rms(1e-6)), Mask::Causal, 0.3);
                both.slice(32..64).gate(Activation::Sigmoid, seen)
            };
            x += project(mixed, r, 64);

            let h = x.rms_norm(&r.vector(64), 1e-6);
            let shared = project(h, r, 64).mix(project(h, r, 1).activate(Activation::Sigmoid));
            x += mixture(h, r, F32, [40, 4], [32, 64]) + shared;
            g.tap(Tap::Block(layer), x);
        }
        x.output_rows().rms_norm(&r.vector(64), 1e-6).matmul(&table).soft_cap(30.0)
    })
}

/// Four streams, through sparse latent attention and experts, in f32.
pub fn sparse() -> Graph {
    let r = &mut Random::new(17);
    let table = r.matrix(F32, [100, 96]);
    Graph::build(|g| {
        let mut streams = g.embed(&table).repeat(4);
        streams = with_streams(streams, r, |x, r| {
            let seen = latent(x.rms(1e-6), r, [4, 32], 8, Some(4), Some(3));
            seen.grouped_matmul(2, &r.matrix(F32, [96, 64]))
        });
        streams = with_streams(streams, r, |x, r| mixture(x.rms(1e-6), r, F32, [8, 2], [32, 96]));
        g.tap(Tap::Block(0), streams);
        collapse(streams.output_rows(), r).rms_norm(&r.vector(96), 1e-6).matmul(&table)
    })
}
