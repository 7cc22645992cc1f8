//! Checks every variant of every kernel without a GPU.

use std::collections::HashSet;

use hf2q_graph::check::{Random, Trial, decoder, hybrid, operation_cases};
use hf2q_graph::{Activation, Graph, KvType, Mask, Routing, Rows, Weight};
use hf2q_quant::BlockType;
use naga::back::msl;
use naga::valid::{Capabilities, ValidationFlags, Validator};

use super::fusion::fuse;
use crate::device::adapter::Abilities;
use crate::device::tiles::{MANY_OUTPUTS, Matrix, TileChoice, Tiles, prefill_rows};
use crate::kernels::launch::{Grid, Launch};
use crate::kernels::pairs::{MOST_BINDINGS, PAIR, must_stay_in_order};
use crate::kernels::step::{StepLayout, StepShape};
use crate::kernels::task::Mode;
use crate::kernels::templates::source_of;
use crate::kernels::{GpuKernel, KernelSetting};
use crate::weights::expert_cache::CacheLayout;

pub(super) fn apple() -> Abilities {
    Abilities::imagined(Some(Matrix::APPLE))
}

fn nvidia() -> Abilities {
    Abilities {
        int8_dots: true,
        packed_tiles: true,
        is_large: true,
        ..Abilities::imagined(Some(Matrix { size: 16, subgroup: 32 }))
    }
}

/// RDNA, where the driver chooses 64 lanes.
pub(super) fn amd() -> Abilities {
    Abilities { subgroup_varies: true, ..nvidia().with_matrix(Matrix { size: 16, subgroup: 64 }) }
}

fn kernels(graph: &Graph, abilities: Abilities, kv_type: KvType, mode: Mode) -> Vec<GpuKernel> {
    kernels_caching(graph, abilities, kv_type, mode, &CacheLayout::default())
}

fn kernels_caching(
    graph: &Graph,
    abilities: Abilities,
    kv_type: KvType,
    mode: Mode,
    experts: &CacheLayout,
) -> Vec<GpuKernel> {
    let step = &StepLayout::new(graph, abilities);
    let setting = KernelSetting {
        graph,
        abilities,
        kv_type,
        pages: 40,
        window_pages: 40,
        mode,
        limits: Trial::LIMITS,
        step,
        experts,
    };
    setting.kernels_of(&fuse(setting)).unwrap()
}

pub(super) fn validated(kernel: &GpuKernel) -> Result<(naga::Module, naga::valid::ModuleInfo), String> {
    let source = source_of(kernel).map_err(|error| error.to_string())?;
    let module = naga::front::wgsl::parse_str(&source).map_err(|error| error.emit_to_string(&source))?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::all())
        .validate(&module)
        .map_err(|error| error.emit_to_string(&source))?;
    Ok((module, info))
}

/// With the options that wgpu gives naga for a module without runtime checks.
pub(super) fn translated(
    module: &naga::Module,
    info: &naga::valid::ModuleInfo,
    bindings: usize,
) -> Result<String, String> {
    let bindings = bindings as u8;
    let target = |nth: u8| {
        let binding = naga::ResourceBinding { group: 0, binding: nth.into() };
        (binding, msl::BindTarget { buffer: Some(nth), mutable: true, ..Default::default() })
    };
    let resources = msl::EntryPointResources {
        resources: (0..bindings).map(target).collect(),
        immediates_buffer: Some(bindings),
        sizes_buffer: Some(bindings + 1),
    };
    let options = msl::Options {
        lang_version: (3, 2),
        per_entry_point_map: [("main".to_owned(), resources)].into(),
        fake_missing_bindings: false,
        bounds_check_policies: Default::default(),
        zero_initialize_workgroup_memory: false,
        force_loop_bounding: false,
        emit_int_div_checks: false,
        ..Default::default()
    };
    let written = msl::write_string(module, info, &options, &Default::default());
    let (source, translation) = written.map_err(|error| error.to_string())?;
    translation.entry_point_names[0].as_ref().map_err(|error| error.to_string())?;
    Ok(source)
}

fn workgroup_bytes(module: &naga::Module, info: &naga::valid::ModuleInfo) -> u32 {
    workgroup_variables(module, info).iter().sum()
}

