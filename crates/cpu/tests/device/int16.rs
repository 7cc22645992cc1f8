//! Matmuls with 16-bit floats on a CPU that allows 16-bit integers, and the biases that an encoder fuses.

use hf2q_cpu::{Cpu, Isa};
use hf2q_graph::check::{self, Random};
use hf2q_graph::{Activation, Graph, Interpreter, KvType, Routing, Tap, Weight};
use hf2q_quant::BlockType;

use crate::exactness::bits;
use crate::matmul::multiply;
use crate::{every_isa, supported_isas};

pub const HALVES: [BlockType; 2] = [BlockType::F16, BlockType::BF16];
/// What rounding one operand to f16 would cost.
const F16_ROUNDING: f64 = 4.3e-8;

#[test]
fn it_errs_less_than_rounding_the_inputs_to_f16() {
    let mut random = Random::new(1);
    let cases = [
        ("one row", 1, [200, 128], true),
        ("a ragged tile, panel and slab", 13, [33, 640], true),
        ("two bundles", 260, [3, 256], true),
        ("no whole blocks, so in f32", 5, [33, 160], false),
    ];
    for ty in HALVES {
        for (why, rows, shape, is_rounded) in cases {
            let weight = random.matrix(ty, shape);
            let inputs = random.values(rows * shape[1], 1.0);
            let want = multiply(&Interpreter, &weight, &inputs);
            let expected = if is_rounded { 1e-9..F16_ROUNDING } else { 0.0..1e-11 };
            for cpu in every_isa().map(Cpu::allowing_int16) {
                let error = check::nmse(&multiply(&cpu, &weight, &inputs), &want);
                assert!(expected.contains(&error), "{why}, {ty}, {cpu}: NMSE {error:e}");
            }
        }
    }
}

/// Parallel blocks have the largest sum, and a lone number has the largest code.
#[test]
fn no_block_overflows_and_a_nan_is_not_rounded_away() {
    let lone = |value| std::array::from_fn(|column| if column == 5 { value } else { 0.0 });
    let blocks: [[f32; 128]; 6] =
        [[3.0; 128], [-3.0; 128], lone(7.0), lone(-60_000.0), lone(1e-30), [0.0; 128]];
    let weight = Weight::encode("extreme", BlockType::F16, [6, 128], blocks.as_flattened());
    let want = multiply(&Interpreter, &weight, blocks.as_flattened());
    for cpu in every_isa().map(Cpu::allowing_int16) {
        for (got, want) in multiply(&cpu, &weight, blocks.as_flattened()).into_iter().zip(&want) {
            assert!((got - want).abs() <= 4e-4 * want.abs() + 1e-20, "{cpu}: {got}, not {want}");
        }
        assert!(multiply(&cpu, &weight, &lone(f32::NAN)).iter().all(|x| x.is_nan()), "{cpu}");
    }
}

/// With a tap on each value, nothing is fused.
fn encoder_layer() -> Graph {
    let r = &mut Random::new(2);
    Graph::build(|g| {
        let mut taps = (0..).map(Tap::Block);
        let mut tap = || taps.next().unwrap();
        let x = g.input(128).layer_norm(&r.vector(128), None, 1e-5).tapped(tap());
        let x = x.bias(Some(&r.vector(128)));
        let [up, down, head] =
            [[256, 128], [128, 256], [21, 128]].map(|shape| r.matrix(BlockType::F16, shape));
        let h = x.matmul(&up).tapped(tap()).bias(Some(&r.vector(256))).tapped(tap());
        let h = h.activate(Activation::Gelu).matmul(&down).tapped(tap());
        let x = x + h.bias(Some(&r.vector(128))).tapped(tap());
        let routed =
            x.routed_matmul(x.slice(0..3).route(Routing::top(3)), &r.matrix(BlockType::BF16, [15, 128]));
        x.matmul(&head).tapped(tap()).bias(Some(&r.vector(21))).concat(routed)
    })
}

#[test]
fn neither_fusing_nor_steps_threads_or_vector_units_change_a_bit() {
    let unfused = encoder_layer();
    let fused = unfused.with_taps(&[]);
    let want = bits(&Cpu::new(None, Some(1)).allowing_int16(), &unfused, KvType::F16, &[vec![30]]);
    // The portable path may lack a fused multiply-add, so it stands in only where it is the best.
    for isa in supported_isas().filter(|&isa| isa != Isa::Portable).chain([Isa::best(None)]) {
        let cpu = Cpu::new(Some(isa), Some(3)).allowing_int16();
        assert!(bits(&cpu, &fused, KvType::F16, &[vec![1], vec![2], vec![4], vec![23]]) == want, "{cpu}");
    }
}
