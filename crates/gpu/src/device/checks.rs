//! Holds the user's own adapter to the interpreter. A short form runs at its first use, and finds out which of
//! the fast kernels must give way to plain ones.

use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use hf2q_graph::check::{self, Case, Random, Trial};
use hf2q_graph::{
    Activation, Batch, Device, Draw, Draws, Error, Graph, Interpreter, KvType, Mask, Outcome, PlanLimits,
    Routing,
};
use hf2q_quant::BlockType;
use serde::{Deserialize, Serialize};

use super::adapter::Abilities;
use super::tiles::{MANY_COLUMNS, MANY_OUTPUTS, Tiles};
use crate::Gpu;

/// A full check takes minutes, so it says where it is after this many cases.
const ANNOUNCED: usize = 25;
/// The rows of steps that take each size of tile.
const EVERY_WIDTH: [usize; 4] = [1, 3, 9, 70];

/// A group of kernels that a driver may get wrong, and for which there are plainer ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KernelFault {
    /// Weights in their file's layout give other bits than repacked ones.
    InPlace,
    Int8Dots,
    Matrices,
    AttentionTiles,
    /// The kernels for one row and for several give a row different bits.
    RowShares,
}

impl KernelFault {
    /// In the order of their checks. Reading in place is checked last, with the kernels that have passed.
    pub const ALL: [Self; 5] =
        [Self::Int8Dots, Self::Matrices, Self::AttentionTiles, Self::RowShares, Self::InPlace];

    pub fn avoided(self, abilities: Abilities) -> Abilities {
        let few = abilities.tiles.few;
        match self {
            Self::InPlace => Abilities { tiles: Tiles { in_place: false, ..abilities.tiles }, ..abilities },
            Self::Int8Dots => Abilities { int8_dots: false, ..abilities },
            Self::Matrices => Abilities { matrix: None, ..abilities },
            Self::AttentionTiles => Abilities { attention_tiles: false, ..abilities },
            Self::RowShares => {
                Abilities { tiles: Tiles { one: few, several: few, ..abilities.tiles }, ..abilities }
            }
        }
    }

    /// Runs the kernels that may have it.
    pub fn look_for(self, gpu: &Gpu) -> Result<(), String> {
        let against = |graph, steps: &[usize], tolerance| {
            let steps = steps.iter().map(|&rows| vec![rows]).collect();
            let case = Case { name: self.to_string(), graph, kv_type: KvType::F16, steps, tolerance };
            check::against_interpreter(gpu, &case)
        };
        match self {
            Self::InPlace if !gpu.abilities.tiles.in_place => Ok(()),
            Self::InPlace => {
                let usual = matmuls_of(&[BlockType::Q4K, BlockType::Q6K, BlockType::Q8_0], 512);
                same_bits(gpu, self.avoided(gpu.abilities).tiles, &usual, &[1, 70])
            }
            Self::Int8Dots => against(gated_matmul(48), &[1], 6e-4),
            Self::Matrices => {
                against(gated_matmul(48), &[20, 70], 2e-5)?;
                // A large card has other tiles for long rows.
                if gpu.abilities.is_large {
                    against(matmuls_of(&[BlockType::Q4K], MANY_COLUMNS), &[70], 2e-5)
                } else {
                    Ok(())
                }
            }
            Self::AttentionTiles => against(attention(), &[70, 1], 2e-6),
            // With many outputs, or with a codebook, threads share the sums in other ways.
            Self::RowShares => {
                rows_keep_their_bits(gpu, &gated_matmul(48))?;
                let weight = Random::new(5).matrix(BlockType::IQ4XS, [MANY_OUTPUTS, 256]);
                rows_keep_their_bits(gpu, &Graph::build(|g| g.input(256).matmul(&weight)))?;
                rows_keep_their_bits(gpu, &gated_matmul(MANY_OUTPUTS + 16))
            }
        }
    }
}

impl fmt::Display for KernelFault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::InPlace => "matmuls that read weights in place",
            Self::Int8Dots => "matmuls with int8 dots",
            Self::Matrices => "matmuls on matrix units",
            Self::AttentionTiles => "attention on matrix units",
            Self::RowShares => "matmuls tuned to the number of rows",
        })
    }
}

