use hf2q_cpu::{Cpu, Isa};
use hf2q_graph::check::{self, Random, Trial};
use hf2q_graph::{Batch, Device, Graph, Interpreter, KvType, Weight};
use hf2q_quant::BlockType;

fn every_isa() -> impl Iterator<Item = Cpu> {
    Isa::ALL.into_iter().filter(|isa| isa.is_supported()).map(|isa| Cpu::new(Some(isa), Some(2)))
}

fn bits(device: &dyn Device, graph: &Graph, kv_type: KvType, steps: &[Vec<usize>]) -> Vec<u32> {
    Trial::new(device, graph, kv_type)
        .unwrap()
        .run(steps)
        .unwrap()
        .concat()
        .iter()
        .map(|x| x.to_bits())
        .collect()
}

fn multiply(device: &dyn Device, weight: &Weight, rows: &[f32]) -> Vec<f32> {
    let mut batch = Batch::default();
    batch.begin_sequence(0, &[0, 1, 2, 3, 4]);
    rows.chunks(weight.columns()).for_each(|row| batch.push_ready(row, 0, true));
    let graph = Graph::build(|g| g.input(weight.columns()).matmul(weight));
    Trial::new(device, &graph, KvType::F32).unwrap().plan().run(&batch).unwrap().to_vec()
}

#[test]
fn every_case_matches_the_interpreter() {
    let cases = check::cases();
    let mut faults = Vec::new();
    for cpu in every_isa() {
        println!("checking {cpu}");
        faults.extend(cases.iter().filter_map(|case| check::against_interpreter(&cpu, case).err()));
        faults.extend(check::contract(&cpu).err());
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// Seeded ways of cutting sequences of these lengths into ragged steps.
fn random_steps(random: &mut Random, mut lengths: [usize; 3]) -> Vec<Vec<usize>> {
    let mut steps = Vec::new();
    while lengths != [0; 3] {
        let longest = [2, 6, 20, 100][random.below(4)];
        let step = lengths.map(|left| random.below(longest).min(left));
        lengths = [0, 1, 2].map(|sequence| lengths[sequence] - step[sequence]);
        steps.extend((step != [0; 3]).then(|| step.to_vec()));
    }
    steps
}

#[test]
fn a_row_does_not_depend_on_its_step_or_the_threads() {
    let lengths = [200, 70, 30];
    let mut random = Random::new(5);
    for (nth, ty) in BlockType::ALL.into_iter().enumerate() {
        let (graph, kv_type) = (check::decoder(ty).with_taps(&[]), KvType::ALL[nth % 2]);
        for isa in Isa::ALL.into_iter().filter(|isa| isa.is_supported()) {
            let whole = bits(&Cpu::new(Some(isa), Some(1)), &graph, kv_type, &[lengths.to_vec()]);
            let steps = random_steps(&mut random, lengths);
            let cpu = Cpu::new(Some(isa), Some(2 + random.below(3)));
            assert!(bits(&cpu, &graph, kv_type, &steps) == whole, "{ty} on {cpu}, in steps {steps:?}");
        }
    }
}

#[test]
fn neither_taps_nor_the_vector_instructions_change_a_bit() {
    for ty in BlockType::ALL {
        let graph = check::decoder(ty);
        let steps = [vec![21], vec![1, 2]];
        let want = bits(&Cpu::new(None, Some(1)), &graph, KvType::F16, &steps);
        // The portable path may lack a fused multiply-add, so it stands in only where it is the best.
        for cap in Isa::ALL.into_iter().filter(|&isa| isa != Isa::Portable) {
            let cpu = Cpu::new(Some(cap), Some(1));
            assert!(bits(&cpu, &graph.with_taps(&[]), KvType::F16, &steps) == want, "{ty} on {cpu}");
        }
    }
}

/// With nothing lost in rounding the inputs, an int8 kernel must be as close as one in f32.
#[test]
fn inputs_on_the_8_bit_grid_multiply_exactly() {
    let mut random = Random::new(9);
    for ty in BlockType::ALL {
        for (why, rows, shape) in
            [("packed", 3, [33, 1280]), ("unpacked", 21, [33, 1280]), ("two items", 270, [5, 256])]
        {
            let weight = random.matrix(ty, shape);
            let mut inputs = vec![0.0; rows * shape[1]];
            for block in inputs.chunks_mut(ty.block_len().max(32)) {
                let scale = 0.5f32.powi(random.below(4) as i32);
                block.fill_with(|| (random.below(255) as f32 - 127.0) * scale);
                block[random.below(32)] = 127.0 * scale;
            }
            let want = multiply(&Interpreter, &weight, &inputs);
            for cpu in every_isa() {
                let error = check::nmse(&multiply(&cpu, &weight, &inputs), &want);
                assert!(error < 1e-11, "{why}, {ty}, {cpu}: NMSE {error:e}");
            }
        }
    }
}

/// Inputs of ±127 round without error, and with extreme codes they reach the limit of a 16-bit sum.
#[test]
fn extreme_codes_and_inputs_do_not_overflow() {
    for ty in BlockType::ALL.into_iter().filter(|ty| !ty.is_float()) {
        for byte in [0x00, 0x7f, 0x80, 0xff] {
            let mut block = vec![byte; ty.block_bytes()];
            let scales = match ty {
                BlockType::Q6K => 208..210,
                BlockType::Q4_0 | BlockType::Q5_0 | BlockType::Q8_0 => 0..2,
                _ => 0..4,
            };
            block[scales].iter_mut().for_each(|half| *half = 0x30);
            if ty == BlockType::Q6K {
                block[192..208].fill(0x80);
            }
            let weight = Weight::new("extreme", ty, [1, ty.block_len()], block);
            for input in [127.0, -127.0] {
                let row = vec![input; ty.block_len()];
                let want = multiply(&Interpreter, &weight, &row);
                for cpu in every_isa() {
                    let got = multiply(&cpu, &weight, &row);
                    assert!(
                        check::nmse(&got, &want) < 1e-10,
                        "{ty}, {byte:#x} × {input} on {cpu}: {got:?}, {want:?}"
                    );
                }
            }
        }
    }
}

#[test]
fn zeros_stay_zeros_and_a_nan_is_not_rounded_away() {
    for ty in BlockType::ALL {
        let weight = Random::new(1).matrix(ty, [1, 256]);
        for cpu in every_isa() {
            let mut row = [0.0; 256];
            assert_eq!(multiply(&cpu, &weight, &row), [0.0], "{ty} on {cpu}");
            row[3] = f32::NAN;
            assert!(multiply(&cpu, &weight, &row)[0].is_nan(), "{ty} on {cpu}");
        }
    }
}
