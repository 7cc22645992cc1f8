use hf2q_graph::check::{self, Trial};
use hf2q_graph::{
    Access, Batch, Buffers, Device, Error, Graph, Interpreter, KvType, Mask, Op, Pairs, Rope, Rows, Tap,
};
use hf2q_graph::{BlockTable, PlanLimits, RecurrentSlots, ValueId, Weight};
use hf2q_quant::BlockType;

fn run_rows(graph: &Graph, rows: &[&[f32]]) -> Vec<f32> {
    let mut batch = Batch::default();
    batch.begin_with_block_table(
        0,
        BlockTable { pages: &[0], window_pages: &[0], slots: RecurrentSlots { from: 0, to: 1 } },
    );
    for (position, row) in rows.iter().enumerate() {
        batch.push_ready(row, position as u32, true);
    }
    Trial::new(&Interpreter, graph, KvType::F32).unwrap().plan().run(&batch).unwrap().to_vec()
}

#[test]
fn the_interpreter_gives_values_worked_out_from_the_formulas() {
    let weight = |shape, values: &[f32]| Weight::encode("w", BlockType::F32, shape, values);
    let quarter_turn =
        |pairs| Rope { frequencies: vec![std::f32::consts::FRAC_PI_2, 0.0], ..Rope::new(pairs, 4, 1.0) };
    let attention = |mask| {
        Graph::build(|g| {
            let x = g.input(1);
            x.attend(g.kv_cache(x, x), mask)
        })
    };
    let e = std::f32::consts::E;
    let rows: &[&[f32]] = &[&[1.0, 2.0, 3.0, 4.0], &[1.0, 2.0, 3.0, 4.0]];
    let cases: [(_, &[&[f32]], _); _] = [
        (
            Graph::build(|g| g.input(2).matmul(&weight([2, 2], &[1.0, 2.0, 3.0, 4.0]))),
            &[&[5.0, 6.0]],
            vec![17.0, 39.0],
        ),
        (
            Graph::build(|g| g.input(2).rms_norm(&weight([1, 2], &[1.0, 2.0]), 0.0)),
            &[&[1.0, 7.0]],
            vec![0.2, 2.8],
        ),
        (
            Graph::build(|g| g.input(4).rope(&quarter_turn(Pairs::Adjacent))),
            rows,
            vec![1., 2., 3., 4., -2., 1., 3., 4.],
        ),
        (
            Graph::build(|g| g.input(4).rope(&quarter_turn(Pairs::Halves))),
            rows,
            vec![1., 2., 3., 4., -3., 2., 1., 4.],
        ),
        (attention(Mask::Causal), &[&[2.0], &[1.0]], vec![2.0, (2.0 * e + 1.0) / (e + 1.0)]),
        (attention(Mask::Window(1)), &[&[2.0], &[1.0]], vec![2.0, 1.0]),
    ];
    for (graph, rows, want) in cases {
        let got = run_rows(&graph, rows);
        assert!(check::nmse(&got, &want) < 1e-12, "{got:?} is not {want:?}");
    }
}

#[test]
fn the_interpreter_keeps_the_contract() {
    check::contract(&Interpreter).unwrap();
}

#[test]
fn work_after_the_last_attention_is_done_for_output_rows_unless_it_is_tapped() {
    let output_matmuls = |taps: &[Tap]| {
        let graph = check::decoder(BlockType::F32).with_taps(taps);
        graph
            .nodes()
            .iter()
            .filter(|node| matches!(node.op, Op::Matmul { .. }) && node.rows == Rows::Output)
            .count()
    };
    assert_eq!(output_matmuls(&[]), 5);
    assert_eq!(output_matmuls(&[Tap::Block(2)]), 1);
}

#[test]
fn values_that_are_alive_together_never_share_a_buffer() {
    let graph = check::decoder(BlockType::F32).with_taps(&[Tap::Block(0)]);
    let access = |(index, node): (usize, &hf2q_graph::Node)| Access {
        reads: node.op.inputs(),
        writes: vec![ValueId(index)],
    };
    let tasks: Vec<Access> = graph.nodes().iter().enumerate().map(access).collect();
    let buffers = Buffers::assign(&graph, Trial::LIMITS, &tasks);
    assert!(buffers.lengths.len() < tasks.len() / 3);

    let mut holders = vec![None; buffers.lengths.len()];
    for task in &tasks {
        holders[buffers.home(task.writes[0])] = Some(task.writes[0]);
        assert!(task.reads.iter().all(|&id| holders[buffers.home(id)] == Some(id)));
    }
    assert!(graph.kept().into_iter().all(|id| holders[buffers.home(id)] == Some(id)));
}