fn rows_keep_their_bits(gpu: &Gpu, graph: &Graph) -> Result<(), String> {
    if bits(gpu, graph, &[1; 9])? == bits(gpu, graph, &[3, 6])? {
        Ok(())
    } else {
        Err("a row's result depends on the rows beside it".to_owned())
    }
}

fn gated_matmul(outputs: usize) -> Graph {
    let r = &mut Random::new(5);
    Graph::build(|g| {
        let x = g.input(1024).rms_norm(&r.vector(1024), 1e-5);
        let [gate, up] = [0, 1].map(|_| x.matmul(&r.matrix(BlockType::Q4K, [outputs, 1024])));
        gate.gate(Activation::Silu, up)
    })
}

/// The first head's score for its own row is far above the earlier ones. The heads are enough to decode on matrices.
fn attention() -> Graph {
    Graph::build(|g| {
        let x = g.input(192);
        x.heads(6).attend_scaled(g.kv_cache(x.slice(0..32), x.slice(32..64)), Mask::Causal, 0.7)
    })
}

/// A step longer than any of the table's, in which a router and experts have other kernels and tiles.
fn long_step(gpu: &Gpu) -> Result<(), String> {
    let r = &mut Random::new(5);
    let graph = Graph::build(|g| {
        let x = g.input(1024).rms_norm(&r.vector(1024), 1e-5);
        let route = x.matmul(&r.matrix(BlockType::F32, [6, 1024])).route(Routing::top(2));
        x.routed_matmul(route, &r.matrix(BlockType::Q4K, [6 * 24, 1024])).combine(route)
    });
    let run = |device: &dyn Device| {
        let limits = PlanLimits { rows: 1024, outputs: 1024, ..Trial::LIMITS };
        let plan = device.plan(&graph, &device.state(&Trial::layout(&graph, KvType::F16))?, limits)?;
        Ok::<_, Error>(Trial::with_plan(&graph, plan).run(&[vec![600, 1, 99]])?.concat())
    };
    let [got, want] = [run(gpu), run(&Interpreter)].map(|rows| rows.map_err(|error| error.to_string()));
    let error = check::nmse(&got?, &want?);
    if error < 2e-5 { Ok(()) } else { Err(format!("a long step on {gpu}: NMSE {error:e}")) }
}

fn bits(gpu: &Gpu, graph: &Graph, steps: &[usize]) -> Result<Vec<u32>, String> {
    let steps: Vec<_> = steps.iter().map(|&rows| vec![rows]).collect();
    let outputs = Trial::new(gpu, graph, KvType::F16).and_then(|mut trial| trial.run(&steps));
    Ok(outputs.map_err(|error| error.to_string())?.concat().into_iter().map(f32::to_bits).collect())
}

/// The faults that `look_for` finds, or what is wrong if a plain kernel fails too.
pub fn short(
    mut abilities: Abilities,
    mut look_for: impl FnMut(KernelFault, Abilities) -> Result<(), String>,
) -> Result<Vec<KernelFault>, String> {
    let mut faults = Vec::new();
    for fault in KernelFault::ALL {
        // A fault in the layout would otherwise be blamed on each kernel that reads it.
        let isolated = |abilities| {
            if fault == KernelFault::InPlace { abilities } else { KernelFault::InPlace.avoided(abilities) }
        };
        if let Err(cause) = look_for(fault, isolated(abilities)) {
            tracing::debug!("{cause}");
            abilities = fault.avoided(abilities);
            look_for(fault, isolated(abilities))?;
            faults.push(fault);
        }
    }
    Ok(faults)
}

