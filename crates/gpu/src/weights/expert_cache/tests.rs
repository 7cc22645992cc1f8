use hf2q_graph::check::{self, Random, Trial};
use hf2q_graph::{Device, KvType};
use hf2q_quant::BlockType::{Q4_0, Q8_0};

use super::*;
use crate::device::readback::Readback;
use crate::{Gpu, GpuOptions};

fn gpu() -> Gpu {
    Gpu::open_with(true, GpuOptions::default()).unwrap()
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn any_cache_and_any_steps_give_the_bits_of_a_model_on_the_card() {
    let gpu = gpu();
    check::expert_cache(&gpu).unwrap();
    // More experts than `admit.wgsl` has threads.
    let graph = check::mixture(&[Q8_0, Q4_0, Q8_0, Q4_0, Q8_0, Q8_0], 300);
    let r = &mut Random::new(2);
    let mut steps: Vec<Vec<usize>> = (0..12).map(|_| vec![1 + r.below(2), r.below(3)]).collect();
    steps.insert(4, vec![0, 0, 300]);
    steps.insert(8, vec![0, 0, 0, 520]);
    // With the second, a pool has more slots than a step of decoding looks at.
    for spare in [0, 28_000_000] {
        check::same_with_cache(&gpu, &graph, spare, &steps).unwrap();
    }
}

/// A cache that fetched at every step would give the right bits too.
#[test]
#[ignore = "needs a GPU or lavapipe"]
fn a_cached_expert_is_not_fetched_again_and_outlasts_a_prompt() {
    let graph = check::mixture(&[Q8_0; 3], 16);
    let layout = CacheLayout::new(&graph, 0, u64::MAX, u64::MAX);
    let slot_bytes = layout.size().bytes / 16;
    // Room for a whole bank, and for the choices of a token in the other two.
    let experts = ExpertCache::new(CacheLayout::new(&graph, 4 * slot_bytes, u64::MAX, u64::MAX));
    assert_eq!(experts.layout.pools[0].slots, 20);
    let gpu = Gpu { experts: experts.into(), ..gpu() };
    let tenants = || {
        let buffer = gpu.experts.buffer(&gpu.context, CacheBuffer::Tenants { pool: 0 }).unwrap();
        let mut readback = Readback::default();
        readback.fetch(&gpu.context, None, &[(buffer, 0..40)], || ()).unwrap();
        readback.parts::<u32>(0..1).iter().step_by(2).copied().collect::<Vec<_>>()
    };
    let state = gpu.state(&Trial::layout(&graph, KvType::F16)).unwrap();
    let mut trial = Trial::with_plan(&graph, gpu.plan(&graph, &state, Trial::LIMITS).unwrap());
    let token = trial.next_batch(&[1], |_| true);
    trial.plan().run(&token).unwrap();
    let first = tenants();
    assert_eq!(first.iter().filter(|&&id| id != 0).count(), 6);
    trial.plan().run(&token).unwrap();
    assert_eq!(tenants(), first);

    trial.run(&[vec![0, 70]]).unwrap();
    let later = tenants();
    assert!(later != first && first.iter().zip(&later).all(|(&old, &new)| old == 0 || old == new));
}
