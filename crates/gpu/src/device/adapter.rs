//! Finds the adapters, and what their kernels may rely on.

use std::collections::HashSet;

use wgpu::{Adapter, Backend, Backends, CooperativeScalarType, DeviceType, Features};

use super::native;
use super::tiles::{Matrix, Tiles};
use crate::Error;

/// Windows has Vulkan too, and no test has run the kernels on DX12.
const BACKENDS: Backends = Backends::VULKAN.union(Backends::METAL);

/// The bound on the multiplications in a submission: on any adapter, and at least on a card with matrix units.
const USUAL_WORK: u64 = 100_000_000_000;
const LARGE_WORK: u64 = 500_000_000_000;
const WORK_PER_BYTE: u64 = 50;
/// More than a step has while a request decodes, so that every step which the engine times is waited for.
const UNWAITED_ROWS: usize = 1024;

/// Turns off what an adapter has, so that it runs the kernels of a lesser one.
#[derive(Clone, Copy, Debug)]
pub struct GpuOptions {
    /// Whether narrow steps may use int8 dot products.
    pub int8_dots: bool,
    /// Whether wide steps may use cooperative matrices, and with them subgroups and f16.
    pub matrices: bool,
    /// Whether matrices may be loaded from arrays of vectors, which Metal cannot do.
    pub packed_tiles: bool,
    /// The largest buffer that a kernel may read.
    pub binding_bytes: u64,
    /// The most multiplications in a submission.
    pub submission_work: u64,
    /// What a new state takes for each kind of unit, before it grows.
    pub first_state_bytes: u64,
}

impl Default for GpuOptions {
    fn default() -> Self {
        // Kernels index f16 values with 32 bits.
        Self {
            int8_dots: true,
            matrices: true,
            packed_tiles: true,
            binding_bytes: 1 << 32,
            submission_work: u64::MAX,
            first_state_bytes: 128 << 20,
        }
    }
}

/// Everything that the choice of a kernel depends on, besides the graph.
#[derive(Clone, Copy, Debug)]
pub struct Abilities {
    pub int8_dots: bool,
    pub matrix: Option<Matrix>,
    /// Whether the driver chooses a subgroup's size for each kernel, as AMD's do. wgpu cannot require one.
    pub subgroup_varies: bool,
    /// Whether attention may use the matrices.
    pub attention_tiles: bool,
    pub packed_tiles: bool,
    pub tiles: Tiles,
    /// Whether it is a card with matrix units, which a step of a few hundred rows leaves partly idle.
    pub is_large: bool,
    /// The most multiplications in a submission, however fast the device proves to be.
    pub submission_work: u64,
    /// From this many rows on, a step with no output is left running while the host prepares the next.
    pub unwaited_rows: usize,
    /// Whether to write loops out in full. A software renderer would spend minutes compiling that.
    pub unroll: bool,
    /// Whether a plan compiles the kernels for every size of step at once, so that no step waits for them.
    pub compiles_ahead: bool,
    /// Whether a profile may read the device's clock.
    pub timestamps: bool,
    /// Whether a kernel can see what the host writes while it runs.
    pub volatile: bool,
    pub binding_bytes: u64,
    pub first_state_bytes: u64,
}

pub const MATRIX_FEATURES: Features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX
    .union(Features::SHADER_F16)
    .union(Features::SUBGROUP)
    .union(Features::SUBGROUP_BARRIER);

impl Abilities {
    pub fn of(adapter: &Adapter, options: GpuOptions) -> Self {
        let info = adapter.get_info();
        let limits = adapter.limits();
        let matrix = if options.matrices { matrices_of(adapter).first().copied() } else { None };
        let is_large = info.device_type == DeviceType::DiscreteGpu && matrix.is_some();
        // A card's memory is a rough measure of its speed.
        let submission_work =
            if is_large { (WORK_PER_BYTE * memory(adapter)).max(LARGE_WORK) } else { USUAL_WORK };
        Self {
            int8_dots: options.int8_dots && info.backend != Backend::Metal,
            matrix,
            subgroup_varies: info.backend != Backend::Metal
                && info.subgroup_min_size != info.subgroup_max_size,
            attention_tiles: true,
            tiles: Tiles::usual(matrix, info.device_type == DeviceType::Cpu),
            is_large,
            submission_work: options.submission_work.min(submission_work),
            unwaited_rows: if is_large { UNWAITED_ROWS } else { usize::MAX },
            packed_tiles: options.packed_tiles && info.backend != Backend::Metal,
            timestamps: adapter.features().contains(Features::TIMESTAMP_QUERY),
            volatile: adapter.features().contains(Features::MEMORY_DECORATION_VOLATILE),
            compiles_ahead: info.device_type != DeviceType::Cpu,
            unroll: info.device_type != DeviceType::Cpu,
            first_state_bytes: options.first_state_bytes,
            binding_bytes: options
                .binding_bytes
                .min(limits.max_storage_buffer_binding_size)
                .min(limits.max_buffer_size),
        }
    }