/// The bytes of each that the kernel uses.
pub(super) fn workgroup_variables(module: &naga::Module, info: &naga::valid::ModuleInfo) -> Vec<u32> {
    let variables = module.global_variables.iter().filter(|(handle, variable)| {
        variable.space == naga::AddressSpace::WorkGroup && !info.get_entry_point(0)[*handle].is_empty()
    });
    variables.map(|(_, variable)| module.types[variable.ty].inner.size(module.to_ctx())).collect()
}

fn check(kernel: &GpuKernel, abilities: Abilities) -> Result<(), String> {
    let (module, info) = validated(kernel)?;
    let bytes = workgroup_bytes(&module, &info);
    let threads = module.entry_points[0].workgroup_size[0];
    if bytes > abilities.matrix.map_or(32 << 10, Matrix::workgroup_bytes)
        || threads > if abilities.int8_dots { 512 } else { 256 }
        || kernel.bindings.len() > MOST_BINDINGS
    {
        return Err(format!(
            "{bytes} shared bytes, {threads} threads and {} bindings",
            kernel.bindings.len()
        ));
    }
    // Metal has no larger matrices.
    if abilities.matrix.is_none_or(|matrix| matrix.size == 8) {
        translated(&module, &info, kernel.bindings.len())?;
    }
    Ok(())
}

/// Checks each kernel of each graph, leaving out those that differ from another only in sizes.
fn check_kernels(abilities: Abilities, graphs: impl IntoIterator<Item = (String, Graph, KvType)>) {
    check_kernels_with(check, abilities, graphs);
}

fn check_kernels_with(
    check: impl Fn(&GpuKernel, Abilities) -> Result<(), String>,
    abilities: Abilities,
    graphs: impl IntoIterator<Item = (String, Graph, KvType)>,
) {
    let mut seen = HashSet::new();
    for (name, graph, kv_type) in graphs {
        for mode in Mode::up_to(Trial::LIMITS.rows, Trial::LIMITS.outputs) {
            for kernel in kernels(&graph, abilities, kv_type, mode) {
                let novel =
                    features(&kernel).into_iter().filter(|feature| seen.insert(feature.clone())).count();
                if novel > 0
                    && let Err(fault) = check(&kernel, abilities)
                {
                    panic!("{} for {name}, {mode:?}: {fault}", kernel.template);
                }
            }
        }
    }
}

/// What decides which lines a kernel is made of, and how much of a workgroup's memory it takes.
fn features(kernel: &GpuKernel) -> Vec<String> {
    let argument = |name: &str| kernel.arguments.get_attr(name).unwrap();
    if kernel.template == PAIR {
        return vec![kernel.key.clone()];
    }
    let outline = |value: minijinja::Value| value.to_string().replace(|c: char| c.is_ascii_digit(), "");
    let flags = [
        "routed",
        "eps",
        "kv",
        "fours",
        "history",
        "sinks",
        "latent",
        "reach",
        "relative_bias",
        "chosen",
        "stride",
        "score",
        "fixed",
        "result",
    ];
    let sizes = ["key_dim", "tile_rows", "tile_outputs", "each", "joined", "split", "threads", "is_staged"]
        .map(|name| argument(name).to_string());
    let mut features =
        vec![format!("{} {:?} {sizes:?}", kernel.template, flags.map(|name| outline(argument(name))))];
    let each = |name| argument(name).try_iter().into_iter().flatten();
    features.extend(each("formulas").chain(each("epilogues")).map(outline));
    features.extend(
        each("weights").map(|weight| format!("{} {}", kernel.template, weight.get_attr("ty").unwrap())),
    );
    features
}

fn operations() -> impl Iterator<Item = (String, Graph, KvType)> {
    operation_cases().into_iter().map(|case| (case.name, case.graph, case.kv_type))
}

fn zeros(ty: BlockType, rows: usize) -> Weight {
    Weight::new("zeros", ty, [rows, 256], vec![0; rows * ty.row_bytes(256)])
}

