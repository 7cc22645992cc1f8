//! Drops each command buffer of a short session in turn, without telling wgpu's caller, as Metal may.

use hf2q_graph::check::{Random, Trial};
use hf2q_graph::{Device, Draw, Draws, Error, Graph, KvType, Mask, Outcome, PlanLimits, Tap, UnitKind};
use hf2q_quant::BlockType;

use crate::device::adapter::Abilities;
use crate::{Gpu, GpuOptions};

const WIDTH: usize = 32;
/// So wide that the rows of a prompt go through the staging belt, and those of a decode step do not.
const INPUT_WIDTH: usize = 20_000;
const INPUT: Tap = Tap::Named("input");

/// A weight, a KV cache, a recurrent state and a tap.
fn model() -> Graph {
    let r = &mut Random::new(5);
    Graph::build(|g| {
        let x = g
            .input(INPUT_WIDTH)
            .slice(0..WIDTH)
            .conv_silu(&r.matrix(BlockType::F32, [WIDTH, 2]))
            .tapped(INPUT);
        x.attend(g.kv_cache(x, x), Mask::Causal)
            .output_rows()
            .matmul(&r.matrix(BlockType::F32, [WIDTH, WIDTH]))
    })
}

/// Does all that the engine does, and notes whatever would reach a reply or the disk.
fn session(gpu: &Gpu, graph: &Graph, seed: u64, given_out: &mut Vec<Vec<u8>>) -> Result<(), Error> {
    let random = &mut Random::new(seed);
    let state = gpu.state(&Trial::layout(graph, KvType::F16))?;
    let limits = PlanLimits { rows: 16, outputs: 16, ..Trial::LIMITS };
    let mut trial = Trial::with_plan(graph, gpu.plan(graph, &state, limits)?);

    // These have no output, and so are left running.
    for _ in 0..2 {
        let start = trial.next_batch(&[14], |_| false);
        trial.plan().run(&start)?;
    }
    let prompt = trial.next_batch(&[14, 1 + random.below(2)], |_| true);
    given_out.push(bytemuck::cast_slice(trial.plan().run(&prompt)?).to_vec());
    given_out.push(bytemuck::cast_slice(trial.plan().tap(INPUT)?).to_vec());

    // The first sequence's state goes to the disk and back, by way of a unit that nothing else uses.
    let segment = &prompt.segments()[0];
    for (kind, unit, spare) in
        [(UnitKind::Page, prompt.pages_of(segment)[0], 3), (UnitKind::Recurrent, segment.slots.to, 7)]
    {
        let saved = state.save(kind, unit)?;
        given_out.push(saved.clone());
        state.load(kind, unit, &vec![0; saved.len()])?;
        state.load(kind, spare, &saved)?;
        state.copy(kind, spare, unit)?;
    }

    // The second step of one shape was encoded ahead. A row without a draw needs a second readback.
    for _ in 0..3 {
        let batch = trial.next_batch(&[1, 1], |_| true);
        let draw = Draw { temperature: 1.0, key: random.below(1 << 30) as u32, ..Draw::GREEDY };
        let draws = Draws { rows: &[Some(draw), None], vocabulary: WIDTH, banned: &[], ends: &[] };
        for outcome in trial.plan().run_drawing(&batch, draws)? {
            given_out.push(match outcome {
                Outcome::Token(token) => token.to_le_bytes().to_vec(),
                Outcome::Logits(logits) => bytemuck::cast_slice(logits).to_vec(),
            });
        }
    }
    given_out.push(state.save(UnitKind::Page, prompt.pages_of(segment)[0])?);
    Ok(())
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn dropping_any_one_command_buffer_loses_the_device_before_a_wrong_byte_is_given_out() {
    let opened = Gpu::open_with(true, GpuOptions::default()).unwrap();
    // A step then has several submissions, and the state grows.
    let waiting = Abilities { submission_work: 3000, first_state_bytes: 0, ..opened.abilities };
    let gpu = opened.with(Abilities { unwaited_rows: 14, ..waiting });
    let queue = &gpu.context.queue;
    let graph = model();
    for seed in [1, 2] {
        let [waited, right] = [&opened.with(waiting), &gpu].map(|gpu| {
            queue.restart_dropping(None);
            let mut given_out = Vec::new();
            session(gpu, &graph, seed, &mut given_out).unwrap();
            given_out
        });
        assert!(right == waited, "leaving a step running changes a result");
        let command_buffers = queue.command_buffers();
        assert!(command_buffers > 50, "{command_buffers} command buffers");

        for dropped in 0..command_buffers {
            queue.restart_dropping(Some(dropped));
            let mut given_out = Vec::new();
            let result = session(&gpu, &graph, seed, &mut given_out);
            let why = format!("seed {seed}, without command buffer {dropped} of {command_buffers}");
            assert!(right.starts_with(&given_out), "{why}: a wrong result");
            assert!(matches!(result, Err(Error::Failed(_))) && gpu.is_lost(), "{why}: {result:?}");
        }
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn a_state_is_not_saved_after_another_plans_work_was_lost() {
    let gpu = Gpu::open_with(true, GpuOptions::default()).unwrap();
    let state = gpu.state(&Trial::layout(&model(), KvType::F16)).unwrap();
    state.save(UnitKind::Page, 0).unwrap();

    let queue = &gpu.context.queue;
    queue.restart_dropping(Some(0));
    queue.submit_pass(queue.encode_pass(|_| ()));
    for _ in 0..2 {
        assert!(matches!(state.save(UnitKind::Page, 0), Err(Error::Failed(_))));
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn receipts_hold_while_threads_share_a_device_and_the_ring_goes_round() {
    let gpu = Gpu::open_with(true, GpuOptions::default()).unwrap();
    let layout = Trial::layout(&model(), KvType::F16);
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                let state = gpu.state(&layout).unwrap();
                for round in 0..150 {
                    let bytes = vec![round; layout.unit_bytes(UnitKind::Recurrent) as usize];
                    state.load(UnitKind::Recurrent, 1, &bytes).unwrap();
                    assert_eq!(state.save(UnitKind::Recurrent, 1).unwrap(), bytes);
                }
            });
        }
    });
}
