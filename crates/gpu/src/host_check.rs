//! Lets the host's threads help an expert cache, once their sums are seen to have the card's bits. WGSL leaves a
//! driver free to round `fma` twice, or to reorder products.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use hf2q_graph::check::{Random, Trial};
use hf2q_graph::{Device, Error, Graph, KvType, PlanLimits, Routing};
use hf2q_quant::BlockType;

use crate::Gpu;
use crate::device::context::Context;
use crate::plan::GpuPlan;
use crate::plan::memory::BufferPool;
use crate::weights::expert_cache::host::mailbox::PARTS;
use crate::weights::expert_cache::host::{Helpers, Homes, Portion, Worker, can_sum};
use crate::weights::expert_cache::{CacheLayout, ExpertCache};

const EXPERTS: usize = 4;
const CHOSEN: usize = 3;
const OUTPUTS: usize = 32;
/// To time the bus, so much is copied from each of so many weights. Together they must exceed the card's L2 cache.
const BUS_BYTES: u64 = 8 << 20;
const BUS_COPIES: usize = 32;

/// `None` if the card is to compute every miss.
pub fn start_helpers(gpu: &Gpu) -> Option<Helpers> {
    try_helpers(gpu).unwrap_or_else(|error| {
        tracing::warn!("the CPU will not compute experts that the cache misses, since {error}");
        None
    })
}

fn try_helpers(gpu: &Gpu) -> Result<Option<Helpers>, Error> {
    let banks =
        gpu.experts.layout.banks.iter().filter(|bank| bank.weights.iter().all(|weight| can_sum(weight.ty())));
    let forms: HashSet<_> =
        banks.flat_map(|bank| &bank.weights).map(|weight| (weight.ty(), weight.columns())).collect();
    if forms.is_empty() || gpu.host_threads == 0 || !gpu.abilities.int8_dots || !gpu.abilities.volatile {
        return Ok(None);
    }
    for (ty, columns) in forms {
        if !has_the_cards_bits(gpu, ty, columns)? {
            tracing::info!(
                "the CPU will not compute experts that the cache misses, since this GPU rounds {ty} otherwise"
            );
            return Ok(None);
        }
    }
    let homes = gpu.experts.homes(&gpu.context)?;
    let bus = bus_speed(&gpu.context, &homes)?;
    let helpers = Helpers::start(homes, gpu.host_threads, bus)
        .map_err(|error| Error::Failed(format!("no thread could be started: {error}")))?;
    tracing::info!(
        "the CPU computes a share of the experts that the cache misses, which the card reads at {:.0} GB/s",
        bus / 1e9
    );
    Ok(Some(helpers))
}

/// The card asks for all that it can, gets no answer, and so computes everything. Then the host answers.
fn has_the_cards_bits(gpu: &Gpu, ty: BlockType, columns: usize) -> Result<bool, Error> {
    let r = &mut Random::new(11);
    let graph = Graph::build(|g| {
        let x = g.input(columns).output_rows();
        let route = x.slice(0..EXPERTS).route(Routing::top(CHOSEN));
        x.routed_matmul(route, &r.matrix(ty, [EXPERTS * OUTPUTS, columns]))
    });
    let gpu = asking(gpu, &graph, PARTS)?;
    let output = first_step(&gpu, &graph)?;
    let homes = gpu.experts.homes(&gpu.context)?;
    let request = homes.mailbox.latest();
    let bytes = Worker::new(&homes, Portion { nth: 0, of: 1 }).answer(request);
    let is_equal = |(cell, want): (usize, &f32)| {
        homes.mailbox.answered(request, cell).is_none_or(|sum| sum.to_bits() == want.to_bits())
    };
    Ok(bytes.is_some_and(|bytes| bytes > 0) && output.iter().enumerate().all(is_equal))
}

/// With an empty cache, of whose misses it leaves `share` parts to a host that has no threads.
fn asking(gpu: &Gpu, graph: &Graph, share: usize) -> Result<Gpu, Error> {
    let experts = Arc::new(ExpertCache::new(CacheLayout::whole(graph)));
    experts.set_share(&gpu.context, share)?;
    Ok(Gpu { experts, ..gpu.with(gpu.abilities) })
}

fn first_step(gpu: &Gpu, graph: &Graph) -> Result<Vec<f32>, Error> {
    let state = gpu.state(&Trial::layout(graph, KvType::F16))?;
    let limits = PlanLimits { rows: 1, outputs: 1, sequences: 1 };
    let plan = GpuPlan::new(gpu, gpu.abilities, graph, &state, limits, BufferPool::default())?;
    Ok(Trial::with_plan(graph, Box::new(plan)).run(&[vec![1]])?.swap_remove(0))
}