/// Matmuls of every type, as many to a kernel as it takes, and experts with few and with many picks.
fn matmuls() -> impl Iterator<Item = (String, Graph, KvType)> {
    let dense = Graph::build(|g| {
        let x = g.input(256);
        BlockType::ALL.into_iter().fold(x, |sum, ty| sum + x.matmul(&zeros(ty, 256)))
    });
    let routed = [2, 16].map(|experts| {
        Graph::build(|g| {
            let x = g.input(256);
            let route = x.slice(0..experts).route(Routing::top(2));
            let [gate, up] = [0, 1].map(|_| x.routed_matmul(route, &zeros(BlockType::IQ4XS, experts * 256)));
            gate.gate(Activation::Silu, up).routed_matmul(route, &zeros(BlockType::MXFP4, experts * 16))
        })
    });
    let thin = Graph::build(|g| {
        g.input(256).repeat(4).rms(1e-6).matmul(&Weight::encode(
            "thin",
            BlockType::F32,
            [1, 1024],
            &[0.0; 1024],
        ))
    });
    routed.into_iter().chain([thin, dense]).map(|graph| ("matmuls".to_owned(), graph, KvType::F16))
}

/// Unrolled kernels are slow to check, and are made of the same lines.
pub(super) fn rolled(abilities: Abilities) -> Abilities {
    Abilities { unroll: false, ..abilities }
}

#[test]
fn plain_kernels_are_valid_and_translate_to_metal() {
    check_kernels(Abilities { int8_dots: true, ..Abilities::imagined(None) }, matmuls());
}

#[test]
fn apple_kernels_are_valid_and_translate_to_metal() {
    check_kernels(rolled(apple()), operations().chain(matmuls()));
}

#[test]
fn kernels_that_read_in_place_are_valid_and_translate_to_metal() {
    let tiles = Tiles { in_place: true, ..apple().tiles };
    check_kernels(Abilities { tiles, ..rolled(apple()) }, matmuls());
}

#[test]
fn unrolled_kernels_are_valid_and_translate_to_metal() {
    check_kernels(apple(), operations().filter(|(name, ..)| name == "decoder, q4_k"));
}

/// A virtual machine's GPU may lack matrices, but its compiler takes them.
#[test]
#[cfg(target_vendor = "apple")]
#[ignore = "needs Metal"]
fn apples_compiler_takes_every_kernel() {
    use objc2_metal::MTLDevice;

    let adapter = crate::AdapterChoice::Any.adapter().unwrap();
    #[allow(unsafe_code)]
    // SAFETY: the device is live while `adapter` is, and is not destroyed here.
    let device = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() }.unwrap().raw_device().clone();
    let compile = |kernel: &GpuKernel, _| {
        let (module, info) = validated(kernel)?;
        let source =
            objc2_foundation::NSString::from_str(&translated(&module, &info, kernel.bindings.len())?);
        device.newLibraryWithSource_options_error(&source, None).map(drop).map_err(|error| error.to_string())
    };
    for in_place in [false, true] {
        let tiles = Tiles { in_place, small_attention: in_place, ..apple().tiles };
        check_kernels_with(compile, Abilities { tiles, ..apple() }, operations().chain(matmuls()));
    }
}

#[test]
fn kernels_on_a_split_kv_cache_are_valid_and_translate_to_metal() {
    // A page of f16 keys has 8 KiB, so that 40 pages take three buffers.
    let graph = Graph::build(|g| {
        let x = g.input(64);
        x.attend(g.kv_cache(x, x), Mask::Causal)
    });
    for abilities in [apple(), nvidia()] {
        let abilities = Abilities { binding_bytes: 128 << 10, ..rolled(abilities) };
        let decode = kernels(&graph, abilities, KvType::F16, Mode::of(1, 1));
        assert!(decode.iter().any(|kernel| source_of(kernel).unwrap().contains("fn split_")));
        check_kernels(abilities, KvType::ALL.map(|kv_type| (kv_type.to_string(), graph.clone(), kv_type)));
    }
}

#[test]
fn nvidia_kernels_are_valid() {
    let uses_matrices = |(_, _, kv_type): &(String, Graph, KvType)| *kv_type != KvType::F32;
    check_kernels(rolled(nvidia()), operations().filter(uses_matrices).chain(matmuls().take(2)));
}

