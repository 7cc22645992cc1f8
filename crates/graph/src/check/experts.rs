//! Holds a device's expert cache to the same device without one.

use hf2q_quant::BlockType;

use super::{Random, Trial};
use crate::{Activation, Device, Error, Graph, KvType, Mask, PlanLimits, Routing, Tap};

/// A layer for each type, in which a dense branch stands between the route and its experts. Two are chosen.
pub fn mixture(types: &[BlockType], experts: usize) -> Graph {
    let r = &mut Random::new(5);
    Graph::build(|g| {
        let mut x = g.embed(&r.matrix(BlockType::F32, [50, 64]));
        for (layer, &ty) in types.iter().enumerate() {
            x += x.attend(g.kv_cache(x, x), Mask::Causal).matmul(&r.matrix(BlockType::F32, [64, 64]));
            let h = x.rms_norm(&r.vector(64), 1e-5);
            let route = h.matmul(&r.matrix(BlockType::F32, [experts, 64])).route(Routing::top(2));
            let dense = h.matmul(&r.matrix(BlockType::F32, [64, 64]));
            let [gate, up] = [0, 1].map(|_| h.routed_matmul(route, &r.matrix(ty, [experts * 32, 64])));
            let down =
                gate.gate(Activation::Silu, up).routed_matmul(route, &r.matrix(ty, [experts * 64, 32]));
            x += down.combine(route) + dense;
            g.tap(Tap::Block(layer), x);
        }
        x.output_rows().matmul(&r.matrix(BlockType::F32, [50, 64]))
    })
}

/// Whether the smallest cache, in which the layers evict each other, changes no bit of a result.
pub fn expert_cache(device: &dyn Device) -> Result<(), String> {
    let graph = mixture(&[BlockType::Q8_0; 3], 16);
    let steps = [vec![1], vec![1], vec![600], vec![1], vec![1], vec![1]];
    same_with_cache(device, &graph, 0, &steps)
}

/// Whether these steps give the same bits with a cache that has `spare` bytes more than the least.
pub fn same_with_cache(
    device: &dyn Device,
    graph: &Graph,
    spare: u64,
    steps: &[Vec<usize>],
) -> Result<(), String> {
    let cached =
        device.caching_experts(graph, spare, u64::MAX).ok_or(format!("{device} caches no experts"))?;
    let run = |device: &dyn Device| {
        let limits = PlanLimits { rows: 1024, outputs: 1024, ..Trial::LIMITS };
        let plan = device.plan(graph, &device.state(&Trial::layout(graph, KvType::F16))?, limits)?;
        Trial::with_plan(graph, plan).run(steps)
    };
    let failed = |error: Error| format!("{cached}: {error}");
    if run(device).map_err(failed)? == run(&*cached).map_err(failed)? {
        Ok(())
    } else {
        Err(format!("{cached} gives other bits than with all of them"))
    }
}
