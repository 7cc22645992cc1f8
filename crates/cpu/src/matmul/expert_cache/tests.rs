use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use hf2q_graph::check::{self, Random, Trial};
use hf2q_graph::{Device, Error, Graph, KvType, Routing, Weight, WeightBytes};
use hf2q_quant::BlockType::{F16, Q4_0, Q8_0};

use crate::Cpu;

#[test]
fn any_cache_and_any_steps_give_the_bits_of_a_model_in_memory() {
    let graph = check::mixture(&[Q8_0, Q4_0, F16, Q8_0, Q4_0, Q8_0], 12);
    let r = &mut Random::new(2);
    for threads in [1, 3, 1, 3, 2, 2] {
        let step = |_| vec![1 + r.below(3).pow(5), r.below(3)];
        let steps: Vec<Vec<usize>> = (0..9).map(step).collect();
        check::same_with_cache(&Cpu::new(None, Some(threads)), &graph, r.below(200_000) as u64, &steps)
            .unwrap();
    }
}

#[derive(Default)]
struct Disk {
    is_failing: AtomicBool,
    bytes_read: AtomicUsize,
}

struct OnDisk(Vec<u8>, Arc<Disk>);

impl WeightBytes for OnDisk {
    fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn read(&self, range: Range<usize>, target: &mut [u8]) -> io::Result<()> {
        if self.1.is_failing.load(Ordering::Relaxed) {
            return Err(io::Error::other("a bad sector"));
        }
        self.1.bytes_read.fetch_add(range.len(), Ordering::Relaxed);
        target.copy_from_slice(&self.0[range]);
        Ok(())
    }
}

#[test]
fn only_chosen_experts_are_read_and_a_failed_read_spoils_no_later_step() {
    // An expert's rows do not fill its last panel.
    const SHAPE: [usize; 2] = [8 * 40, 64];
    let disk = Arc::new(Disk::default());
    let r = &mut Random::new(4);
    let graph = Graph::build(|g| {
        let x = g.input(64);
        let layers = [0, 1, 2].map(|_| {
            let route = x.matmul(&r.matrix(F16, [8, 64])).route(Routing::top(2));
            let bytes = OnDisk(r.matrix(Q8_0, SHAPE).bytes().to_vec(), disk.clone());
            x.routed_matmul(route, &Weight::new("experts", Q8_0, SHAPE, bytes)).combine(route)
        });
        layers[0] + layers[1] + layers[2]
    });
    let cpu = Cpu::new(None, Some(2));
    let cached = cpu.caching_experts(&graph, 0, 0).unwrap();
    let [mut whole, mut streamed] =
        [&cpu, &*cached].map(|device| Trial::new(device, &graph, KvType::F16).unwrap());
    for (rows, fails) in [(1, false), (40, true), (3, true), (1, false)] {
        let batch = whole.next_batch(&[rows], |_| true);
        if fails {
            disk.is_failing.store(true, Ordering::Relaxed);
            let error = streamed.plan().run(&batch).unwrap_err();
            assert!(matches!(error, Error::Unreadable { .. }) && error.to_string().contains("a bad sector"));
            disk.is_failing.store(false, Ordering::Relaxed);
        }
        disk.bytes_read.store(0, Ordering::Relaxed);
        assert!(streamed.plan().run(&batch).unwrap() == whole.plan().run(&batch).unwrap());
        assert!(disk.bytes_read.load(Ordering::Relaxed) <= 3 * 2 * rows * 40 * Q8_0.row_bytes(64));
    }
}
