//! Times each choice of layout and of tile sizes on a small network of the usual shape, and keeps the fastest.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use hf2q_graph::check;
use hf2q_graph::{Device, Error, Graph, KvType, PAGE_ROWS, Plan, PlanLimits, State, StateLayout};

use super::adapter::Abilities;
use super::synthetic;
use super::tiles::{TileChoice, Tiles};
use crate::Gpu;

/// The NMSE between two sizes of attention's blocks, which round their shares to f16 differently.
const ATTENTION_TOLERANCE: f64 = 2e-6;
/// A GPU that was idle takes about this long to reach its full clock.
const WARM_UP: Duration = Duration::from_millis(700);
const ROUNDS: usize = 7;
/// A choice must take less than this share of the usual one's time, which noise alone does not give.
const WORTHWHILE: f64 = 0.96;
/// Repacking must do better still, since it costs a copy of the weights at each start.
const WORTH_A_COPY: f64 = 0.9;

pub fn tune(gpu: &Gpu, choices: &[TileChoice]) -> Result<Tiles, Error> {
    // Metal's timestamps have been zeros, and a wrong time here would be stored.
    let is_metal = gpu.context.device.adapter_info().backend == wgpu::Backend::Metal;
    let gpu = &gpu.with(Abilities { timestamps: gpu.abilities.timestamps && !is_metal, ..gpu.abilities });
    let mut tiles = gpu.abilities.tiles;
    let feed_forward = synthetic::feed_forward();
    let attention = synthetic::attention();
    let limits = PlanLimits { rows: 1, outputs: 1, sequences: 1 };
    // It keeps the weights on the device.
    let _holder = gpu.with(gpu.abilities).plan(&feed_forward, &state_for(gpu, &feed_forward)?, limits)?;
    for &choice in choices {
        let others = choice.alternatives(tiles, gpu.abilities.matrix);
        if !others.is_empty() {
            let graph = if choice == TileChoice::Attention { &attention } else { &feed_forward };
            tiles = fastest(gpu, graph, choice, &[vec![tiles], others].concat())?;
        }
    }
    Ok(tiles)
}

fn state_for(gpu: &Gpu, graph: &Graph) -> Result<Arc<dyn State>, Error> {
    gpu.state(&StateLayout { pages: 512 / PAGE_ROWS, ..StateLayout::empty(graph, KvType::F16) })
}

/// The first of `choices`, unless another gives its result in clearly less time.
fn fastest(gpu: &Gpu, graph: &Graph, choice: TileChoice, choices: &[Tiles]) -> Result<Tiles, Error> {
    let rows = choice.rows();
    let state = &state_for(gpu, graph)?;
    let batch = synthetic::step(rows, synthetic::WIDTH);
    let agree = |got: &[f32], want: &[f32]| match choice {
        TileChoice::Attention => check::nmse(got, want) < ATTENTION_TOLERANCE,
        _ => got == want,
    };
    let start = |tiles: Tiles| -> Result<(Box<dyn Plan>, Vec<f32>), Error> {
        let limits = PlanLimits { rows, outputs: rows, sequences: 1 };
        let mut plan = gpu.with(Abilities { tiles, ..gpu.abilities }).plan(graph, state, limits)?;
        let output = plan.run(&batch)?.to_vec();
        Ok((plan, output))
    };
    let started: Vec<_> = thread::scope(|scope| {
        let compiling: Vec<_> = choices.iter().map(|&tiles| scope.spawn(move || start(tiles))).collect();
        compiling.into_iter().map(|thread| thread.join().expect("planning does not panic")).collect()
    });
    let mut started = choices.iter().zip(started);
    let (mut usual, want) = started.next().expect("the usual choice comes first").1?;
    let mut eligible = Vec::new();
    for (&tiles, run) in started {
        if let Ok((plan, got)) = run
            && agree(&got, &want)
        {
            eligible.push((tiles, plan));
        }
    }

    let time = |plan: &mut Box<dyn Plan>| {
        Ok::<_, Error>(plan.profile(&batch)?.iter().map(|(_, time)| time.as_secs_f64()).sum::<f64>())
    };
    let began = Instant::now();
    while began.elapsed() < WARM_UP {
        time(&mut usual)?;
    }
    let needs_a_copy = choices.iter().any(|tiles| tiles.in_place != choices[0].in_place);
    let mut best = choices[0];
    let mut best_ratio = if needs_a_copy { WORTH_A_COPY } else { WORTHWHILE };
    for (tiles, mut plan) in eligible {
        // The two take turns, since a clock may still drift.
        let mut ratios = (0..ROUNDS)
            .map(|_| Ok(time(&mut plan)? / time(&mut usual)?))
            .collect::<Result<Vec<f64>, Error>>()?;
        ratios.sort_by(f64::total_cmp);
        let ratio = ratios[ROUNDS / 2];
        tracing::debug!("{tiles:?} take {ratio:.2} of the time for {rows} rows");
        if ratio < best_ratio {
            best = tiles;
            best_ratio = ratio;
        }
    }
    Ok(best)
}

#[cfg(test)]
mod tests {
    use hf2q_graph::check::Trial;

    use super::*;

    #[test]
    #[ignore = "needs a GPU or lavapipe"]
    fn the_hosts_clock_times_each_kernel() {
        let opened = Gpu::open_with(true, crate::GpuOptions::default()).unwrap();
        let gpu = opened.with(Abilities { timestamps: false, ..opened.abilities });
        let mut trial = Trial::new(&gpu, &Graph::build(|g| g.input(64) * 2.0), KvType::F16).unwrap();
        let batch = trial.next_batch(&[1], |_| true);
        let times = trial.plan().profile(&batch).unwrap();
        assert!(matches!(&times[..], [(name, time)] if name == "map of 64" && !time.is_zero()), "{times:?}");
    }
}

#[cfg(test)]
mod thorough {
    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn tuning_from_weights_in_place_changes_no_bit() {
        let opened = Gpu::open_with(true, crate::GpuOptions::default()).unwrap();
        let tiles = Tiles { in_place: true, ..opened.abilities.tiles };
        let gpu = opened.with(Abilities { tiles, ..opened.abilities });
        let tuned = tune(&gpu, &TileChoice::ALL).unwrap();
        println!("{gpu}: {tuned:?}");
        assert!(tuned.are_offered(gpu.abilities.matrix));
        crate::device::checks::same_bits(&gpu, tuned, &synthetic::feed_forward(), &[1, 3, 9, 70]).unwrap();
    }
}
