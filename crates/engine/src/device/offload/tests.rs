use hf2q_cpu::Cpu;
use hf2q_graph::check::{self, Trial, decoder, hybrid, sparse};
use hf2q_graph::{Activation, Routing, Tap};
use hf2q_quant::BlockType;

use super::*;

fn cpu() -> Arc<dyn Device> {
    Arc::new(Cpu::new(None, Some(1)))
}

fn offload(gpu: Arc<dyn Device>, graph: &Graph, moves: usize) -> Offload {
    Offload::new(&[gpu, cpu()], CpuShare::new(graph, moves), u64::MAX, graph)
}

/// Two layers, in each of which a dense branch stands between the route and its experts.
fn mixture() -> Graph {
    let r = &mut check::Random::new(5);
    Graph::build(|g| {
        let mut x = g.embed(&r.matrix(BlockType::F32, [50, 32]));
        for layer in 0..2 {
            x += x
                .attend(g.kv_cache(x, x), hf2q_graph::Mask::Causal)
                .matmul(&r.matrix(BlockType::F32, [32, 32]));
            let h = x.rms_norm(&r.vector(32), 1e-5);
            let route = h.matmul(&r.matrix(BlockType::F32, [4, 32])).route(Routing::top(2));
            let dense = h.matmul(&r.matrix(BlockType::F32, [32, 32]));
            let [gate, up] = [0, 1].map(|_| h.routed_matmul(route, &r.matrix(BlockType::F32, [4 * 16, 32])));
            let down =
                gate.gate(Activation::Silu, up).routed_matmul(route, &r.matrix(BlockType::F32, [4 * 32, 16]));
            x += down.combine(route) + dense;
            g.tap(Tap::Block(layer), x);
        }
        x.output_rows().matmul(&r.matrix(BlockType::F32, [50, 32]))
    })
}

/// Some rows' outputs and a tap, over three steps, before the last of which the state moves to another.
fn history(device: &dyn Device, graph: &Graph) -> Vec<f32> {
    let graph = graph.with_taps(&[Tap::Block(0)]);
    let mut seen = Vec::new();
    let layout = Trial::layout(&graph, KvType::F32);
    let [first, second] = [0, 1].map(|_| device.state(&layout).unwrap());
    let mut trial = Trial::with_plan(&graph, device.plan(&graph, &first, Trial::LIMITS).unwrap());
    for (step, every) in [([2, 1], 9), ([18, 3], 4)] {
        let batch = trial.next_batch(&step, |index| index % every == 3);
        seen.extend_from_slice(trial.plan().run(&batch).unwrap());
        seen.extend_from_slice(trial.plan().tap(Tap::Block(0)).unwrap());
    }
    for kind in UnitKind::ALL {
        for unit in 0..layout.units(kind) as u32 {
            second.load(kind, unit, &first.save(kind, unit).unwrap()).unwrap();
        }
    }
    let batch = trial.next_batch(&[1, 2], |_| true);
    seen.extend_from_slice(device.plan(&graph, &second, Trial::LIMITS).unwrap().run(&batch).unwrap());
    seen
}

#[test]
fn every_division_gives_the_bits_of_one_device() {
    for graph in [mixture(), decoder(BlockType::F32), hybrid(), sparse(), hf2q_graph::check::indexed()] {
        let whole = history(&*cpu(), &graph);
        assert!(CpuShare::most_moves(&graph) > 0);
        for moves in 1..=CpuShare::most_moves(&graph) {
            let device = offload(cpu(), &graph, moves);
            assert!(history(&device, &graph) == whole, "{device}");
        }
    }
}

#[test]
fn experts_leave_first_and_then_layers_with_their_state() {
    let graph = mixture();
    let layout = Trial::layout(&graph, KvType::F32);
    let kept = |moves| {
        let device = offload(Arc::new(hf2q_graph::Interpreter), &graph, moves);
        let state = layout.bytes() - device.state_bytes(&layout);
        (device.share.to_string(), (graph.weight_bytes() - device.weight_bytes(&graph)) / 4, state)
    };
    let experts = 3 * 4 * 16 * 32;
    let rest = 2 * 32 * 32 + 32 + 4 * 32;
    let table = 50 * 32;
    assert_eq!(kept(1), ("the experts of 1 layer".to_owned(), experts, 0));
    assert_eq!(kept(2), ("the experts of 2 layers".to_owned(), 2 * experts, 0));
    assert_eq!(
        kept(3),
        ("all experts and 1 layer".to_owned(), 2 * experts + rest + table, layout.bytes() / 2)
    );
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn a_gpu_takes_turns_with_the_cpu() {
    let gpu = Arc::new(hf2q_gpu::Gpu::open_with(true, hf2q_gpu::GpuOptions::default()).unwrap());
    let graph = mixture();
    let error = check::nmse(&history(&offload(gpu, &graph, 3), &graph), &history(&*cpu(), &graph));
    assert!(error < 1e-9, "NMSE {error:e}");
}
