//! The table of cases. Each row says why it is there; a new bug adds a row.

use hf2q_quant::BlockType;

use super::case::{Case, F32_SUMS, HALF_OPERANDS, case, case_of, matmul_tolerance, over_pages};
use super::layers::{expert_case, layer_cases};
use super::mixers::mixer_cases;
use super::{Random, folded, low_rank};
use crate::{Activation, Graph, KvType, Mask, Pairs, Rope, ScoreTerms, Tap};

pub fn cases() -> Vec<Case> {
    operation_cases().into_iter().chain(BlockType::ALL.into_iter().flat_map(weight_cases)).collect()
}

/// Every operation, and every block type in one shape.
pub fn sample_cases() -> Vec<Case> {
    let is_wanted = |case: &Case| case.name.contains("ragged tiles") || case.name.ends_with("q4_k");
    let types = BlockType::ALL.into_iter().flat_map(weight_cases).filter(is_wanted);
    operation_cases().into_iter().chain(types).collect()
}

/// The cases that are not repeated for each block type.
pub fn operation_cases() -> Vec<Case> {
    let mut cases = row_cases();
    cases.extend(KvType::ALL.into_iter().flat_map(attention_cases));
    cases.extend(layer_cases());
    cases.extend(low_rank::cases());
    cases.extend(folded::cases());
    cases.extend(mixer_cases());
    // Rounding the interpreter's own inputs to 8 bits moves this decoder by 1.0e-3 in runs of 32, and
    // by 2.7e-3 in runs of 256.
    for (ty, kv_type, tolerance) in [
        (BlockType::F32, KvType::F32, 1e-9),
        (BlockType::Q8_0, KvType::F16, 2e-3),
        (BlockType::Q4K, KvType::F16, 4e-3),
    ] {
        cases.push(Case {
            kv_type,
            ..case_of(format!("decoder, {ty}"), tolerance, decoder(ty).with_taps(&[]))
        });
    }
    cases
}

fn row_cases() -> Vec<Case> {
    let mut cases = vec![
        case("norm of a row".into(), F32_SUMS, |g, r| g.input(576).rms_norm(&r.vector(576), 1e-5)),
        case("norm of each head".into(), F32_SUMS, |g, r| g.input(120).heads(3).rms_norm(&r.vector(40), 0.5)),
        case("bias and sum, with nothing to fuse".into(), F32_SUMS, |g, r| {
            let x = g.input(70);
            (x + x.bias(Some(&r.vector(70)))).output_rows()
        }),
        case("gate, with nothing to fuse".into(), F32_SUMS, |g, r| {
            let x = g.input(70);
            x.gate(Activation::Silu, x.bias(Some(&r.vector(70))))
        }),
        case("gate far into both tails".into(), F32_SUMS, |g, r| {
            let x = g.input(64);
            let huge = crate::Weight::encode("huge", BlockType::F32, [1, 64], &r.values(64, 200.0));
            x.bias(Some(&huge)).gate(Activation::Silu, x)
        }),
    ];
    for (pairs, turned) in
        [(Pairs::Adjacent, 64), (Pairs::Halves, 64), (Pairs::Adjacent, 24), (Pairs::Halves, 24)]
    {
        let rope = Rope { gain: 1.2, ..Rope::new(pairs, turned, 1e4) };
        cases.push(case(format!("rope, {pairs:?} over {turned} of 64"), F32_SUMS, |g, _| {
            g.input(192).heads(3).rope(&rope)
        }));
    }
    let last_channels = Rope { first_channel: 48, lag: 3, ..Rope::new(Pairs::Adjacent, 16, 1e4) }.reversed();
    cases.push(case("rope, backwards over the last channels".into(), F32_SUMS, |g, _| {
        g.input(192).heads(3).rope(&last_channels)
    }));
    let three_axes = Rope { axes: [0, 1, 2].repeat(8), ..Rope::new(Pairs::Halves, 64, 1e4) };
    cases.push(case("rope, on three axes".into(), F32_SUMS, |g, _| g.input(192).heads(3).rope(&three_axes)));
    cases.push(case("the row before".into(), F32_SUMS, |g, _| g.input(72).previous()));
    cases
}

pub fn weight_cases(ty: BlockType) -> Vec<Case> {
    let tolerance = matmul_tolerance(ty);
    let odd_width = if ty.is_float() { 74 } else { 3 * ty.block_len() };
    let shapes = [("whole tiles", [128, 256]), ("ragged tiles", [37, odd_width]), ("long rows", [18, 2304])];
    let matmul = |(why, shape): (&str, [usize; 2])| {
        case(format!("matmul, {why}, {ty}"), tolerance, |g, r| g.input(shape[1]).matmul(&r.matrix(ty, shape)))
    };
    let mut cases: Vec<Case> = shapes.map(matmul).into();
    cases.push(case(format!("embed, {ty}"), F32_SUMS, |g, r| g.embed(&r.matrix(ty, [50, 512]))));
    cases.push(case(format!("matmuls of two types, with a residual, {ty}"), tolerance, |g, r| {
        let x = g.input(256);
        x + x.matmul(&r.matrix(ty, [256, 256])) + x.matmul(&r.matrix(BlockType::F32, [256, 256]))
    }));
    // The error of both factors, and the slope of the activation.
    cases.push(case(format!("norm, gate and up, {ty}"), 4.0 * tolerance, |g, r| {
        let x = g.input(256).rms_norm(&r.vector(256), 1e-5);
        x.matmul(&r.matrix(ty, [72, 256])).gate(Activation::Silu, x.matmul(&r.matrix(ty, [72, 256])))
    }));
    cases.push(expert_case(ty));
    cases
}

