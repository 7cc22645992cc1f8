//! Checks every variant of every kernel without a GPU.

use std::collections::HashSet;

use hf2q_graph::check::{Trial, cases, decoder};
use hf2q_graph::{Graph, KvType};
use hf2q_quant::BlockType;
use naga::back::msl;
use naga::valid::{Capabilities, ValidationFlags, Validator};

use super::{Kernel, Target};
use crate::adapter::{Abilities, Matrix};
use crate::fuse::fuse;
use crate::shaders::source_of;
use crate::step::StepLayout;
use crate::task::Mode;

const PLAIN: Abilities = Abilities {
    int8_dots: false,
    matrix: None,
    packed_tiles: false,
    unroll: false,
    binding_bytes: 128 << 20,
};
const APPLE: Abilities = Abilities { matrix: Some(Matrix { size: 8, subgroup: 32 }), unroll: true, ..PLAIN };
const NVIDIA: Abilities = Abilities {
    int8_dots: true,
    matrix: Some(Matrix { size: 16, subgroup: 32 }),
    packed_tiles: true,
    unroll: true,
    ..PLAIN
};
/// Metal has 31, and wgpu keeps two.
const MOST_BINDINGS: usize = 29;

fn kernels(graph: &Graph, abilities: Abilities, kv_type: KvType, mode: Mode) -> Vec<Kernel> {
    let step = &StepLayout::new(graph, abilities);
    let target = Target { graph, abilities, kv_type, mode, limits: Trial::LIMITS, step };
    fuse(graph, abilities, kv_type, mode).iter().flat_map(|task| target.kernels(task).unwrap()).collect()
}

fn check(kernel: &Kernel, abilities: Abilities) -> Result<(), String> {
    let source = source_of(kernel).map_err(|error| error.to_string())?;
    let module = naga::front::wgsl::parse_str(&source).map_err(|error| error.emit_to_string(&source))?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::all())
        .validate(&module)
        .map_err(|error| error.emit_to_string(&source))?;

    let variables = module.global_variables.iter().filter(|(handle, variable)| {
        variable.space == naga::AddressSpace::WorkGroup && !info.get_entry_point(0)[*handle].is_empty()
    });
    let bytes: u32 =
        variables.map(|(_, variable)| module.types[variable.ty].inner.size(module.to_ctx())).sum();
    let threads = module.entry_points[0].workgroup_size[0];
    if bytes > abilities.matrix.map_or(32 << 10, Matrix::workgroup_bytes)
        || threads > 256
        || kernel.bindings.len() > MOST_BINDINGS
    {
        return Err(format!(
            "{bytes} shared bytes, {threads} threads and {} bindings",
            kernel.bindings.len()
        ));
    }
    // Metal has no larger matrices.
    if abilities.matrix.is_none_or(|matrix| matrix.size == 8) {
        let options =
            msl::Options { lang_version: (3, 0), fake_missing_bindings: true, ..Default::default() };
        let (_, translation) = msl::write_string(&module, &info, &options, &Default::default())
            .map_err(|error| error.to_string())?;
        translation.entry_point_names[0].as_ref().map_err(|error| error.to_string())?;
    }
    Ok(())
}

fn check_every_kernel(abilities: Abilities) {
    let mut seen = HashSet::new();
    for case in cases().into_iter().filter(|case| crate::fuse::supported(&case.graph).is_ok()) {
        // Unrolled kernels are slow to check, and are made of the same lines.
        let abilities = Abilities { unroll: case.name == "decoder, q4_k", ..abilities };
        for mode in Mode::up_to(Trial::LIMITS.rows, Trial::LIMITS.outputs) {
            for kernel in kernels(&case.graph, abilities, case.kv_type, mode) {
                // Sizes change only a kernel's constants.
                let argument = |name| kernel.arguments.get_attr(name).unwrap().to_string();
                let tails = argument("tails").replace(|c: char| c.is_ascii_digit(), "");
                let variant =
                    ["weights", "rows", "eps", "key_dim", "half", "element", "gather"].map(argument);
                if seen.insert((kernel.template, tails, variant, abilities.unroll))
                    && let Err(fault) = check(&kernel, abilities)
                {
                    panic!("{} for {}, {mode:?}: {fault}", kernel.template, case.name);
                }
            }
        }
    }
}

#[test]
fn plain_kernels_are_valid_and_translate_to_metal() {
    check_every_kernel(Abilities { int8_dots: true, ..PLAIN });
}

#[test]
fn apple_kernels_are_valid_and_translate_to_metal() {
    check_every_kernel(APPLE);
}

#[test]
fn nvidia_kernels_are_valid() {
    check_every_kernel(NVIDIA);
}

#[test]
fn a_layer_decodes_in_six_dispatches() {
    let graph = decoder(BlockType::Q4K).layers(0..2).unwrap();
    let kernels = kernels(&graph, NVIDIA, KvType::F16, Mode::of(1, 1));
    // One more makes the first operand.
    assert_eq!(kernels.len(), 1 + 2 * 6);
}