    /// With other matrices, and their usual tiles.
    pub fn with_matrix(self, matrix: Matrix) -> Self {
        let tiles = Tiles { wide: Tiles::wides(Some(matrix))[0], ..self.tiles };
        Self { matrix: Some(matrix), tiles, ..self }
    }
}

#[cfg(test)]
impl Abilities {
    /// Those of an imagined adapter, for tests that open none.
    pub fn imagined(matrix: Option<Matrix>) -> Self {
        Self {
            int8_dots: false,
            matrix,
            subgroup_varies: false,
            attention_tiles: true,
            packed_tiles: false,
            tiles: Tiles::usual(matrix, false),
            is_large: false,
            submission_work: u64::MAX,
            unwaited_rows: usize::MAX,
            unroll: matrix.is_some(),
            compiles_ahead: true,
            timestamps: false,
            volatile: false,
            binding_bytes: 128 << 20,
            first_state_bytes: 128 << 20,
        }
    }
}

/// The sizes that a compiler may give a subgroup. wgpu reports a range on Metal, but Apple's GPUs all have 32.
fn subgroup_sizes(info: &wgpu::AdapterInfo) -> Vec<usize> {
    let range = info.subgroup_min_size as usize..=info.subgroup_max_size as usize;
    match info.backend {
        Backend::Metal if info.name.starts_with("Apple") => vec![32],
        Backend::Metal => Vec::new(),
        _ if range.start() == range.end() => range.collect(),
        _ => [32, 64].into_iter().filter(|size| range.contains(size)).collect(),
    }
}

/// The matrices that kernels can be written for, with each size of subgroup that the driver may choose.
pub fn matrices_of(adapter: &Adapter) -> Vec<Matrix> {
    if !adapter.features().contains(MATRIX_FEATURES) {
        return Vec::new();
    }
    let shapes = adapter.cooperative_matrix_properties();
    let has_shape = |size: usize| {
        shapes.iter().any(|shape| {
            [shape.m_size, shape.n_size, shape.k_size] == [size as u32; 3]
                && (shape.ab_type, shape.cr_type) == (CooperativeScalarType::F16, CooperativeScalarType::F32)
        })
    };
    let room = adapter.limits().max_compute_workgroup_storage_size;
    let suits = |matrix: &Matrix| {
        // Each lane takes at least four of a matrix's 16 columns of results.
        has_shape(matrix.size)
            && (matrix.size..=4 * matrix.size).contains(&matrix.subgroup)
            && matrix.workgroup_bytes() <= room
    };
    let best_with = |subgroup| [16, 8].map(|size| Matrix { size, subgroup }).into_iter().find(suits);
    subgroup_sizes(&adapter.get_info()).into_iter().filter_map(best_with).collect()
}

/// Which adapter to open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AdapterChoice {
    /// The best, unless that is a software renderer.
    Hardware,
    /// The best of any kind.
    Any,
    /// By its place among them all, from the best on.
    Numbered(usize),
}

impl AdapterChoice {
    pub(crate) fn adapter(self) -> Result<Adapter, Error> {
        let adapters = ranked();
        let first = adapters.first().ok_or(Error::NoAdapter)?;
        match self {
            Self::Hardware if first.get_info().device_type == DeviceType::Cpu => {
                Err(Error::OnlySoftware { name: first.get_info().name })
            }
            Self::Hardware | Self::Any => Ok(first.clone()),
            Self::Numbered(number) => adapters
                .get(number)
                .cloned()
                .ok_or_else(|| Error::NoSuchAdapter { number, known: names(&adapters).join(", ") }),
        }
    }

