//! What the engine relies on beyond arithmetic: taps, output rows, shared state and sampling.

use hf2q_quant::BlockType;

use super::{Random, Trial, decoder, hybrid, nmse, sparse};
use crate::{
    Batch, Device, Draw, Draws, Error, Graph, Interpreter, KvType, Mask, Outcome, UnitKind, first_maximum,
};

type Clause = fn(&dyn Device) -> Result<[Vec<f32>; 2], Error>;

/// Checks each clause, in f32.
pub fn contract(device: &dyn Device) -> Result<(), String> {
    let clauses: [(&str, Clause); _] = [
        ("taps hold the interpreter's values", taps),
        ("some output rows are those of all", some_outputs),
        ("a graph reads another's state", shared_state),
        ("a step with recurrent states can be run again", repeated_step),
        ("state that is saved, copied and loaded goes on as before", moved_state),
        ("greedy choice takes the first maximum", greedy_choice),
    ];
    for (name, clause) in clauses {
        let [got, want] = clause(device).map_err(|error| format!("{name}, on {device}: {error}"))?;
        let error = nmse(&got, &want);
        if want.is_empty() || error.is_nan() || error > 1e-9 {
            return Err(format!("{name}, on {device}: NMSE {error:e} over {} values", want.len()));
        }
    }
    Ok(())
}

fn trial(device: &dyn Device, graph: &Graph) -> Result<Trial, Error> {
    Trial::new(device, graph, KvType::F32)
}

fn taps(device: &dyn Device) -> Result<[Vec<f32>; 2], Error> {
    let graph = decoder(BlockType::F32);
    let read = |device| {
        let mut trial = trial(device, &graph)?;
        trial.run(&[vec![20], vec![2, 3]])?;
        let mut values = Vec::new();
        for (tap, _) in graph.taps() {
            values.extend_from_slice(trial.plan().tap(*tap)?);
        }
        Ok(values)
    };
    Ok([read(device)?, read(&Interpreter)?])
}

fn some_outputs(device: &dyn Device) -> Result<[Vec<f32>; 2], Error> {
    let graph = decoder(BlockType::F32);
    let all = trial(device, &graph)?.run(&[vec![45]])?.swap_remove(0);
    let wanted = |index| index >= 20 && index % 8 == 4;
    let want =
        all.chunks(all.len() / 45).enumerate().filter(|(index, _)| wanted(*index)).flat_map(|(_, row)| row);

    let mut trial = trial(device, &graph.with_taps(&[]))?;
    let mut got = Vec::new();
    // The first step has no output at all.
    for rows in [20, 24, 1] {
        let batch = trial.next_batch(&[rows], wanted);
        got.extend_from_slice(trial.plan().run(&batch)?);
    }
    Ok([got, want.copied().collect()])
}

fn shared_state(device: &dyn Device) -> Result<[Vec<f32>; 2], Error> {
    let projection = Random::new(3).matrix(BlockType::F32, [64, 64]);
    let writer = Graph::build(|g| {
        let x = g.input(64);
        x.attend(g.kv_cache(x.matmul(&projection), x), Mask::Causal).matmul(&projection)
    });
    let reader =
        Graph::build(|g| g.input(64).attend(g.kv_caches_of(&writer)[0], Mask::Causal).matmul(&projection));
    let state = device.state(&Trial::layout(&writer, KvType::F32))?;
    let run = |graph| {
        let plan = device.plan(graph, &state, Trial::LIMITS)?;
        Ok(Trial::with_plan(graph, plan).run(&[vec![5, 3]])?.concat())
    };
    let want = run(&writer)?;
    Ok([run(&reader)?, want])
}

fn repeated_step(device: &dyn Device) -> Result<[Vec<f32>; 2], Error> {
    let mut runs = [Vec::new(), Vec::new()];
    for graph in [hybrid(), sparse()] {
        let mut trial = trial(device, &graph)?;
        trial.run(&[vec![6, 2]])?;
        let batch = trial.next_batch(&[3, 1], |_| true);
        for run in &mut runs {
            run.extend_from_slice(trial.plan().run(&batch)?);
        }
    }
    Ok(runs)
}

fn moved_state(device: &dyn Device) -> Result<[Vec<f32>; 2], Error> {
    let mut runs = [Vec::new(), Vec::new()];
    for (graph, kv_type) in
        [(hybrid(), KvType::F16), (sparse(), KvType::Q8), (decoder(BlockType::F32), KvType::Q8)]
    {
        let layout = Trial::layout(&graph, kv_type);
        let [first, second] = [device.state(&layout)?, device.state(&layout)?];
        let mut trial = Trial::with_plan(&graph, device.plan(&graph, &first, Trial::LIMITS)?);
        trial.run(&[vec![9, 3]])?;
        for kind in UnitKind::ALL {
            // Each unit arrives by way of the last, whose own turn comes last.
            let last = layout.units(kind).saturating_sub(1) as u32;
            for unit in 0..layout.units(kind) as u32 {
                second.load(kind, last, &first.save(kind, unit)?)?;
                if unit != last {
                    second.copy(kind, last, unit)?;
                }
            }
        }
        let batch = trial.next_batch(&[3, 2], |_| true);
        runs[0].extend_from_slice(device.plan(&graph, &second, Trial::LIMITS)?.run(&batch)?);
        runs[1].extend_from_slice(trial.plan().run(&batch)?);
    }
    Ok(runs)
}

fn greedy_choice(device: &dyn Device) -> Result<[Vec<f32>; 2], Error> {
    const WIDTH: usize = 3001;
    let peaks: [&[usize]; 4] = [&[0, 1], &[3000], &[70, 1030, 2999], &[1029, 1030, 2050]];
    let mut batch = Batch::default();
    batch.begin_sequence(0, &[0]);
    for peaks in peaks {
        let row: Vec<f32> = (0..WIDTH).map(|at| if peaks.contains(&at) { -1.0 } else { -2.0 }).collect();
        batch.push_ready(&row, 0, true);
    }
    batch.push_ready(&[f32::NEG_INFINITY; WIDTH], 0, true);
    let draws = Draws { rows: &[Some(Draw::GREEDY); 5], vocabulary: WIDTH, banned: &[], ends: &[] };
    let mut trial = trial(device, &Graph::build(|g| g.input(WIDTH).output_rows()))?;
    let choices = trial.plan().run_drawing(&batch, draws)?.map(|outcome| match outcome {
        Outcome::Token(token) => token,
        Outcome::Logits(logits) => first_maximum(logits),
    });
    let want = peaks.iter().map(|peaks| peaks[0] as f32).chain([-1.0]);
    Ok([choices.map(|choice| choice as i32 as f32).collect(), want.collect()])
}