#[test]
fn a_bad_batch_is_refused_before_it_runs() {
    let graph = check::decoder(BlockType::F32);
    let state = Interpreter.state(&Trial::layout(&graph, KvType::F16)).unwrap();
    let mut plan =
        Interpreter.plan(&graph, &state, PlanLimits { rows: 2, outputs: 1, sequences: 1 }).unwrap();
    let mut refusal = |first_index, pages: &[u32], tokens: &[u32], output| {
        let mut batch = Batch::default();
        batch.begin_with_block_table(
            first_index,
            BlockTable { pages, window_pages: &[0], slots: RecurrentSlots::default() },
        );
        for &token in tokens.iter() {
            batch.push_token(token, 0, output);
        }
        plan.run(&batch).unwrap_err()
    };
    assert!(matches!(refusal(0, &[0], &[100], true), Error::UnknownToken { token: 100, vocabulary: 100 }));
    assert!(matches!(refusal(0, &[0], &[1, 2, 3], false), Error::TooMany { what: "rows", .. }));
    assert!(matches!(refusal(0, &[0], &[1, 2], true), Error::TooMany { what: "output rows", .. }));
    assert!(matches!(refusal(0, &[40], &[1], true), Error::BadBatch(_)));
    assert!(matches!(refusal(63, &[0], &[1, 2], false), Error::BadBatch(_)));
    assert!(matches!(refusal(0, &[0], &[], false), Error::BadBatch(_)));
}

#[test]
fn the_interpreter_gives_a_row_the_same_bits_however_its_sequence_is_cut() {
    for graph in [check::hybrid(), check::sparse(), check::indexed()] {
        let run =
            |steps: &[Vec<usize>]| Trial::new(&Interpreter, &graph, KvType::F32).unwrap().run(steps).unwrap();
        let whole = run(&[vec![150, 9]]);
        assert!(whole.concat().iter().all(|x| x.is_finite()));
        assert_eq!(whole, run(&[vec![1, 2], vec![2], vec![63, 7], vec![1], vec![83]]));
    }
}

#[test]
fn a_kv_cache_has_a_window_only_if_all_its_readers_do() {
    let window = |masks: [Mask; 2]| {
        let graph = Graph::build(|g| {
            let x = g.input(1);
            let cache = g.kv_cache(x, x);
            x.attend(cache, masks[0]) + x.attend(cache, masks[1])
        });
        graph.kv_caches()[0].window
    };
    assert_eq!(window([Mask::Window(5), Mask::Window(9)]), Some(9));
    assert_eq!(window([Mask::Window(5), Mask::Causal]), None);
}

#[test]
fn what_a_weight_multiplies_can_be_read_for_every_row() {
    let (graph, inputs) = check::hybrid().with_matmul_inputs(|weight| weight.rows() == 40 * 64);
    let mut trial = Trial::new(&Interpreter, &graph, KvType::F32).unwrap();
    let batch = trial.next_batch(&[5], |_| false);
    trial.plan().run(&batch).unwrap();
    assert_eq!(inputs.len(), 2);
    for input in inputs {
        assert_eq!(trial.plan().tap(input.input).unwrap().len(), 5 * 4 * 32);
        assert_eq!(trial.plan().tap(input.route.unwrap()).unwrap().len(), 5 * 2 * 4);
    }
}

#[test]
fn every_case_runs_and_has_a_result_worth_comparing() {
    for case in check::operation_cases() {
        let mut trial = Trial::new(&Interpreter, &case.graph, case.kv_type).unwrap();
        let results = trial.run(&case.steps).unwrap().concat();
        assert!(results.iter().all(|x| x.is_finite()) && results.iter().any(|&x| x != 0.0), "{}", case.name);
    }
}
