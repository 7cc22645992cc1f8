use std::iter::zip;

use hf2q_graph::check::{Random, Trial};
use hf2q_graph::{
    Activation, Batch, BlockTable, Builder, DeltaRule, Interpreter, KvType, Mask, Pairs, RecurrentSlots,
    Rope, ScoreTerms, Tap, Value, Weight,
};
use hf2q_quant::BlockType::F32;

use super::*;

const ROWS: usize = 37;
const WIDTH: usize = 48;

type Forward = for<'g> fn(&'g Builder, Value<'g>, &mut Random) -> Value<'g>;

/// Every tapped value, for one sequence.
fn values(graph: &Graph, input: &[f32]) -> Carried {
    let state = Interpreter.state(&Trial::layout(graph, KvType::F32)).unwrap();
    let mut plan = Interpreter.plan(graph, &state, Trial::LIMITS).unwrap();
    let mut batch = Batch::default();
    let slots = RecurrentSlots { from: 0, to: 1 };
    batch.begin_with_block_table(0, BlockTable { pages: &[0], window_pages: &[0], slots });
    for (position, row) in (0..).zip(input.chunks(WIDTH)) {
        batch.push_ready(row, position, true);
    }
    plan.run(&batch).unwrap();
    graph.taps().iter().map(|&(_, id)| (id, plan.tap(Tap::Value(id.0)).unwrap().to_vec())).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    zip(a, b).map(|(a, b)| f64::from(a * b)).sum()
}

fn project<'g>(x: Value<'g>, height: usize, random: &mut Random) -> Value<'g> {
    x.matmul(&random.matrix(F32, [height, x.width()]))
}

const CASES: [(&str, Forward); 7] = [
    ("a gated block", |_, x, random| {
        let normed = x.rms_norm(&random.vector(WIDTH), 1e-5);
        let gate = project(normed, 40, random).bias(Some(&random.vector(40)));
        x + project(gate.gate(Activation::Silu, project(normed, 40, random)), WIDTH, random)
    }),
    ("functions far from zero", |_, x, _| (x * 30.0).soft_cap(50.0).activate(Activation::SquaredRelu)),
    ("grouped attention", |builder, x, random| {
        let rope = Rope::new(Pairs::Halves, 16, 100.0);
        let q = project(x, 4 * 24, random).heads(4).rms_norm(&random.vector(24), 1e-5).rope(&rope);
        let k = project(x, 2 * 24, random).heads(2).rope(&rope);
        q.attend(builder.kv_cache(k, project(x, 2 * 8, random).heads(2)), Mask::Causal)
    }),
    ("a window with sinks", |builder, x, random| {
        let [q, k, v] = [(); 3].map(|()| project(x, 32, random).heads(2));
        let terms = ScoreTerms { sinks: Some(random.vector(2)), relative_bias: None };
        q.attend_with(builder.kv_cache(k, v), Mask::Window(5), Some(0.4), terms)
    }),
    ("latent attention", |builder, x, random| {
        let q = x.heads(2).slice(0..16).grouped_matmul(2, &random.matrix(F32, [2 * 16, 16])).heads(2);
        let q = q.concat_heads(x.heads(2).slice(16..24));
        q.attend(builder.latent_kv_cache(project(x, 24, random), 16), Mask::Causal)
    }),
    ("experts", |builder, x, random| {
        let routes = Weight::encode("routes", F32, [2, 4], &[2.0, 0.0, 0.7, 0.3, 1.0, 2.0, 0.6, 0.4]);
        let route = builder.look_up(&routes, hf2q_graph::Key::Phase).as_route(3);
        let hidden = x.routed_matmul(route, &random.matrix(F32, [3 * 40, WIDTH])).activate(Activation::Gelu);
        hidden.routed_matmul(route, &random.matrix(F32, [3 * WIDTH, 40])).combine(route)
    }),
    ("the delta rule", |_, x, random| {
        let decay_rate = Weight::encode("rates", F32, [1, 4], &[-0.02, -0.1, -0.5, -1.0]);
        let decay_bias = random.vector(4);
        let rule = DeltaRule {
            key_heads: 2,
            value_heads: 4,
            key_dim: 8,
            value_dim: 12,
            grouped: true,
            decay_rate,
            decay_bias,
        };
        let qkv = project(x, 80, random).conv_silu(&random.matrix(F32, [80, 4]));
        qkv.delta_rule(project(x, 4, random), project(x, 4, random), rule)
    }),
];

#[test]
fn every_rule_agrees_with_a_small_step() {
    for (why, forward) in CASES {
        let random = &mut Random::new(1);
        let graph = Graph::build(|builder| forward(builder, builder.input(WIDTH), random));
        let graph = graph.also_tapping(values_read(&graph));
        let input = random.values(ROWS * WIDTH, 1.0);
        let tape = values(&graph, &input);
        let of_output = random.values(tape[&graph.output()].len(), 1e-9);
        let mut gradients = Carried::from([(graph.output(), of_output.clone())]);
        let mut backward =
            Backward::new(&graph, 1..graph.nodes().len(), &Interpreter, VectorUnit::within(None));
        backward.run(|id| &tape[&id], &mut gradients).unwrap();
        let found = &gradients[&ValueId(0)];

        for _ in 0..8 {
            let direction = random.values(input.len(), 1e-3);
            let [ahead, behind] = [1.0, -1.0].map(|sign| {
                let moved: Vec<f32> = zip(&input, &direction).map(|(x, step)| x + sign * step).collect();
                dot(&values(&graph, &moved)[&graph.output()], &of_output)
            });
            let [wanted, claimed] = [(ahead - behind) / 2.0, dot(found, &direction)];
            // What a random step typically changes. The transposed matrices have 8 bits.
            let typical = 1e-3 * dot(found, found).sqrt();
            assert!((wanted - claimed).abs() < 0.04 * typical, "{why}: {claimed} for {wanted}, of {typical}");
        }
    }
}

#[test]
fn seeds_vary_as_the_hessian_of_the_divergence() {
    let shares = [0.5f32, 0.3, 0.2, 0.0];
    let count = 20_000;
    let mut rows = shares.map(|share| share.ln() + 7.0).repeat(count);
    seed(&mut rows, 4, 1);
    for (i, j) in (0..4).flat_map(|i| (0..4).map(move |j| (i, j))) {
        let found = rows.chunks(4).map(|row| row[i] * row[j]).sum::<f32>() / count as f32;
        let wanted = if i == j { shares[i] } else { 0.0 } - shares[i] * shares[j];
        assert!((found - wanted).abs() < 0.01, "{i}, {j}: {found} for {wanted}");
    }
}
