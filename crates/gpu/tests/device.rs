//! Holds each set of kernels to the interpreter and to the rules of exactness.

use std::thread;

use hf2q_gpu::{Gpu, Options};
use hf2q_graph::check::{self, Case, Random, Trial};
use hf2q_graph::{
    Activation, Device, Error, Graph, KvType, LogShape, Mask, Pairs, Rope, StateLayout, Weight,
};
use hf2q_quant::BlockType;

fn open(options: Options) -> Gpu {
    Gpu::open_with(true, options).unwrap_or_else(|error| panic!("{error}"))
}

fn best() -> Options {
    Options::default()
}

fn as_on_metal() -> Options {
    Options { int8_dots: false, packed_tiles: false, ..best() }
}

fn plain() -> Options {
    Options { int8_dots: false, matrices: false, ..best() }
}

fn assert_passes(options: Options, cases: impl IntoIterator<Item = Case>) {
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

fn cases_named(names: &[&str]) -> impl Iterator<Item = Case> {
    check::cases().into_iter().filter(|case| names.iter().any(|name| case.name.starts_with(name)))
}

fn case(name: &str, tolerance: f64, graph: Graph) -> Case {
    let steps = vec![vec![1], vec![3, 2], vec![40, 1, 26]];
    Case { name: name.to_owned(), graph, kv_type: KvType::F16, steps, tolerance }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn the_best_kernels_match_the_interpreter() {
    assert_passes(best(), check::cases());
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn the_kernels_for_metal_match_the_interpreter() {
    assert_passes(as_on_metal(), cases_named(&["matmul, long rows, q6_k", "decoder, q4_k"]));
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn the_plain_kernels_match_the_interpreter() {
    assert_passes(plain(), cases_named(&["matmul, ragged tiles", "attention, a window over pages, f16"]));
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn the_contract_holds() {
    check::contract(&open(best())).unwrap();
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn narrow_steps_have_the_bits_of_one_row_and_wide_steps_repeat() {
    // The decoders that other tests run, so that a driver finds their kernels in its cache.
    let variants = [
        (best(), BlockType::Q4K, KvType::F16),
        (best(), BlockType::F32, KvType::F32),
        (as_on_metal(), BlockType::Q4K, KvType::F16),
    ];
    for (options, ty, kv_type) in variants {
        let (gpu, graph) = (open(options), check::decoder(ty).with_taps(&[]));
        let run = |steps: &[Vec<usize>]| -> Vec<Vec<u32>> {
            // One prompt ends just before a page's edge, so that later rows differ in their spans.
            let steps = [&[vec![57, 2]], steps].concat();
            let outputs = Trial::new(&gpu, &graph, kv_type).unwrap().run(&steps).unwrap();
            outputs.iter().map(|rows| rows.iter().map(|value| value.to_bits()).collect()).collect()
        };
        let alone = run(&[vec![vec![1]; 18], vec![vec![0, 1]; 16], vec![vec![0, 0, 1]; 3]].concat());
        assert!(alone == run(&[vec![16], vec![2, 11, 3], vec![0, 5]]), "{ty} in long runs on {gpu}");
        assert!(alone == run(&[vec![3, 4, 1], vec![7, 7, 2], vec![8, 5]]), "{ty} in mixed steps on {gpu}");
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn matrices_larger_than_a_binding_are_split() {
    let r = &mut Random::new(5);
    let graph = Graph::build(|g| {
        let x = g.input(1024).rms_norm(&r.vector(1024), 1e-5);
        let mut product = |ty| x.matmul(&r.matrix(ty, [600, 1024]));
        let gated = product(BlockType::Q8_0).gate(Activation::Silu, product(BlockType::Q8_0));
        (gated + product(BlockType::Q4K)).matmul(&r.matrix(BlockType::F16, [300, 600]))
    });
    let options = Options { binding_bytes: 400_000, ..best() };
    let limits = hf2q_graph::PlanLimits { rows: 80, outputs: 80, ..Trial::LIMITS };
    let run = |device: &dyn Device| {
        let plan = device.plan(&graph, &device.state(&Trial::layout(&graph, KvType::F16)).unwrap(), limits);
        Trial::with_plan(&graph, plan.unwrap()).run(&[vec![1], vec![5], vec![70]]).unwrap().concat()
    };
    let (split, whole) = (run(&open(options)), run(&open(best())));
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
fn heads_with_their_own_norms_and_ropes_match_the_interpreter() {
    let r = &mut Random::new(5);
    let ropes = [Rope::new(Pairs::Halves, 32, 1e4), Rope::new(Pairs::Halves, 16, 1e6)];
    let graph = Graph::build(|g| {
        let x = g.input(64);
        let [q, k, v] = [[4, 32], [2, 32], [2, 48]]
            .map(|[heads, dim]| x.matmul(&r.matrix(BlockType::F32, [heads * dim, 64])).heads(heads));
        let q = q.rms_norm(&r.vector(32), 1e-6).rope(&ropes[0]);
        q.attend(g.log(k.rope(&ropes[1]), v), Mask::Causal)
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
fn attention_over_more_pages_than_spans_matches_the_interpreter() {
    let graph = Graph::build(|g| {
        let x = g.input(16);
        x.attend(g.log(x, x), Mask::Causal).output_rows()
    });
    let pages: Vec<u32> = (0..35).rev().collect();
    let layout = StateLayout { pages: pages.len(), ..Trial::layout(&graph, KvType::F16) };
    let run = |device: &dyn Device| {
        let mut plan = device.plan(&graph, &device.state(&layout).unwrap(), Trial::LIMITS).unwrap();
        let (mut random, mut first, mut outputs) = (Random::new(5), 0, Vec::new());
        for rows in [310; 7].into_iter().chain([1, 9]) {
            let mut batch = hf2q_graph::Batch::default();
            batch.begin_sequence(first, &pages);
            (0..rows).for_each(|row| batch.push_ready(&random.values(16, 1.0), 0, row + 9 >= rows));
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
fn what_does_not_fit_is_an_error() {
    let gpu = open(Options { binding_bytes: 1 << 20, ..best() });
    assert!(gpu.memory() >= 1 << 28);
    let logs = vec![LogShape { heads: 2, key_dim: 64, value_dim: 128 }];
    let most = gpu.max_pages(&logs, KvType::F16);
    let state = |pages| gpu.state(&StateLayout { logs: logs.clone(), kv_type: KvType::F16, pages });
    assert!(state(most).is_ok());
    assert!(matches!(state(most + 1), Err(Error::OutOfMemory { .. })));
    assert!(matches!(state(usize::MAX), Err(Error::OutOfMemory { .. })));

    let odd_heads = Graph::build(|g| {
        let x = g.input(6);
        x.attend(g.log(x, x), Mask::Causal)
    });
    assert!(matches!(Trial::new(&gpu, &odd_heads, KvType::F32), Err(Error::Unsupported(_))));
    let foreign = open(best()).state(&Trial::layout(&odd_heads, KvType::F32)).unwrap();
    assert!(matches!(gpu.plan(&odd_heads, &foreign, Trial::LIMITS), Err(Error::ForeignState)));
}
