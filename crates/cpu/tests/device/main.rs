mod allocation;
mod digest;
mod exactness;
mod int16;
mod matmul;

use hf2q_cpu::{Cpu, Isa};
use hf2q_graph::{KvType, check};
use hf2q_quant::BlockType;

fn supported_isas() -> impl Iterator<Item = Isa> {
    Isa::ALL.into_iter().filter(|isa| isa.is_supported())
}

fn every_isa() -> impl Iterator<Item = Cpu> {
    supported_isas().map(|isa| Cpu::new(Some(isa), Some(2)))
}

/// Fusing and routing are the same for all types, whose own arithmetic `matmul` holds more tightly.
#[test]
fn every_case_matches_the_interpreter() {
    let types = [BlockType::F32, BlockType::BF16, BlockType::Q5_0, BlockType::Q4K];
    let mut cases = check::operation_cases();
    cases.extend(types.into_iter().flat_map(check::weight_cases));
    let mut faults = Vec::new();
    for cpu in every_isa() {
        println!("checking {cpu}");
        faults.extend(cases.iter().filter_map(|case| check::against_interpreter(&cpu, case).err()));
        faults.extend(check::contract(&cpu).err());
        for kv_type in [KvType::F32, KvType::F16] {
            faults.extend(check::mutual_rows_against_interpreter(&cpu, kv_type).err());
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