#[test]
fn the_published_shape_of_latent_attention_fits_a_workgroup() {
    let graph = Graph::build(|g| {
        let x = g.input(20 * 576);
        x.heads(20).attend(g.latent_kv_cache(x.slice(0..576), 512), hf2q_graph::Mask::Causal)
    });
    for abilities in [nvidia(), amd()] {
        check_kernels(abilities, [("GLM-4.7-Flash".to_owned(), graph.clone(), KvType::F16)]);
    }
}

#[test]
fn kernels_for_64_lanes_are_valid() {
    let uses_matrices =
        |(name, ..): &(String, Graph, KvType)| name.starts_with("attention") && name.ends_with("f16");
    check_kernels(rolled(amd()), operations().filter(uses_matrices).chain(matmuls().take(2)));
}

#[test]
fn every_choice_of_tiles_is_valid_for_long_rows() {
    let graph = Graph::build(|g| {
        let gated = |outputs: usize| {
            let x = g.input(256).repeat(32).rms(1e-6);
            let bytes = || vec![0; outputs * BlockType::Q4K.row_bytes(8192)];
            let [gate, up] =
                [0, 1].map(|_| x.matmul(&Weight::new("zeros", BlockType::Q4K, [outputs, 8192], bytes())));
            gate.gate(Activation::Silu, up)
        };
        gated(16).concat(gated(MANY_OUTPUTS + 16))
    });
    for usual in [rolled(apple()), rolled(nvidia()), rolled(amd())] {
        let mut seen = HashSet::new();
        for tiles in usual.tiles.variants(usual.matrix) {
            let abilities = Abilities { tiles, ..usual };
            let all = Mode::up_to(512, 0)
                .into_iter()
                .flat_map(|mode| kernels(&graph, abilities, KvType::F16, mode));
            for kernel in all.filter(|kernel| seen.insert(kernel.key.clone())) {
                check(&kernel, abilities).unwrap();
            }
        }
    }
}

#[test]
fn matmul_and_attention_each_have_a_variant_within_12_kb_on_apples_gpus() {
    let matmul = Graph::build(|g| g.input(256).matmul(&zeros(BlockType::Q4K, 256)));
    let attention = |head: usize| {
        Graph::build(|g| {
            let x = g.input(head);
            x.repeat(4).heads(4).attend(g.kv_cache(x, x), Mask::Causal)
        })
    };
    let cases = [
        ("matmul", "matmul_matrix.wgsl", matmul),
        ("Llama's heads", "flash_attention.wgsl", attention(128)),
        ("Qwen3.5's and Gemma 4's heads", "flash_attention.wgsl", attention(256)),
    ];
    let usual = rolled(apple());
    for (why, template, graph) in cases {
        let bytes_with = |tiles| {
            let kernels = kernels(&graph, Abilities { tiles, ..usual }, KvType::F16, Mode::of(320, 320));
            let kernel = kernels.iter().find(|kernel| kernel.template == template).unwrap();
            let (module, info) = validated(kernel).unwrap();
            workgroup_bytes(&module, &info)
        };
        let choices = [TileChoice::Wide, TileChoice::Attention];
        let variants = choices.map(|choice| choice.alternatives(usual.tiles, usual.matrix)).concat();
        let least = variants.into_iter().map(bytes_with).min().unwrap();
        println!("{why}: {} bytes at first, and {least} at least", bytes_with(usual.tiles));
        assert!(least <= 12_000, "{why}: {least} bytes");
    }
}

#[test]
fn a_long_dispatch_is_cut_into_slices_that_cover_it() {
    let launch =
        Launch { rows: Rows::All, grid: Grid::QueryTiles, across: 32, is_divisible: true, work: [0, 8192] };
    let shape = StepShape { rows: 512, outputs: 1, pages: 2048, query_tiles: 8, segments: 1 };
    let mut next = 0;
    let most = 100_000_000_000;
    for slice in launch.slices(shape, most) {
        assert!(slice.first_across == next && slice.multiplications <= most);
        next += slice.workgroups[1];
    }
    assert_eq!((next, launch.slices(StepShape { pages: 8, ..shape }, most).count()), (32, 1));
}

