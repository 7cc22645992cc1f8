//! Decodes random bytes of every type, which reach codes that no encoder would choose.

use hf2q_graph::check::{Case, Random};
use hf2q_graph::{Graph, Weight};
use hf2q_quant::BlockType;

use crate::{as_on_metal, assert_passes, best, case};

/// Each block is drawn until its values are of a like size, so that none hides another's faults.
fn random_blocks(r: &mut Random, ty: BlockType, shape: [usize; 2]) -> Weight {
    let mut bytes = vec![0; shape[0] * ty.row_bytes(shape[1])];
    let mut values = vec![0.0; ty.block_len()];
    for block in bytes.chunks_mut(ty.block_bytes()) {
        loop {
            block.fill_with(|| r.below(256) as u8);
            ty.decode(block, &mut values);
            if values.iter().all(|value| value.abs() < 4.0) && values.iter().any(|value| value.abs() > 0.25) {
                break;
            }
        }
    }
    Weight::new("random", ty, shape, bytes)
}

/// A case for each `together` types, whose matmuls share a kernel.
pub fn cases(together: usize) -> Vec<Case> {
    let r = &mut Random::new(3);
    let (floats, quantized): (Vec<_>, Vec<_>) = BlockType::ALL.into_iter().partition(|ty| ty.is_float());
    let of_types = |types: &[BlockType]| {
        let graph = Graph::build(|g| {
            let x = g.input(512);
            let matmuls = types.iter().map(|&ty| x.matmul(&random_blocks(r, ty, [40, 512])));
            matmuls.reduce(|a, b| a.concat(b)).unwrap()
        });
        let case = case(
            &format!("random blocks of {types:?}"),
            if types[0].is_float() { 2e-6 } else { 5e-5 },
            graph,
        );
        Case { steps: vec![vec![1], vec![if together == 1 { 20 } else { 70 }]], ..case }
    };
    floats.chunks(together).chain(quantized.chunks(together)).map(of_types).collect()
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn every_type_matches_the_interpreter_in_decoding_and_in_prompts() {
    assert_passes(best(), cases(4));
}

#[test]
#[ignore = "needs a GPU or lavapipe"]
fn every_type_matches_the_interpreter_without_int8_dots() {
    let in_decoding = |case| Case { steps: vec![vec![1]], tolerance: 2e-6, ..case };
    assert_passes(as_on_metal(), cases(4).into_iter().map(in_decoding));
}
