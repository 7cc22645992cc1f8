//! Holds each set of kernels to the interpreter and to the rules of exactness.
//!
//! A software renderer takes about a second to compile a kernel, so the tests outside `thorough` share
//! theirs, and take each line of each template through a few of them.

mod fusion;
mod operations;
mod thorough;
mod types;

use std::thread;

use hf2q_gpu::{Gpu, GpuOptions};
use hf2q_graph::check::{self, Case, Random, Trial};
use hf2q_graph::{
    Activation, Compressed, Device, Error, Graph, KvCacheShape, KvType, Mask, Routing, StateLayout, Tap,
    Weight,
};
use hf2q_quant::BlockType;

fn open(options: GpuOptions) -> Gpu {
    Gpu::open_with(true, options).unwrap_or_else(|error| panic!("{error}"))
}

fn best() -> GpuOptions {
    GpuOptions::default()
}

fn as_on_metal() -> GpuOptions {
    GpuOptions { int8_dots: false, packed_tiles: false, ..best() }
}

fn plain() -> GpuOptions {
    GpuOptions { int8_dots: false, matrices: false, ..best() }
}

fn assert_passes(options: GpuOptions, cases: impl IntoIterator<Item = Case>) {
    let cases: Vec<Case> = cases.into_iter().collect();
    assert!(!cases.is_empty());
    // Most of the time goes into compiling kernels, which devices do side by side.
    let threads = thread::available_parallelism().map_or(1, usize::from).min(8).min(cases.len());
    let faults_from = |first| -> Vec<String> {
        let gpu = open(options);
        let own = cases[first..].iter().step_by(threads);
        own.filter_map(|case| check::against_interpreter(&gpu, case).err()).collect()
    };
    let faults: Vec<String> = thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|first| scope.spawn(move || faults_from(first))).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    });
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

fn cases_named(names: &[&str]) -> Vec<Case> {
    let cases: Vec<Case> =
        check::operation_cases().into_iter().filter(|case| names.contains(&&*case.name)).collect();
    assert_eq!(cases.len(), names.len(), "a name is not a case's");
    cases
}

