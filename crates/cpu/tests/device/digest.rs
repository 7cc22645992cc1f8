//! A little of every kernel, which is quick even in an emulator. Conformance compares the digests that this
//! prints on x86 with those that it prints on Arm.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use hf2q_cpu::{Cpu, Isa};
use hf2q_graph::check::{self, Random};
use hf2q_graph::{Activation, Graph, KvType, Mask};
use hf2q_quant::BlockType;

use crate::exactness::bits;
use crate::matmul::{multiply, random_blocks};
use crate::{int16, supported_isas};

/// The portable path may lack a fused multiply-add, so it is left out.
fn agree(name: &str, compute: impl Fn(&Cpu) -> Vec<u32>) {
    let mut first = None;
    for isa in supported_isas().filter(|&isa| isa != Isa::Portable) {
        let digest =
            BuildHasherDefault::<DefaultHasher>::default().hash_one(compute(&Cpu::new(Some(isa), Some(1))));
        assert_eq!(*first.get_or_insert(digest), digest, "{name} with {isa}");
        println!("digest with {isa}: {name}: {digest:016x}");
    }
}

#[test]
fn every_tile_of_every_type_agrees_on_every_vector_unit() {
    let mut random = Random::new(2);
    for ty in BlockType::ALL {
        // Float types have no slabs to cross.
        let columns = if ty.is_float() { 160 } else { 768 };
        let weight = random_blocks(&mut random, ty, [16, columns]);
        let inputs = random.values(11 * columns, 1.0);
        agree(&ty.to_string(), |cpu| {
            let outputs = [1, 2, 7, 10, 11].map(|rows| multiply(cpu, &weight, &inputs[..rows * columns]));
            outputs.concat().into_iter().map(f32::to_bits).collect()
        });
    }
}

#[test]
fn matmuls_in_int16_agree_on_every_vector_unit() {
    let mut random = Random::new(3);
    for ty in int16::HALVES {
        let weight = random.matrix(ty, [16, 512]);
        let inputs = random.values(11 * 512, 1.0);
        agree(&format!("{ty} in int16"), |cpu| {
            let cpu = cpu.clone().allowing_int16();
            let outputs = [1, 2, 11].map(|rows| multiply(&cpu, &weight, &inputs[..rows * 512]));
            outputs.concat().into_iter().map(f32::to_bits).collect()
        });
    }
}

fn attention_and_activations() -> Graph {
    Graph::build(|g| {
        let x = g.input(48);
        let seen =
            x.heads(2).attend(g.kv_cache(x.slice(0..24).heads(1), x.slice(9..48).heads(1)), Mask::Causal);
        let activations = [Activation::Silu, Activation::Gelu, Activation::GeluTanh, Activation::Tanh];
        activations.into_iter().fold(seen, |all, activation| all.concat(x.gate(activation, x)))
    })
}

#[test]
fn the_operations_agree_on_every_vector_unit() {
    let graphs = [
        ("attention", attention_and_activations(), 70),
        ("hybrid", check::hybrid(), 6),
        ("sparse", check::sparse(), 9),
    ];
    for (name, graph, rows) in graphs {
        for kv_type in KvType::ALL {
            agree(&format!("{name} in {kv_type}"), |cpu| {
                bits(cpu, &graph, kv_type, &[vec![rows], vec![1, 2]])
            });
        }
    }
}