fn attention_cases(kv_type: KvType) -> Vec<Case> {
    let shapes = [
        ("one query head a key head", [2, 2, 64], Mask::Causal),
        ("groups of three", [6, 2, 64], Mask::Causal),
        ("groups of four large heads", [4, 1, 128], Mask::Causal),
        ("a group larger than a tile, of odd size", [10, 1, 20], Mask::Causal),
        ("a window inside a page", [4, 2, 32], Mask::Window(9)),
        ("a window over pages", [2, 1, 80], Mask::Window(100)),
        ("the largest heads", [4, 1, 512], Mask::Causal),
        ("large heads in a window", [2, 1, 256], Mask::Window(70)),
        ("a drafter's, past the first entry", [4, 2, 32], Mask::PastFirst),
        ("an encoder's", [3, 3, 32], Mask::Whole),
        ("an encoder's, in a window on both sides", [3, 3, 32], Mask::Around(21)),
    ];
    let tolerance = if kv_type == KvType::F32 { F32_SUMS } else { HALF_OPERANDS };
    let attention = |(why, [heads, kv_heads, dim], mask): (&str, [usize; 3], Mask)| {
        let case = case(format!("attention, {why}, {kv_type}"), tolerance, |g, r| {
            let x = g.input(32);
            let mut project = |heads| x.matmul(&r.matrix(BlockType::F32, [heads * dim, 32])).heads(heads);
            project(heads).attend(g.kv_cache(project(kv_heads), project(kv_heads)), mask)
        });
        over_pages(case, kv_type)
    };
    let mut cases: Vec<Case> = shapes.map(attention).into();
    // The sinks run from one that takes nothing to one that takes nearly all.
    let sinks: Vec<f32> = (0..16).map(|head| (head * 7 % 16) as f32 - 6.0).collect();
    let sinks = crate::Weight::encode("sinks", BlockType::F32, [1, 16], &sinks);
    let sinks = ScoreTerms { sinks: Some(sinks), relative_bias: None };
    let bias = crate::Weight::encode("bias", BlockType::F32, [16, 41], &Random::new(3).values(16 * 41, 1.0));
    let bias = ScoreTerms { sinks: None, relative_bias: Some(bias) };
    for (why, mask, terms) in [
        ("sinks", Mask::Causal, sinks.clone()),
        ("sinks in a window", Mask::Window(70), sinks),
        ("a bias by distance", Mask::Whole, bias),
    ] {
        let case = case(format!("attention, {why}, {kv_type}"), tolerance, |g, r| {
            let x = g.input(32);
            let mut project = |heads| x.matmul(&r.matrix(BlockType::F32, [heads * 64, 32])).heads(heads);
            project(16).attend_with(g.kv_cache(project(2), project(2)), mask, None, terms)
        });
        cases.push(over_pages(case, kv_type));
    }
    cases
}

/// A decoder of three layers with every operation and a tied head, tapped after each layer.
pub fn decoder(ty: BlockType) -> Graph {
    let width = 256;
    let ffn = 512;
    let head_dim = 64;
    let heads = 4;
    let kv_heads = 2;
    let r = &mut Random::new(11);
    let rope = Rope::new(Pairs::Adjacent, head_dim, 1e4);
    let table = r.matrix(ty, [100, width]);
    Graph::build(|g| {
        let mut x = g.embed(&table);
        g.tap(Tap::Embedding, x);
        for (layer, mask) in [Mask::Causal, Mask::Window(24), Mask::Causal].into_iter().enumerate() {
            let bias = (layer == 1).then(|| r.vector(kv_heads * head_dim));
            let h = x.rms_norm(&r.vector(width), 1e-5);
            let q = h.matmul(&r.matrix(ty, [heads * head_dim, width])).heads(heads).rope(&rope);
            let k = h.matmul(&r.matrix(ty, [kv_heads * head_dim, width])).bias(bias.as_ref());
            let v = h.matmul(&r.matrix(ty, [kv_heads * head_dim, width])).heads(kv_heads);
            let cache = g.kv_cache(k.heads(kv_heads).rope(&rope), v);
            x += q.attend(cache, mask).matmul(&r.matrix(ty, [width, heads * head_dim]));

            let h = x.rms_norm(&r.vector(width), 1e-5);
            let gate = h.matmul(&r.matrix(ty, [ffn, width]));
            let up = h.matmul(&r.matrix(ty, [ffn, width]));
            x += gate.gate(Activation::Silu, up).matmul(&r.matrix(ty, [width, ffn]));
            g.tap(Tap::Block(layer), x);
        }
        x.output_rows().rms_norm(&r.vector(width), 1e-5).matmul(&table)
    })
}
