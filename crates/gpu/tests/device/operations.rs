//! What the whole decoders leave out. Inputs are slices, since matmuls are slow to compile.

use hf2q_graph::check::{Case, Random, mutual_rows_against_interpreter};
use hf2q_graph::{Compressed, DeltaRule, Graph, KvType, Mask, ScoreTerms, Weight};
use hf2q_quant::BlockType;

use crate::{assert_passes, best, case, cases_named, open};

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn rows_that_see_each_other_match_the_interpreter() {
    assert_eq!(mutual_rows_against_interpreter(&open(best()), KvType::F16), Ok(()));
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn operations_on_rows_match_the_interpreter() {
    let names = [
        "layer norm, far from zero",
        "scale, cap and clamp",
        "convolution within a step",
        "tables by token, type and phase",
        "factors beside a matrix and beside experts",
        "Gelu, near zero, in the tails and as a gate",
        "experts with biases and a clamped SwiGLU",
        "clamped SwiGLU, far beyond its limits",
        "route by a biased sigmoid",
        "route through ties",
        "route by groups",
        "route through ties of groups",
        "heads joined, in fours and not",
        "norm with a gain for each head",
        "convolution with a bias",
        "route by a table, with repeats and numbers out of range",
    ];
    // A wide step differs only in its matmuls.
    assert_passes(
        best(),
        cases_named(&names).into_iter().map(|case| Case { steps: vec![vec![9, 7]], ..case }),
    );
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn operations_on_state_match_the_interpreter() {
    let r = &mut Random::new(5);
    let large = Graph::build(|g| {
        let x = g.input(512);
        x.slice(0..256).attend(g.kv_cache(x.slice(256..512), x.slice(128..384)), Mask::Window(30))
    });
    let encoder = Graph::build(|g| {
        let x = g.input(32);
        x.slice(0..16).attend(g.kv_cache(x.slice(16..32), x.slice(8..24)), Mask::Whole)
    });
    let sinks = Graph::build(|g| {
        let x = g.input(64);
        let cache = g.kv_cache(x.slice(0..32).heads(2), x.slice(32..64).heads(2));
        let sinks = Weight::encode("sinks", BlockType::F32, [1, 4], &[4.0, -2.0, 0.5, 2.0]);
        x.heads(4).attend_with(
            cache,
            Mask::Window(30),
            None,
            ScoreTerms { sinks: Some(sinks), relative_bias: None },
        )
    });
    let biased = Graph::build(|g| {
        let x = g.input(32);
        let cache = g.kv_cache(x.slice(0..16), x.slice(16..32));
        let bias = Weight::encode("bias", BlockType::F32, [2, 21], &r.values(2 * 21, 1.0));
        x.heads(2).attend_with(
            cache,
            Mask::Around(13),
            None,
            ScoreTerms { sinks: None, relative_bias: Some(bias) },
        )
    });
    let latent = Graph::build(|g| {
        let x = g.input(48);
        let recent = g.latent_cache(x.slice(0..16), 1);
        let blocks = g.latent_cache(x.slice(16..32), 2);
        let chosen = x.heads(3).select(x.slice(0..3), blocks, 12);
        x.heads(3).attend_latent(recent, 60, Compressed::Chosen(blocks, chosen), &r.vector(3))
    });
    let inside = Graph::build(|g| {
        let x = g.input(240);
        x.heads(10).attend(g.latent_kv_cache(x.slice(0..24), 16), Mask::Causal)
    });
    let recurrent_states = Graph::build(|g| {
        let x = g.input(120);
        let decay_rate = Weight::encode("rates", BlockType::F32, [1, 2], &[-0.01, -2.0]);
        let rule = DeltaRule {
            grouped: false,
            key_heads: 1,
            value_heads: 2,
            key_dim: 20,
            value_dim: 40,
            decay_rate,
            decay_bias: r.vector(2),
        };
        let recalled = x.delta_rule(x.slice(0..2), x.slice(2..4), rule);
        recalled.concat(x.slice(0..7).compress(x.slice(7..14), 20, false))
    });
    let cases = [
        ("large heads in a window", 2e-6, large),
        ("an encoder's attention", 2e-6, encoder),
        ("sinks in a window", 2e-6, sinks),
        ("a bias by distance, in a window on both sides", 2e-6, biased),
        ("latent attention to chosen blocks", 2e-6, latent),
        ("values inside keys", 2e-6, inside),
        ("ragged heads of the scan", 1e-10, cases_named(&["scan, odd heads in groups"]).remove(0).graph),
        ("ragged heads of the delta rule, and long blocks", 1e-10, recurrent_states),
    ];
    let steps = vec![vec![70, 3], vec![1], vec![9, 7]];
    assert_passes(
        best(),
        cases.map(|(name, tolerance, graph)| Case { steps: steps.clone(), ..case(name, tolerance, graph) }),
    );
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn streams_chosen_blocks_and_folded_weights_match_the_interpreter() {
    let names = [
        "hashed n-grams",
        "low-rank hyper-connections",
        "a signed root, at zero and under its floor",
        "selection by many heads",
        "folded weights, short runs",
        "folded weights, heads in another order",
    ];
    let steps = vec![vec![9, 7], vec![70, 3], vec![1]];
    let blocks = Graph::build(|g| {
        let x = g.input(96);
        let selected = x.slice(0..80).heads(5).select(x.slice(0..5), g.latent_cache(x.slice(80..96), 4), 18);
        let cache = g.kv_cache(x.slice(0..16), x.slice(16..32)).among_blocks(selected, 4);
        x.heads(6).attend(cache, Mask::Causal)
    });
    let cases = cases_named(&names).into_iter().chain([case("attention to chosen blocks", 2e-6, blocks)]);
    assert_passes(best(), cases.map(|case| Case { steps: steps.clone(), ..case }));
}