/// Runs each kernel that `gpu` may use, and its plain variant. Returns the number of cases, and those that failed.
/// Without `every_shape`, each block type has one case.
pub fn full(gpu: &Gpu, every_shape: bool) -> (usize, Vec<String>) {
    let cases = if every_shape { check::cases() } else { check::sample_cases() };
    let plain = plain(gpu.abilities);
    let has_variants = |case: &&Case| every_shape || case.name.contains("q4_k") || case.name.ends_with("f16");
    let mut checks: Vec<Box<dyn Fn() -> Result<(), String> + Sync>> = Vec::new();
    for case in &cases {
        checks.push(Box::new(move || check::against_interpreter(&gpu.with(gpu.abilities), case)));
    }
    for case in cases.iter().filter(has_variants) {
        checks.push(Box::new(move || check::against_interpreter(&gpu.with(plain), case)));
    }
    checks.push(Box::new(|| long_step(gpu)));
    checks.push(Box::new(|| sampling(gpu)));
    if gpu.context.pinned_memory > 0 {
        checks.push(Box::new(|| check::expert_cache(&gpu.with(gpu.abilities))));
    }
    for tiles in gpu.abilities.tiles.variants(gpu.abilities.matrix) {
        checks.push(Box::new(move || same_bits(gpu, tiles, &gated_matmul(48), &EVERY_WIDTH)));
    }
    let other_layout = Tiles { in_place: !gpu.abilities.tiles.in_place, ..gpu.abilities.tiles };
    for graph in every_layout() {
        checks.push(Box::new(move || same_bits(gpu, other_layout, &graph, &[1, 20, 70])));
    }

    let results = in_parallel(&checks, |nth, check| {
        if (nth + 1).is_multiple_of(ANNOUNCED) {
            tracing::info!("checking the GPU's kernels: case {} of {}", nth + 1, checks.len());
        }
        check()
    });
    (checks.len(), results.into_iter().filter_map(Result::err).collect())
}

/// Gives `work` each item and its number, on every core. The results are in the items' order.
pub fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(usize, &T) -> R + Sync) -> Vec<R> {
    let next = AtomicUsize::new(0);
    let take_items = || {
        let mut results = Vec::new();
        loop {
            let nth = next.fetch_add(1, Ordering::Relaxed);
            let Some(item) = items.get(nth) else { return results };
            results.push((nth, work(nth, item)));
        }
    };
    let mut results: Vec<(usize, R)> = thread::scope(|scope| {
        let threads = thread::available_parallelism().map_or(1, usize::from).min(items.len());
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(take_items)).collect();
        workers.into_iter().flat_map(|worker| worker.join().expect("a check does not panic")).collect()
    });
    results.sort_by_key(|(nth, _)| *nth);
    results.into_iter().map(|(_, result)| result).collect()
}

/// `abilities`, with none of the fast kernels.
pub fn plain(abilities: Abilities) -> Abilities {
    KernelFault::ALL.into_iter().fold(abilities, |abilities, fault| fault.avoided(abilities))
}

/// Draws from rows whose top-k, top-p or `min_score` leaves one token, and from one where a banned token is highest.
pub fn sampling(gpu: &dyn Device) -> Result<(), String> {
    const WIDTH: usize = 20_000;
    const BANNED: u32 = 17_000;
    const END: u32 = 9000;
    let warm = Draw { temperature: 1.0, ..Draw::GREEDY };
    let rows = [
        (19_999, Draw::GREEDY),
        (0, Draw { top_k: 1, key: 1, ..warm }),
        (16_385, Draw { top_p: 1e-4, key: 2, ..warm }),
        (255, Draw { min_score: -0.5, key: 3, ..warm }),
        (4097, Draw { temperature: 0.01, key: 4, ..warm }),
        (END, Draw::GREEDY),
        (300, Draw { may_end: false, ..Draw::GREEDY }),
    ];
    let mut random = Random::new(5);
    let mut batch = Batch::default();
    batch.begin_sequence(0, &[0]);
    for (token, draw) in rows {
        // These are all below 3.5.
        let mut logits = random.values(WIDTH, 1.0);
        logits[token as usize] = 5.0;
        logits[BANNED as usize] = 9.0;
        if !draw.may_end {
            logits[END as usize] = 9.0;
        }
        batch.push_ready(&logits, 0, true);
    }
    let draws =
        Draws { rows: &rows.map(|(_, draw)| Some(draw)), vocabulary: WIDTH, banned: &[BANNED], ends: &[END] };
    let graph = Graph::build(|g| g.input(WIDTH).output_rows());
    let is_right = || {
        let mut trial = Trial::new(gpu, &graph, KvType::F16)?;
        let drawn = trial.plan().run_drawing(&batch, draws)?;
        Ok::<_, Error>(drawn.eq(rows.map(|(token, _)| Outcome::Token(token))))
    };
    match is_right() {
        Ok(true) => Ok(()),
        Ok(false) => Err(format!("sampling on {gpu} gives a wrong token")),
        Err(error) => Err(format!("sampling on {gpu}: {error}")),
    }
}

