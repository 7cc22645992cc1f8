#![expect(unsafe_code, reason = "an allocator that counts")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use hf2q_cpu::Cpu;
use hf2q_graph::KvType;
use hf2q_graph::check::Trial;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: each call is passed on to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn a_step_allocates_nothing() {
    for (name, graph) in crate::exactness::graphs() {
        let mut trial = Trial::new(&Cpu::new(None, Some(1)), &graph, KvType::F16).unwrap();
        for step in [vec![1], vec![Trial::LIMITS.rows - 3, 1, 1, 1]] {
            let batch = trial.next_batch(&step, |_| true);
            let before = ALLOCATIONS.get();
            trial.plan().run(&batch).unwrap();
            assert_eq!(ALLOCATIONS.get(), before, "{name}, in a step of {step:?}");
        }
    }
}
