use hf2q_cpu::Cpu;
use hf2q_graph::Tap;
use hf2q_graph::check::{self, Trial, decoder, hybrid, sparse};
use hf2q_quant::BlockType;

use super::*;

fn cpu() -> Arc<dyn Device> {
    Arc::new(Cpu::new(None, Some(1)))
}

fn offload(gpu: Arc<dyn Device>, graph: &Graph, moves: usize) -> Split {
    Split::new(&[gpu], &cpu(), graph, moves, Some(u64::MAX), None)
}

fn mixture() -> Graph {
    check::mixture(&[BlockType::F32; 2], 4)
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
    for graph in [mixture(), decoder(BlockType::F32), hybrid(), sparse(), check::indexed()] {
        let whole = history(&*cpu(), &graph);
        assert!(Shares::most_moves(&graph) > 0);
        for moves in 1..=Shares::most_moves(&graph) {
            let device = offload(cpu(), &graph, moves);
            assert!(history(&device, &graph) == whole, "{device}");
        }
    }
}

#[test]
fn several_gpus_give_the_bits_of_one_with_or_without_expert_caches() {
    let large = check::mixture(&[BlockType::Q8_0; 7], 8);
    for graph in [decoder(BlockType::F32), hybrid(), sparse(), check::indexed(), large.clone()] {
        let whole = history(&*cpu(), &graph);
        for (count, moves) in [(2, 0), (3, 0), (2, 1), (3, Shares::most_moves(&graph) - 1)] {
            let device = Split::new(&vec![cpu(); count], &cpu(), &graph, moves, Some(u64::MAX), None);
            assert!(history(&device, &graph) == whole, "{device}");
        }
    }
    let cards = Split::new(&[cpu(), cpu()], &cpu(), &large, 0, Some(u64::MAX), None);
    let cached = cards.caching_experts(&large, 10_000, 0).unwrap();
    assert_eq!(cached.to_string().matches("caching").count(), 2, "{cached}");
    assert!(history(&*cached, &large) == history(&*cpu(), &large));
}

#[test]
fn no_gpu_is_given_more_than_its_memory() {
    let graph = check::mixture(&[BlockType::Q8_0; 12], 8);
    let r = &mut check::Random::new(8);
    let empty = StateLayout::empty(&graph, KvType::F16);
    let page_bytes = empty.unit_bytes(UnitKind::Page);
    let mut fitting = 0;
    for _ in 0..200 {
        let gpus = vec![cpu(); 2 + r.below(3)];
        let sizes: Vec<u64> = (0..=gpus.len()).map(|_| 200_000 + r.below(2_000_000) as u64).collect();
        let share = Arc::new(Shares::new(&graph, r.below(5), &sizes));
        let mut split = Split { share, ..Split::new(&gpus, &cpu(), &graph, 0, Some(u64::MAX), None) };
        // Each is told apart by its address.
        split.devices = sizes.iter().map(|_| cpu()).collect();
        let size_of = |device: &dyn Device| {
            sizes[split.devices.iter().position(|own| std::ptr::addr_eq(&**own, device)).unwrap()]
        };
        let buffers = r.below(50_000) as u64;
        let taken = split.weight_bytes(&graph) + split.buffer_bytes(buffers);
        let Some(room) = split.memory_with(size_of).checked_sub(taken) else { continue };
        fitting += 1;
        let layouts =
            split.share.layouts(&StateLayout { pages: (room / page_bytes) as usize, ..empty.clone() });
        for side in split.gpus() {
            assert!(split.held_on(side) + buffers + layouts[side].bytes() <= sizes[side] + 1, "{sizes:?}");
        }
    }
    assert!(fitting > 100, "{fitting}");
}

#[test]
fn experts_leave_first_and_then_layers_with_their_state() {
    let graph = mixture();
    let layout = Trial::layout(&graph, KvType::F32);
    let kept = |moves| {
        let device = offload(Arc::new(hf2q_graph::Interpreter), &graph, moves);
        let state = layout.bytes() - device.state_bytes(&layout);
        (device.share.describe(CPU).unwrap(), (graph.weight_bytes() - device.weight_bytes(&graph)) / 4, state)
    };
    let experts = 3 * 4 * 32 * 64;
    let rest = 2 * 64 * 64 + 64 + 4 * 64;
    let table = 50 * 64;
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

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn two_devices_on_one_adapter_give_the_bits_of_one() {
    let open = || Arc::new(hf2q_gpu::Gpu::open_with(true, hf2q_gpu::GpuOptions::default()).unwrap()) as _;
    let gpus: [Arc<dyn Device>; 2] = [open(), open()];
    let graph = mixture();
    let both = Split::new(&gpus, &cpu(), &graph, 0, Some(u64::MAX), None);
    assert!(both.to_string().ends_with("for 1 layer"), "{both}");
    assert!(history(&both, &graph) == history(&*gpus[0], &graph));
}
