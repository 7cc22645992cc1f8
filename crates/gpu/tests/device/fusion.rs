//! Graphs that lead the planner down its rarer paths.

use hf2q_graph::check::{Case, Random};
use hf2q_graph::{Activation, Graph, Mask, Pairs, Rope, Routing};
use hf2q_quant::BlockType;

use crate::{assert_passes, best, case};

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn heads_with_their_own_norms_and_ropes_match_the_interpreter() {
    let r = &mut Random::new(5);
    let ropes = [Rope::new(Pairs::Halves, 32, 1e4), Rope::new(Pairs::Halves, 16, 1e6)];
    let graph = Graph::build(|g| {
        let x = g.input(64);
        let [q, k, v] = [[4, 32], [2, 32], [2, 48]]
            .map(|[heads, dim]| x.matmul(&r.matrix(BlockType::F32, [heads * dim, 64])).heads(heads));
        let q = q.rms_norm(&r.vector(32), 1e-6).rope(&ropes[0]);
        q.attend(g.kv_cache(k.rope(&ropes[1]), v), Mask::Causal)
    });
    let rope = Rope::new(Pairs::Adjacent, 16, 1e4);
    let short = Graph::build(|g| g.input(32).matmul(&r.matrix(BlockType::F16, [16, 32])).rope(&rope));
    assert_passes(
        best(),
        [case("norms and ropes of heads", 2e-6, graph), case("rope, short of a tile", 2e-6, short)],
    );
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn experts_beside_a_dense_branch_match_the_interpreter() {
    let r = &mut Random::new(5);
    // One norm feeds a thin router, a dense matrix and clamped experts, whose width is no whole span.
    let graph = Graph::build(|g| {
        let input = g.input(1024);
        let x = (input + input).rms_norm(&r.vector(1024), 1e-6);
        let route = x.matmul(&r.matrix(BlockType::F32, [12, 1024])).route(Routing::top(3));
        let [gate, up] = [0, 1]
            .map(|_| x.routed_matmul(route, &r.matrix(BlockType::Q4K, [12 * 96, 1024])).clamp(-1.0, 2.0));
        let routed = gate
            .gate(Activation::GeluTanh, up)
            .routed_matmul(route, &r.matrix(BlockType::Q8_0, [12 * 40, 96]));
        routed.combine(route) + x.matmul(&r.matrix(BlockType::Q8_0, [40, 1024]))
    });
    let steps = vec![vec![1], vec![3, 2], vec![30, 1]];
    assert_passes(best(), [Case { steps, ..case("experts beside a dense branch", 6e-4, graph) }]);
}