/// The bytes a second at which the card reads pinned memory.
fn bus_speed(context: &Context, homes: &Homes) -> Result<f64, Error> {
    let what = "a measure of the bus";
    let destination = context.storage(what, BUS_BYTES)?;
    let measure = || {
        let mut copies = context.queue.encoder();
        let mut total = 0;
        for home in homes.weights.iter().flatten().take(BUS_COPIES) {
            let bytes = home.buffer().size().min(BUS_BYTES);
            copies.copy_buffer_to_buffer(home.buffer(), 0, &destination, 0, bytes);
            total += bytes;
        }
        let start = Instant::now();
        context.queue.submit_copies(copies);
        context.wait().map(|()| total as f64 / start.elapsed().as_secs_f64())
    };
    context.checked(what, BUS_BYTES, || Ok(measure()?.max(measure()?).max(measure()?)))
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use hf2q_graph::{Activation, check};

    use super::*;
    use crate::GpuOptions;

    fn gpu() -> Gpu {
        Gpu::open_with(true, GpuOptions::default()).unwrap()
    }

    #[test]
    #[ignore = "needs a GPU or lavapipe"]
    fn the_host_has_the_cards_bits_for_every_type_that_it_sums() {
        let gpu = gpu();
        let types = BlockType::ALL.into_iter().filter(|&ty| can_sum(ty)).map(|ty| (ty, 512));
        // A ragged span, an odd and an even number of fours, and chains that take several turns.
        let lengths = [96, 768, 1536, 17 * 256].map(|columns| (BlockType::Q4_0, columns));
        for (ty, columns) in types.chain(lengths) {
            assert!(has_the_cards_bits(&gpu, ty, columns).unwrap(), "{ty}, {columns}");
        }
    }

    /// A first step always has the same stamp, so its answers can be in the mailbox before it runs.
    #[test]
    #[ignore = "needs a GPU or lavapipe"]
    fn the_card_takes_the_hosts_answers_and_computes_those_that_are_missing() {
        let gpu = gpu();
        let r = &mut Random::new(1);
        let graph = Graph::build(|g| {
            let x = g.input(256).output_rows();
            let route = x.slice(0..EXPERTS).route(Routing::top(CHOSEN));
            let h = x.rms_norm(&r.vector(256), 1e-5);
            let [gate, up] =
                [0, 1].map(|_| h.routed_matmul(route, &r.matrix(BlockType::Q4K, [EXPERTS * 64, 256])));
            gate.gate(Activation::Silu, up)
        });
        let want = first_step(&gpu, &graph).unwrap();
        let cases = [
            ("whole experts", PARTS, 1, 1, 1.0),
            ("an expert that is cut, on five threads", 30, 5, 5, 1.0),
            ("wrong answers", 30, 1, 1, -1.0),
            ("a thread that never answers", PARTS, 2, 3, 1.0),
        ];
        for (why, share, answering, threads, factor) in cases {
            let [first, second] = [0, 1].map(|_| asking(&gpu, &graph, share).unwrap());
            let [asked, answered] = [&first, &second].map(|gpu| gpu.experts.homes(&gpu.context).unwrap());
            assert_eq!(first_step(&first, &graph).unwrap(), want, "{why}");
            assert!(asked.mailbox.take_lateness(), "{why}");
            let request = asked.mailbox.latest();
            for nth in 0..answering {
                Worker::new(&asked, Portion { nth, of: threads }).answer(request).unwrap();
            }
            for cell in 0..asked.mailbox.answers.cells().len() {
                let sum = asked.mailbox.answered(request, cell).map(|sum| factor * sum);
                answered.mailbox.answer(request, cell, sum.as_slice());
            }
            assert_eq!(first_step(&second, &graph).unwrap() == want, factor == 1.0, "{why}");
            assert_eq!(answered.mailbox.take_lateness(), answering < threads, "{why}");
        }
    }

    /// The helpers are still listening to the mailbox when wgpu frees the device's buffers.
    #[test]
    #[ignore = "needs a GPU or lavapipe"]
    fn a_helped_cache_keeps_the_bits_and_losing_its_device_fails_only_that_devices_steps() {
        let graph = check::mixture(&[BlockType::Q8_0; 3], 16);
        let steps: Vec<Vec<usize>> = (0..8).map(|step| vec![1, 1 + step % 3]).collect();
        let trial = |gpu: &Gpu| {
            let state = gpu.state(&Trial::layout(&graph, KvType::F16)).unwrap();
            let limits = PlanLimits { rows: 4, outputs: 4, ..Trial::LIMITS };
            Trial::with_plan(&graph, gpu.plan(&graph, &state, limits).unwrap())
        };
        let want = trial(&gpu()).run(&steps).unwrap();
        // The second is what the engine opens after the first is lost.
        for _ in 0..2 {
            let experts = Arc::new(ExpertCache::new(CacheLayout::new(&graph, 0, u64::MAX, u64::MAX)));
            let gpu = Gpu { experts, ..gpu().with_host_threads(1) };
            assert!(trial(&gpu).run(&steps).unwrap() == want);
            let Some(Some(helpers)) = gpu.experts.helpers.get() else { panic!("nothing helps") };

            let mut doomed = trial(&gpu);
            let _listening = (0..).find_map(|_| helpers.begin_step().1);
            gpu.context.device.destroy();
            let error = doomed.run(&steps).unwrap_err();
            assert!(matches!(error, Error::Failed(_)) && gpu.is_lost(), "{error}");
        }
    }
}