    /// The graphics cards beside the best. A card that two drivers offer counts once.
    pub fn other_cards() -> Vec<Self> {
        let mut buses = HashSet::new();
        let is_new_card = |(_, adapter): &(usize, Adapter)| {
            let info = adapter.get_info();
            info.device_type == DeviceType::DiscreteGpu && buses.insert(info.device_pci_bus_id)
        };
        ranked()
            .into_iter()
            .enumerate()
            .filter(is_new_card)
            .skip(1)
            .map(|(nth, _)| Self::Numbered(nth))
            .collect()
    }

    /// Each adapter's number and name.
    pub(crate) fn names() -> Vec<String> {
        names(&ranked())
    }
}

fn names(adapters: &[Adapter]) -> Vec<String> {
    adapters
        .iter()
        .enumerate()
        .map(|(nth, adapter)| format!("gpu:{nth} ({})", adapter.get_info().name))
        .collect()
}

fn ranked() -> Vec<Adapter> {
    native::prepare();
    let instance = wgpu::Instance::new(wgpu::InstanceDescriptor {
        backends: BACKENDS,
        flags: wgpu::InstanceFlags::empty(),
        ..wgpu::InstanceDescriptor::new_without_display_handle()
    });
    let rank = |adapter: &Adapter| {
        let info = adapter.get_info();
        let kind = match info.device_type {
            DeviceType::DiscreteGpu => 0,
            DeviceType::IntegratedGpu => 1,
            DeviceType::VirtualGpu | DeviceType::Other => 2,
            DeviceType::Cpu => 3,
        };
        (kind, std::cmp::Reverse(memory(adapter)))
    };
    let mut adapters = pollster::block_on(instance.enumerate_adapters(BACKENDS));
    adapters.sort_by_key(rank);
    adapters
}

/// Most of the card's own memory, or of the share of the machine's that a GPU without any may take.
pub fn memory(adapter: &Adapter) -> u64 {
    usable_memory(native::heap(adapter), adapter.get_info().device_type, hf2q_graph::host_memory())
}

/// [`memory`], or less if other programs hold so much that the driver's budget is lower.
pub fn available_memory(adapter: &Adapter) -> u64 {
    within_budget(memory(adapter), native::budget(adapter))
}

/// Most of what the system lets a card map of the host's memory.
pub fn pinned_memory(adapter: &Adapter) -> u64 {
    native::host_heap(adapter).map_or(0, |heap| heap / 16 * 15)
}

fn within_budget(memory: u64, budget: Option<u64>) -> u64 {
    // The display's share is already out of a budget, so the margin is only for the driver.
    budget.map_or(memory, |budget| memory.min(budget / 16 * 15))
}

fn usable_memory(heap: Option<u64>, device_type: DeviceType, host: u64) -> u64 {
    let Some(heap) = heap else { return host / 2 };
    let is_unified = matches!(device_type, DeviceType::IntegratedGpu | DeviceType::Cpu);
    let limit = if is_unified { heap.min(host) } else { heap };
    // A context that is cut to fit may fill all of this, so the driver and the display need the rest.
    limit / 8 * 7
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_other_programs_hold_is_left_to_them() {
        let cases = [("an idle card", Some(63), 56), ("a desktop", Some(48), 45), ("no budget", None, 56)];
        for (why, budget, want) in cases {
            assert_eq!(within_budget(56 << 30, budget.map(|budget: u64| budget << 30)), want << 30, "{why}");
        }
    }

    #[test]
    fn a_model_may_take_seven_eighths_of_what_the_driver_allows() {
        let cases = [
            ("a Mac", 96, DeviceType::IntegratedGpu, 128, 84),
            ("a container with less than the driver sees", 64, DeviceType::IntegratedGpu, 16, 14),
            ("a card with more than its host", 80, DeviceType::DiscreteGpu, 32, 70),
        ];
        for (why, heap, device_type, host, want) in cases {
            assert_eq!(usable_memory(Some(heap << 30), device_type, host << 30), want << 30, "{why}");
        }
    }
}
