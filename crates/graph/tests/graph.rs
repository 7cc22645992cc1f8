use hf2q_graph::check::{self, Trial};
use hf2q_graph::{
    Access, Batch, Buffers, Device, Error, Graph, Interpreter, KvType, Mask, Op, Pairs, Rope, Rows, Tap,
};
use hf2q_graph::{PlanLimits, ValueId, Weight};
use hf2q_quant::BlockType;

fn run_rows(graph: &Graph, rows: &[&[f32]]) -> Vec<f32> {
    let mut batch = Batch::default();
    batch.begin_sequence(0, &[0]);
    for (position, row) in rows.iter().enumerate() {
        batch.push_ready(row, position as u32, true);
    }
    Trial::new(&Interpreter, graph, KvType::F32).unwrap().plan().run(&batch).unwrap().to_vec()
}

#[test]
fn the_interpreter_gives_values_worked_out_from_the_formulas() {
    let weight = |shape, values: &[f32]| Weight::encode("w", BlockType::F32, shape, values);
    let quarter_turn = |pairs| Rope { pairs, frequencies: vec![std::f32::consts::FRAC_PI_2, 0.0], gain: 1.0 };
    let attention = |mask| {
        Graph::build(|g| {
            let x = g.input(1);
            x.attend(g.log(x, x), mask)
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
fn a_range_of_layers_holds_only_its_own_weights_and_logs() {
    let graph = check::decoder(BlockType::F32);
    let middle = graph.layers(1..2).unwrap();
    assert_eq!((middle.logs().len(), middle.weights().count()), (1, 10));
    assert!(graph.layers(1..1).is_none() && graph.layers(2..4).is_none());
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
        batch.begin_sequence(first_index, pages);
        tokens.iter().for_each(|&token| batch.push_token(token, 0, output));
        plan.run(&batch).unwrap_err()
    };
    assert!(matches!(refusal(0, &[0], &[100], true), Error::UnknownToken { token: 100, vocabulary: 100 }));
    assert!(matches!(refusal(0, &[0], &[1, 2, 3], false), Error::TooMany { what: "rows", .. }));
    assert!(matches!(refusal(0, &[0], &[1, 2], true), Error::TooMany { what: "output rows", .. }));
    assert!(matches!(refusal(0, &[40], &[1], true), Error::BadBatch(_)));
    assert!(matches!(refusal(63, &[0], &[1, 2], false), Error::BadBatch(_)));
    assert!(matches!(refusal(0, &[0], &[], false), Error::BadBatch(_)));
}