pub fn same_bits(gpu: &Gpu, tiles: Tiles, graph: &Graph, steps: &[usize]) -> Result<(), String> {
    if bits(gpu, graph, steps)? == bits(&gpu.with(Abilities { tiles, ..gpu.abilities }), graph, steps)? {
        Ok(())
    } else {
        Err(format!("{tiles:?} on {gpu} change a matmul's bits"))
    }
}

fn matmuls_of(types: &[BlockType], columns: usize) -> Graph {
    let r = &mut Random::new(5);
    Graph::build(|g| {
        let x = g.input(columns);
        types.iter().fold(x, |all, &ty| all.concat(x.matmul(&r.matrix(ty, [19, columns]))))
    })
}

/// Matmuls of every type, a few to a graph. A row ends inside a span where its blocks allow that.
pub fn every_layout() -> Vec<Graph> {
    let columns = |ty: &BlockType| if ty.block_len() < 256 { 384 } else { 512 };
    let mut types = BlockType::ALL;
    types.sort_by_key(|ty| (columns(ty), ty.is_float()));
    let fours = types.chunk_by(|a, b| columns(a) == columns(b)).flat_map(|alike| alike.chunks(4));
    fours.map(|four| matmuls_of(four, columns(&four[0]))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::tiles::Matrix;

    #[test]
    fn a_failing_kernel_gives_way_and_a_failing_plain_one_is_an_error() {
        let best =
            Abilities { int8_dots: true, ..Abilities::imagined(Some(Matrix { size: 16, subgroup: 32 })) };
        let fails_if = |is_wrong: bool| if is_wrong { Err("wrong".to_owned()) } else { Ok(()) };
        assert_eq!(short(best, |_, _| Ok(())), Ok(vec![]));
        let no_matrices = |fault, with: Abilities| {
            fails_if(
                matches!(fault, KernelFault::Matrices | KernelFault::AttentionTiles) && with.matrix.is_some(),
            )
        };
        assert_eq!(short(best, no_matrices), Ok(vec![KernelFault::Matrices]));
        let two = |fault, with: Abilities| match fault {
            KernelFault::Int8Dots => fails_if(with.int8_dots),
            KernelFault::RowShares => fails_if(with.tiles.one != with.tiles.several),
            _ => Ok(()),
        };
        assert_eq!(short(best, two), Ok(vec![KernelFault::Int8Dots, KernelFault::RowShares]));
        assert_eq!(
            short(best, |fault, _| fails_if(fault == KernelFault::AttentionTiles)),
            Err("wrong".to_owned())
        );
        let unified = Abilities { tiles: Tiles { in_place: true, ..best.tiles }, ..best };
        assert_eq!(short(unified, |_, with| fails_if(with.tiles.in_place)), Ok(vec![KernelFault::InPlace]));
    }

    #[test]
    fn wrong_matrices_are_not_blamed_on_weights_in_place() {
        let best = Abilities::imagined(Some(Matrix { size: 8, subgroup: 32 }));
        let unified = Abilities { tiles: Tiles { in_place: true, ..best.tiles }, ..best };
        let look_for = |fault, with: Abilities| {
            let multiplies_matrices =
                matches!(fault, KernelFault::InPlace | KernelFault::Matrices) && with.matrix.is_some();
            if multiplies_matrices { Err("wrong".to_owned()) } else { Ok(()) }
        };
        assert_eq!(short(unified, look_for), Ok(vec![KernelFault::Matrices]));
    }

    #[test]
    #[ignore = "needs a GPU or lavapipe"]
    fn a_long_step_matches_the_interpreter() {
        long_step(&Gpu::open_with(true, crate::GpuOptions::default()).unwrap()).unwrap();
    }

    #[test]
    #[ignore = "needs a GPU or lavapipe"]
    fn other_shares_change_no_bit() {
        let gpu = Gpu::open_with(true, crate::GpuOptions::default()).unwrap();
        let usual = gpu.abilities.tiles;
        let [one, several] = [Tiles::ONES[1], Tiles::SEVERALS[1]];
        same_bits(&gpu, Tiles { one, several, ..usual }, &gated_matmul(48), &EVERY_WIDTH).unwrap();
    }
}