#[test]
fn a_prompts_step_is_sized_by_width_experts_and_the_largest_buffer() {
    let model = |width: usize, experts: usize| {
        Graph::build(|g| {
            let x = g.input(width).slice(0..256);
            let route = x.slice(0..experts).route(Routing::top(8));
            x.routed_matmul(route, &zeros(BlockType::Q8_0, experts)).repeat(64)
        })
    };
    let cases = [
        ("a wide model", model(4096, 8), 2 << 30, 2048),
        ("a narrow one", model(1024, 8), 2 << 30, 8192),
        ("many experts", model(4096, 256), 2 << 30, 4096),
        ("small buffers", model(4096, 256), 20 << 20, 1024),
    ];
    for (why, graph, binding_bytes, rows) in cases {
        assert_eq!(prefill_rows(&graph, binding_bytes), rows, "{why}");
    }
}

#[test]
fn the_kernels_that_draw_are_valid_and_translate_to_metal() {
    let graph = &hybrid();
    let abilities = apple();
    let mode = Mode::of(1, 1);
    let step = &StepLayout::new(graph, abilities);
    let setting = KernelSetting {
        graph,
        abilities,
        kv_type: KvType::F32,
        pages: 1,
        window_pages: 1,
        mode,
        limits: Trial::LIMITS,
        step,
        experts: &CacheLayout::default(),
    };
    for kernel in setting.sampling_kernels().iter() {
        check(kernel, abilities).unwrap();
    }
}

#[test]
fn a_router_and_its_choice_run_beside_the_shared_expert() {
    let r = &mut Random::new(5);
    let graph = Graph::build(|g| {
        let x = g.input(1024).rms(1e-6);
        let route = x.matmul(&r.matrix(BlockType::F32, [8, 1024])).route(Routing::top(2));
        let routed = x.routed_matmul(route, &r.matrix(BlockType::Q8_0, [8 * 16, 1024])).combine(route);
        let shared =
            x.matmul(&r.matrix(BlockType::Q8_0, [32, 1024])).matmul(&r.matrix(BlockType::Q8_0, [16, 32]));
        routed.concat(shared)
    });
    for (abilities, rows) in [(nvidia(), 1), (apple(), 4)] {
        let mut pairs = kernels(&graph, abilities, KvType::F16, Mode::of(rows, rows));
        pairs.retain(|kernel| kernel.template == PAIR);
        let names: Vec<&str> = pairs.iter().map(|pair| &*pair.name).collect();
        let want = [
            "matvec 8 f32, from 1024, beside matvec 32 q8_0, from 1024",
            "route, beside matvec 16 q8_0, from 32",
        ];
        assert_eq!(names, want);
        for pair in pairs.iter() {
            check(pair, abilities).unwrap();
        }
    }
}

#[test]
fn a_layer_decodes_in_six_dispatches() {
    let graph = decoder(BlockType::Q4K);
    let kernels = kernels(&graph, nvidia(), KvType::F16, Mode::of(1, 1));
    // One more makes the first operand. The head takes two: one for the output rows, and its matmul.
    assert_eq!(kernels.len(), 1 + 3 * 6 + 2);
}

#[test]
fn only_a_long_step_fetches_experts_ahead_and_each_part_beside_other_work() {
    let graph = hf2q_graph::check::mixture(&[BlockType::Q8_0; 3], 16);
    let experts = CacheLayout::new(&graph, 0, u64::MAX, u64::MAX);
    for rows in [1, 9, 70, 600] {
        let kernels = kernels_caching(&graph, nvidia(), KvType::F16, Mode::of(rows, 1), &experts);
        for kernel in kernels.iter().filter(|kernel| ["admit.wgsl", "fetch.wgsl"].contains(&kernel.template))
        {
            check(kernel, nvidia()).unwrap();
        }
        let ahead: Vec<_> = kernels.windows(2).filter(|pair| pair[0].launch.starts_a_pass()).collect();
        assert_eq!(ahead.len(), if rows == 600 { 3 * 6 } else { 0 });
        assert!(ahead.iter().all(|pair| !must_stay_in_order(&pair[0], &pair[1])));
    }
}
