//! Every case in every variant. This suits a real adapter, and takes a software one many minutes.

use hf2q_graph::check;
use hf2q_quant::BlockType;

use crate::{as_on_metal, assert_narrow_steps_are_exact, assert_passes, best, plain, types};

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn every_operation_matches_the_interpreter() {
    assert_passes(best(), check::operation_cases());
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn every_shape_of_every_type_matches_the_interpreter() {
    assert_passes(best(), BlockType::ALL.into_iter().flat_map(check::weight_cases));
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn the_lesser_kernels_run_every_type() {
    for options in [as_on_metal(), plain()] {
        let operations = check::operation_cases()
            .into_iter()
            .filter(|case| case.name.contains("f16") || case.name.contains("q4_k"));
        assert_passes(options, operations.chain(types::cases(1)).chain(check::weight_cases(BlockType::Q4K)));
    }
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn narrow_steps_of_each_kind_of_state_have_the_bits_of_one_row() {
    let names = [
        "decoder, f32",
        "delta rule, large heads",
        "scan, large heads",
        "attention, values inside keys, the largest entries, f16",
        "attention, large heads in a window, f16",
        "latent attention, chosen blocks, f16",
        "latent attention, all of short blocks, f16",
        "attention to chosen blocks, a few blocks, f16",
        "folded weights, heads in another order",
    ];
    for name in names {
        assert_narrow_steps_are_exact(best(), name);
    }
    assert_narrow_steps_are_exact(as_on_metal(), "decoder, q4_k");
}