fn case(name: &str, tolerance: f64, graph: Graph) -> Case {
    // Steps of a few rows have kernels of their own, which the whole decoders run.
    let steps = vec![vec![1], vec![40, 1, 26], vec![0, 0, 1]];
    Case { name: name.to_owned(), graph, kv_type: KvType::F16, steps, tolerance }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn whole_decoders_match_the_interpreter() {
    assert_passes(best(), cases_named(&["decoder, q4_k", "hybrid decoder", "sparse decoder"]));
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn the_lesser_kernels_match_the_interpreter() {
    let r = &mut Random::new(5);
    let graph = Graph::build(|g| {
        let x = g.input(256).rms_norm(&r.vector(256), 1e-5).matmul(&r.matrix(BlockType::Q6K, [32, 256]));
        x.attend(g.kv_cache(x, x), Mask::Window(20))
    });
    for options in [as_on_metal(), plain()] {
        assert_passes(
            options,
            [Case {
                steps: vec![vec![1], vec![3], vec![20], vec![40, 1, 26]],
                ..case("a matmul and attention", 2e-5, graph.clone())
            }],
        );
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn the_gpu_keeps_the_contract_of_a_device() {
    check::contract(&open(best())).unwrap();
}

fn assert_narrow_steps_are_exact(options: GpuOptions, name: &str) {
    let gpu = open(options);
    let case = cases_named(&[name]).remove(0);
    let run = |steps: &[Vec<usize>]| -> Vec<Vec<u32>> {
        // One prompt ends just before a page's edge, so that later rows differ in their spans.
        let steps = [&[vec![57, 2]], steps].concat();
        let outputs = Trial::new(&gpu, &case.graph, case.kv_type).unwrap().run(&steps).unwrap();
        outputs.iter().map(|rows| rows.iter().map(|value| value.to_bits()).collect()).collect()
    };
    let alone = run(&[vec![vec![1]; 18], vec![vec![0, 1]; 16], vec![vec![0, 0, 1]; 3]].concat());
    assert!(alone == run(&[vec![16], vec![2, 11, 3], vec![0, 5]]), "{name} in long runs on {gpu}");
    assert!(alone == run(&[vec![3, 4, 1], vec![7, 7, 2], vec![8, 5]]), "{name} in mixed steps on {gpu}");
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn narrow_steps_have_the_bits_of_one_row_and_wide_steps_repeat() {
    // The decoders that other tests run, so that a driver finds their kernels in its cache.
    for name in ["decoder, q4_k", "hybrid decoder", "sparse decoder"] {
        assert_narrow_steps_are_exact(best(), name);
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn taps_and_limits_change_no_bit_of_a_narrow_step() {
    let r = &mut Random::new(5);
    // Each tap keeps a value that would be fused away: a norm before its matmul, and a matmul before a sum.
    let graph = Graph::build(|g| {
        let x = g.input(256);
        let h = x.rms_norm(&r.vector(256), 1e-5).tapped(Tap::Named("norm"));
        let matmul = h.matmul(&r.matrix(BlockType::Q4K, [256, 256])).tapped(Tap::Named("matmul"));
        x + (matmul * 0.3).tapped(Tap::Named("scaled"))
    });
    let gpu = open(best());
    let run = |graph: &Graph, rows| {
        let limits = hf2q_graph::PlanLimits { rows, outputs: rows, ..Trial::LIMITS };
        let plan = gpu.plan(graph, &gpu.state(&Trial::layout(graph, KvType::F16)).unwrap(), limits);
        let mut trial = Trial::with_plan(graph, plan.unwrap());
        (trial.run(&[vec![3], vec![4]]).unwrap(), trial)
    };
    let (tapped, mut trial) = run(&graph, 16);
    assert!(tapped == run(&graph.with_taps(&[]), 4).0);

    // The first reading fetches the taps, and the next step brings them along.
    for rows in [2, 3] {
        let batch = trial.next_batch(&[rows], |_| true);
        let output = trial.plan().run(&batch).unwrap().to_vec();
        let inputs = (0..rows).flat_map(|row| batch.ready(row).unwrap());
        let scaled = trial.plan().tap(Tap::Named("scaled")).unwrap();
        assert!(inputs.zip(scaled).map(|(x, scaled)| x + scaled).eq(output));
    }
    let batch = trial.next_batch(&[2], |_| true);
    let times = trial.plan().profile(&batch).unwrap();
    assert!(
        times.iter().any(|(name, time)| name == "matvec 256 q4_k, from 256" && !time.is_zero()),
        "{times:?}"
    );
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn kernels_in_slices_match_the_interpreter_on_heads_that_are_no_whole_matrices() {
    let r = &mut Random::new(5);
    let graph = Graph::build(|g| {
        let x = g.input(144);
        x.matmul(&r.matrix(BlockType::F16, [144, 144]))
            .heads(2)
            .attend(g.kv_cache(x.heads(2), x.heads(2)), Mask::Whole)
    });
    let steps = vec![vec![20], vec![0, 70]];
    assert_passes(
        GpuOptions { submission_work: 100_000, ..best() },
        [Case { steps, ..case("heads of 72", 2e-6, graph) }],
    );
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn matrices_larger_than_a_binding_are_split() {
    let r = &mut Random::new(5);
    let graph = Graph::build(|g| {
        let input = g.input(1024);
        let x = input.rms_norm(&r.vector(1024), 1e-5);
        let mut matmul = |ty| x.matmul(&r.matrix(ty, [600, 1024]));
        let gated = matmul(BlockType::Q8_0).gate(Activation::Silu, matmul(BlockType::Q8_0));
        // A piece ends inside the third expert.
        let route = input.slice(0..5).route(Routing::top(2));
        let experts = x.routed_matmul(route, &r.matrix(BlockType::Q8_0, [5 * 112, 1024]));
        gated.matmul(&r.matrix(BlockType::F16, [300, 600])).concat(experts)
    });
    let options = GpuOptions { binding_bytes: 400_000, ..best() };
    let limits = hf2q_graph::PlanLimits { rows: 80, outputs: 80, ..Trial::LIMITS };
    let run = |device: &dyn Device| {
        let plan = device.plan(&graph, &device.state(&Trial::layout(&graph, KvType::F16)).unwrap(), limits);
        Trial::with_plan(&graph, plan.unwrap()).run(&[vec![1], vec![5], vec![70]]).unwrap().concat()
    };
    let split = run(&open(options));
    let whole = run(&open(best()));
    assert!(split == whole, "splitting changes no sum");
    assert!(check::nmse(&whole, &run(&hf2q_graph::Interpreter)) < 6e-4);
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn activations_beyond_f16_do_not_overflow() {
    let r = &mut Random::new(5);
    let huge = Weight::encode("huge", BlockType::F32, [1, 256], &r.values(256, 3e5));
    let cases = [(BlockType::Q4K, 1.5e-4), (BlockType::F16, 2e-6)].map(|(ty, tolerance)| {
        let graph = Graph::build(|g| g.input(256).bias(Some(&huge)).matmul(&r.matrix(ty, [64, 256])));
        case("huge inputs", tolerance, graph)
    });
    assert_passes(best(), cases);
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn attention_over_more_pages_than_spans_matches_the_interpreter() {
    let graph = Graph::build(|g| {
        let x = g.input(16);
        x.attend(g.kv_cache(x, x), Mask::Causal).output_rows()
    });
    let pages: Vec<u32> = (0..35).rev().collect();
    let layout = StateLayout { pages: pages.len(), ..Trial::layout(&graph, KvType::F16) };
    let run = |device: &dyn Device| {
        let mut plan = device.plan(&graph, &device.state(&layout).unwrap(), Trial::LIMITS).unwrap();
        let mut random = Random::new(5);
        let mut first = 0;
        let mut outputs = Vec::new();
        for rows in [310; 7].into_iter().chain([1, 9]) {
            let mut batch = hf2q_graph::Batch::default();
            batch.begin_sequence(first, &pages);
            for row in 0..rows {
                batch.push_ready(&random.values(16, 1.0), 0, row + 9 >= rows);
            }
            outputs.extend_from_slice(plan.run(&batch).unwrap());
            first += rows;
        }
        outputs
    };
    let error = check::nmse(&run(&open(best())), &run(&hf2q_graph::Interpreter));
    assert!(error < 2e-6, "NMSE {error:e}");
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn scores_that_keep_rising_or_falling_past_f16_match_the_interpreter() {
    // Five query heads decode on matrices, in more spans than 32 and than 128 blocks.
    let graph = Graph::build(|g| {
        let x = g.input(112);
        let cache = g.kv_cache(x.slice(80..96), x.slice(96..112));
        x.slice(0..80).heads(5).attend_scaled(cache, Mask::Causal, 1.0).output_rows()
    });
    let pages: Vec<u32> = (0..70).collect();
    let layout = StateLayout { pages: pages.len(), ..Trial::layout(&graph, KvType::F16) };
    // What each head's score gains with each position.
    let slopes = [1.0, -1.0, 0.125, 1.0 / 64.0, 0.0];
    let run = |device: &dyn Device| {
        let graph = graph.with_taps(&[]);
        let mut plan = device.plan(&graph, &device.state(&layout).unwrap(), Trial::LIMITS).unwrap();
        let mut random = Random::new(5);
        let mut first = 0;
        let mut outputs = Vec::new();
        for rows in [300, 1, 300].into_iter().chain([310; 12]).chain([1]) {
            let mut batch = hf2q_graph::Batch::default();
            batch.begin_sequence(first, &pages);
            for row in 0..rows {
                let mut values = vec![0.0; 96];
                for head in 0..5 {
                    values[16 * head] = slopes[head] * std::f32::consts::LN_2;
                }
                values[80] = (first + row) as f32;
                values.extend(random.values(16, 1.0));
                batch.push_ready(&values, 0, rows < 310);
            }
            outputs.extend_from_slice(plan.run(&batch).unwrap());
            first += rows;
        }
        outputs
    };
    let error = check::nmse(&run(&open(best())), &run(&hf2q_graph::Interpreter));
    assert!(error < 2e-6, "NMSE {error:e}");
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn a_state_that_grows_between_steps_changes_no_bit() {
    let r = &mut Random::new(5);
    let graph = Graph::build(|g| {
        let x = g.input(16).conv_silu(&r.matrix(BlockType::F32, [16, 2]));
        let x = x.attend(g.kv_cache(x, x), Mask::Causal);
        x.attend(g.kv_cache(x, x), Mask::Window(20))
    });
    // Each later sequence names higher units of every kind, while the earlier ones have some in use.
    let steps = [vec![70], vec![1], vec![0, 1], vec![1], vec![1, 1, 3], vec![1, 1, 1, 1], vec![60, 1]];
    let run = |first_state_bytes| {
        let gpu = open(GpuOptions { first_state_bytes, ..best() });
        Trial::new(&gpu, &graph, KvType::F16).unwrap().run(&steps).unwrap()
    };
    assert!(run(0) == run(u64::MAX));
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn the_contract_holds_for_a_state_that_starts_empty() {
    check::contract(&open(GpuOptions { first_state_bytes: 0, ..best() })).unwrap();
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn a_kv_cache_larger_than_a_binding_is_split_and_changes_no_bit() {
    let r = &mut Random::new(5);
    let attention = |heads: usize, mask| {
        Graph::build(|g| {
            let x = g.input(96);
            x.slice(0..64)
                .repeat(heads)
                .heads(heads)
                .attend(g.kv_cache(x.slice(32..96), x.slice(16..80)), mask)
                .slice(0..8)
        })
    };
    let latent = Graph::build(|g| {
        let x = g.input(96);
        let recent = g.latent_cache(x.slice(0..64), 1);
        let blocks = g.latent_cache(x.slice(32..96), 2);
        let chosen = x.slice(0..64).select(x.slice(0..1), blocks, 12);
        x.slice(16..80).attend_latent(recent, 60, Compressed::Chosen(blocks, chosen), &r.vector(1))
    });
    let cases = [
        ("f16", attention(1, Mask::Causal), KvType::F16),
        ("f32 in a window", attention(1, Mask::Window(100)), KvType::F32),
        ("q8, decoded on matrices", attention(5, Mask::Causal), KvType::Q8),
        ("a latent cache", latent, KvType::F16),
    ];
    for (why, graph, kv_type) in cases {
        let binding_bytes = 3_000_000;
        let each = (binding_bytes / (64 * kv_type.head_bytes(64) as u64)) as u32;
        // The sequence's pages lie on both sides of each edge between three pieces.
        let pages = [each - 1, each, 0, 2 * each, 2 * each - 1];
        let count = 2 * each as usize + 1;
        let layout = StateLayout { pages: count, window_pages: count, ..Trial::layout(&graph, kv_type) };
        let run = |options| {
            let gpu = open(GpuOptions { first_state_bytes: 0, ..options });
            let state = gpu.state(&layout).unwrap();
            let mut plan = gpu.plan(&graph, &state, Trial::LIMITS).unwrap();
            let mut random = Random::new(5);
            let mut outputs = Vec::new();
            let mut step = |rows: std::ops::Range<usize>| {
                let pages = &pages[..rows.end.div_ceil(64)];
                let mut batch = hf2q_graph::Batch::default();
                let block_table =
                    hf2q_graph::BlockTable { pages, window_pages: pages, slots: Default::default() };
                batch.begin_with_block_table(rows.start, block_table);
                for _ in rows {
                    batch.push_ready(&random.values(96, 1.0), 0, true);
                }
                outputs.extend_from_slice(plan.run(&batch).unwrap());
            };
            for rows in [0..100, 100..200, 200..201, 201..300] {
                step(rows);
            }
            // A page of the last piece goes to the first, and comes back.
            let kind = layout.kv_caches[0].unit_kind();
            let saved = state.save(kind, pages[3]).unwrap();
            state.copy(kind, pages[3], 1).unwrap();
            state.load(kind, pages[3], &vec![0; saved.len()]).unwrap();
            state.copy(kind, 1, pages[3]).unwrap();
            step(300..301);
            (outputs, saved)
        };
        assert!(run(GpuOptions { binding_bytes, ..best() }) == run(best()), "{why}");
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn what_does_not_fit_is_an_error() {
    let gpu = open(GpuOptions { binding_bytes: 1 << 20, ..best() });
    assert!(gpu.memory() >= 1 << 28);
    let kv_caches = vec![KvCacheShape::new(2, 64, 128)];
    let most = gpu.max_context_pages(&kv_caches, KvType::F16);
    assert_eq!([gpu.max_pages(&kv_caches, KvType::F16), most], [32, 128]);
    let empty = StateLayout::empty(&Graph::build(|g| g.input(1)), KvType::F16);
    let state = |pages| gpu.state(&StateLayout { kv_caches: kv_caches.clone(), pages, ..empty.clone() });
    assert!(state(most).is_ok());
    assert!(matches!(state(most + 1), Err(Error::OutOfMemory { .. })));
    assert!(matches!(state(usize::MAX), Err(Error::OutOfMemory { .. })));

    let odd_heads = Graph::build(|g| {
        let x = g.input(6);
        x.attend(g.kv_cache(x, x), Mask::Causal)
    });
    assert!(matches!(Trial::new(&gpu, &odd_heads, KvType::F32), Err(Error::Unsupported(_))));
    let foreign = open(best()).state(&Trial::layout(&odd_heads, KvType::F32)).unwrap();
    assert!(matches!(gpu.plan(&odd_heads, &foreign, Trial::LIMITS), Err(Error::ForeignState)));
}
