//! The kernels that bring a step's experts into the expert cache.

use std::cmp::Reverse;

use minijinja::context;

use super::{misses, picks};
use crate::kernels::builder::KernelBuilder;
use crate::kernels::launch::Grid;
use crate::kernels::pairs::must_stay_in_order;
use crate::kernels::task::{Routed, Width};
use crate::kernels::{FusedGraph, GpuKernel, Resource, ScratchBuffer};
use crate::weights::WORD;
use crate::weights::expert_cache::{CacheBuffer, INDEX_HEAD, MOST_EXPERTS, expert_bytes};

/// `admit.wgsl` keeps a thread's number in a byte.
const THREADS: usize = 256;
/// The slots among which a step of decoding looks for stale ones, and those of any other step.
const DECODING_SAMPLE: usize = MOST_EXPERTS;
const PROMPT_SAMPLE: usize = 8192;
/// Those of a fetch that the step waits for, and of one that leaves most of the GPU to another kernel.
const FETCH_WORKGROUPS: usize = 256;
const PREFETCH_WORKGROUPS: usize = 64;
/// The most kernels beside which a bank is fetched.
const PREFETCH_PARTS: usize = 6;
/// What a byte over the bus counts as in multiplications, so that a submission's fetches stay short too.
const BYTE_WORK: usize = 128;

/// Adds the kernels after which the cache has a route's experts.
pub(in crate::kernels) fn bring(
    kernels: &mut Vec<GpuKernel>,
    fused: FusedGraph,
    routed: Routed,
    bank: usize,
) {
    let fetcher = Fetcher { fused, routed, bank };
    if fetcher.builder().width() == Width::Long {
        fetcher.prefetch(kernels);
    }
    kernels.push(fetcher.admit(true));
    if !fused.shared_banks[bank] {
        kernels.push(fetcher.fetch(None));
    }
}

struct Fetcher<'a> {
    fused: FusedGraph<'a>,
    routed: Routed,
    bank: usize,
}

impl<'a> Fetcher<'a> {
    /// A long step chooses nearly every expert, so the whole bank is fetched before its route is known. Each part
    /// runs beside one of the largest kernels since its pool was last used.
    fn prefetch(&self, kernels: &mut Vec<GpuKernel>) {
        let [admit, fetch] = [self.admit(false), self.fetch(None)];
        let clashes =
            |other: &GpuKernel| must_stay_in_order(other, &admit) || must_stay_in_order(other, &fetch);
        let start = kernels.iter().rposition(clashes).map_or(0, |last| last + 1);
        let mut beside: Vec<usize> = (start..kernels.len()).collect();
        beside.sort_by_key(|&nth| Reverse(kernels[nth].launch.row_work(self.fused.setting.limits.rows)));
        beside.truncate(PREFETCH_PARTS);
        beside.sort_unstable();
        for (part, &nth) in beside.iter().enumerate().rev() {
            kernels.insert(nth, self.fetch(Some([part, beside.len()])));
        }
        if !beside.is_empty() {
            kernels.insert(start, admit);
        }
    }

    fn builder(&self) -> KernelBuilder<'a> {
        KernelBuilder::new(self.fused, self.routed.route)
    }

    fn pool(&self) -> usize {
        self.fused.setting.experts.pool_of(self.bank)
    }

    fn tenants(&self) -> Resource {
        Resource::Experts(CacheBuffer::Tenants { pool: self.pool() })
    }

    fn fetches(&self) -> Resource {
        Resource::Scratch(ScratchBuffer::Fetches, 4 * (1 + 2 * self.routed.experts))
    }

    /// Of the experts on the route, or else of them all.
    fn admit(&self, by_route: bool) -> GpuKernel {
        let mut builder = self.builder();
        let route = by_route.then(|| builder.input(self.routed.route));
        let slots = self.fused.setting.experts.pools[self.pool()].slots;
        let is_decoding = self.fused.setting.mode.is_decoding();
        let is_shared = self.fused.shared_banks[self.bank];
        let arguments = context! {
            slots,
            is_decoding,
            looks => slots.min(if is_decoding { DECODING_SAMPLE } else { PROMPT_SAMPLE }).div_ceil(THREADS),
            head => INDEX_HEAD,
            index => builder.write(Resource::Experts(CacheBuffer::Index { bank: self.bank }), "u32"),
            tenants => builder.write(self.tenants(), "u32"),
            fetches => (!is_shared).then(|| builder.write(self.fetches(), "u32")),
            sharing => is_shared.then(|| misses::bind_orders(&mut builder)),
            ..picks(self.routed, route)
        };
        builder.finish("admit.wgsl", THREADS, (Grid::Once, 1), [self.routed.chosen, 0], arguments)
    }

    /// Of all that were admitted, or of one of so many parts, which then runs beside the next kernel.
    fn fetch(&self, part: Option<[usize; 2]>) -> GpuKernel {
        let mut builder = self.builder();
        let &Self { bank, routed, .. } = self;
        let experts = &self.fused.setting.experts.banks[bank];
        let mut chunks = 0;
        let mut weights = Vec::new();
        for (weight, matrix) in experts.weights.iter().enumerate() {
            let words = expert_bytes(experts, matrix) / WORD;
            weights.push(context! {
                words,
                first_chunk => chunks,
                home => builder.read(Resource::Experts(CacheBuffer::Home { bank, weight }), "vec4<u32>"),
                slots => builder.write(Resource::Experts(CacheBuffer::Slots { pool: self.pool(), weight }), "vec4<u32>"),
            });
            chunks += words.div_ceil(THREADS);
        }
        let (workgroups, work) = match part {
            Some(_) => (PREFETCH_WORKGROUPS, 0),
            None => (FETCH_WORKGROUPS, routed.chosen * chunks * THREADS * WORD * BYTE_WORK),
        };
        let arguments = context! {
            copies => weights,
            chunks,
            workgroups,
            part => part.map(|part| builder.read(Resource::Constants(part.map(|number| number as u32).into()), "u32")),
            tenants => builder.write(self.tenants(), "u32"),
            fetches => builder.read(self.fetches(), "u32"),
        };
        builder.detail = if part.is_some() { "ahead" } else { "" }.to_owned();
        let grid =
            Grid::Fetch { most_rows: routed.experts.div_ceil(routed.chosen), is_ahead: part.is_some() };
        builder.finish("fetch.wgsl", THREADS, (grid, workgroups), [work, 0], arguments)
    }
}
