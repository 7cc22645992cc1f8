//! Each type's matmuls. Weights are random bytes, which reach codes that no encoder would choose.

use hf2q_cpu::{Cpu, Isa};
use hf2q_graph::check::{self, Random, Trial};
use hf2q_graph::{Batch, Device, Graph, Interpreter, KvType, Routing, Weight};
use hf2q_quant::BlockType;

use crate::{every_isa, supported_isas};

fn run(device: &dyn Device, graph: &Graph, width: usize, rows: &[f32]) -> Vec<f32> {
    let mut batch = Batch::default();
    batch.begin_sequence(0, &[0, 1, 2, 3, 4]);
    for row in rows.chunks(width) {
        batch.push_ready(row, 0, true);
    }
    Trial::new(device, graph, KvType::F32).unwrap().plan().run(&batch).unwrap().to_vec()
}

pub fn multiply(device: &dyn Device, weight: &Weight, rows: &[f32]) -> Vec<f32> {
    run(device, &Graph::build(|g| g.input(weight.columns()).matmul(weight)), weight.columns(), rows)
}

/// Keeps only blocks of moderate size, so that each counts in a sum.
pub fn random_blocks(random: &mut Random, ty: BlockType, shape: [usize; 2]) -> Weight {
    let mut bytes = Vec::new();
    let mut block = vec![0; ty.block_bytes()];
    let mut values = vec![0.0; ty.block_len()];
    let mut blocks = Vec::new();
    while blocks.len() < (shape[0] * shape[1] / ty.block_len()).min(300) {
        block.fill_with(|| random.below(256) as u8);
        ty.decode(&block, &mut values);
        if values.iter().all(|x| x.abs() < 8.0) && values.iter().any(|x| x.abs() > 0.01) {
            blocks.push(block.clone());
        }
    }
    for _ in 0..shape[0] * shape[1] / ty.block_len() {
        bytes.extend_from_slice(&blocks[random.below(blocks.len())]);
    }
    Weight::new("random blocks", ty, shape, bytes)
}

/// Inputs that round to 8 bits without error, in blocks of any length up to `block_len`.
fn on_the_grid(random: &mut Random, count: usize, block_len: usize) -> Vec<f32> {
    let mut inputs = vec![0.0; count];
    for block in inputs.chunks_mut(block_len) {
        let scale = 0.5f32.powi(random.below(4) as i32);
        block.fill_with(|| (random.below(255) as f32 - 127.0) * scale);
        for run in block.chunks_mut(16) {
            run[random.below(16)] = 127.0 * scale;
        }
    }
    inputs
}

/// With nothing lost in rounding the inputs, an int8 kernel must be as close as one in f32.
#[test]
fn inputs_on_the_8_bit_grid_multiply_exactly() {
    let mut random = Random::new(9);
    for ty in BlockType::ALL {
        let shapes = [
            ("streamed", 1, [33, 1280]),
            ("tiles", 13, [33, 1280]),
            ("two bundles, in sweeps", 260, [3, 768]),
        ];
        for (why, rows, shape) in shapes {
            let weight = random_blocks(&mut random, ty, shape);
            let inputs = on_the_grid(&mut random, rows * shape[1], ty.block_len().max(32));
            let want = multiply(&Interpreter, &weight, &inputs);
            for cpu in every_isa() {
                let error = check::nmse(&multiply(&cpu, &weight, &inputs), &want);
                assert!(error < 1e-11, "{why}, {ty}, {cpu}: NMSE {error:e}");
            }
        }
    }
}

#[test]
fn a_row_has_the_same_bits_in_every_tile_and_on_every_vector_unit() {
    let mut random = Random::new(4);
    for ty in BlockType::ALL {
        let weight = random_blocks(&mut random, ty, [70, 768]);
        let inputs = random.values(19 * 768, 1.0);
        for isa in supported_isas() {
            // The portable path may lack a fused multiply-add.
            let want = multiply(&Cpu::new((isa == Isa::Portable).then_some(isa), Some(1)), &weight, &inputs);
            let cpu = Cpu::new(Some(isa), Some(1));
            for rows in [1, 2, 3, 6, 7, 10] {
                assert!(
                    multiply(&cpu, &weight, &inputs[..rows * 768]) == want[..rows * 70],
                    "{rows} rows, {ty}, {cpu}"
                );
            }
        }
    }
}

/// Only a matrix of many panels is cut into items that have two. The rows fill matrix units, and leave a tile and a half.
#[test]
fn pairs_of_panels_have_the_bits_of_lone_rows() {
    let mut random = Random::new(12);
    for ty in BlockType::ALL.into_iter().filter(|ty| !ty.is_float()) {
        let columns = 512 + 3 * ty.block_len();
        let weight = random_blocks(&mut random, ty, [140, columns]);
        let inputs = random.values(92 * columns, 1.0);
        for isa in supported_isas().filter(|&isa| isa != Isa::Portable) {
            let cpu = Cpu::new(Some(isa), Some(1));
            let together = multiply(&cpu, &weight, &inputs);
            for row in [0, 15, 25, 79, 80, 91] {
                let alone = multiply(&cpu, &weight, &inputs[row * columns..][..columns]);
                assert!(together[row * 140..][..140] == alone, "row {row}, {ty}, {cpu}");
            }
        }
    }
}

#[test]
fn crowded_and_idle_experts_multiply_exactly() {
    let mut random = Random::new(6);
    for (why, experts, chosen) in [("more rows than a bundle", 2, 2), ("a row or none", 256, 1)] {
        let weight = random_blocks(&mut random, BlockType::MXFP4, [experts * 5, 256]);
        let graph = Graph::build(|g| {
            let x = g.input(256);
            x.routed_matmul((x.slice(0..experts) * 0.01).route(Routing::top(chosen)), &weight)
        });
        let inputs = on_the_grid(&mut random, 300 * 256, 32);
        let want = run(&Interpreter, &graph, 256, &inputs);
        for cpu in every_isa() {
            let error = check::nmse(&run(&cpu, &graph, 256, &inputs), &want);
            assert!(error < 1e-11, "{why}, {cpu}: NMSE {error:e}");
        }
    }
}

/// Inputs of ±127 round without error, and with extreme codes they reach the limit of a 16-bit sum.
#[test]
fn extreme_codes_and_inputs_do_not_overflow() {
    for ty in BlockType::ALL.into_iter().filter(|ty| !ty.is_float()) {
        let len = ty.block_bytes();
        let mut bytes = Vec::new();
        // Every type has its scales at one end or the other. Q6_K's multipliers come before them.
        for scales in [0..2, 0..4, len - 2..len, len - 4..len] {
            for (byte, multipliers) in
                [0x00, 0x77, 0x7f, 0x80, 0xff].into_iter().flat_map(|byte| [(byte, byte), (byte, 0x80)])
            {
                let mut block = vec![byte; len];
                let mut values = vec![0.0; ty.block_len()];
                if ty == BlockType::Q6K {
                    block[192..208].fill(multipliers);
                }
                block[scales.clone()].fill(0x30);
                ty.decode(&block, &mut values);
                if values.iter().all(|x| x.abs() < 1e4) {
                    bytes.extend(block);
                }
            }
        }
        let weight = Weight::new("extreme", ty, [bytes.len() / len, ty.block_len()], bytes);
        let inputs = [127.0, -127.0].map(|input| vec![input; ty.block_len()]).concat();
        let want = multiply(&Interpreter, &weight, &inputs);
        let weights = weight.decode();
        let sizes =
            weights.chunks(ty.block_len()).map(|row| 127.0 * row.iter().map(|x| x.abs()).sum::<f32>());
        assert!(sizes.clone().any(|size| size > 0.0), "{ty}");
        // Many rows have kernels of their own.
        for (cpu, pairs) in every_isa().map(|cpu| (cpu, 1)).chain(every_isa().map(|cpu| (cpu, 17))) {
            let got = multiply(&cpu, &weight, &inputs.repeat(pairs));
            for ((got, want), size) in got.iter().zip(want.iter().cycle()).zip(sizes.clone().cycle()) {
                assert!((got - want).abs() <= 1e-5 * size + 1e-30, "{ty} on {cpu}: {got}, not {want}");
            }
        }
    }
}

/// A tile with VNNI takes its partial sums as i16 unless one of its rows is too loud for that. A lone row never does.
#[test]
fn rows_on_either_side_of_the_16_bit_limit_multiply_as_they_do_alone() {
    for (ty, scales) in [(BlockType::Q4K, 0), (BlockType::Q5K, 0), (BlockType::Q6K, 208)] {
        let blocks = [0x00, 0xff, 0x80].map(|byte| {
            let mut block = vec![byte; ty.block_bytes()];
            for byte in block[scales..].iter_mut().take(4) {
                *byte = 0x30;
            }
            block
        });
        let weight = Weight::new("extreme", ty, [3 * 96, 256], blocks.concat().repeat(96));
        for cpu in every_isa() {
            for (nth, level) in
                [31.0, 32.0, -33.0, 34.0, 63.0, -64.0, 65.0, 68.0, -69.0].into_iter().enumerate()
            {
                let mut rows = vec![[1.0; 256]; [4, 8, 17][nth % 3]];
                let loud = 5 * nth % rows.len();
                rows[loud][128..].fill(level);
                for row in rows.iter_mut() {
                    row[0] = 127.0;
                }
                let together = multiply(&cpu, &weight, rows.as_flattened());
                let alone = multiply(&cpu, &weight, &rows[loud]);
                assert!(together[loud * alone.len()..][..alone.len()] == alone, "{ty} at {level} on {cpu}");
            }
        }
    }
}

/// A narrow sum takes a whole group unless the inputs are loud. The limit is 95 for IQ2's largest entry, and 66 for Q5_K.
#[test]
fn the_largest_weights_multiply_exactly_on_either_side_of_a_narrow_sums_limit() {
    for ty in [BlockType::IQ2XXS, BlockType::IQ2XS, BlockType::IQ2S, BlockType::IQ3S, BlockType::Q5K] {
        let of_byte = |byte| {
            let mut block = vec![byte; ty.block_bytes()];
            block[..if ty == BlockType::Q5K { 4 } else { 2 }].fill(0x30);
            block
        };
        let mut bytes: Vec<u8> = (0..=255).flat_map(of_byte).collect();
        if ty == BlockType::IQ2XS {
            // Its last entry is all of the largest weight, here with no sign set.
            bytes.extend([[0x30; 2]].into_iter().chain([[0xff, 0x01]; 36]).flatten());
        }
        let weight = Weight::new("extreme", ty, [bytes.len() / ty.block_bytes(), 256], bytes);
        let weights = weight.decode();
        for level in [66.0, 67.0, -67.0, 95.0, -95.0, 96.0, -96.0, 127.0] {
            let mut row = [1.0; 256];
            row[0] = 127.0;
            row[128..].fill(level);
            let want = multiply(&Interpreter, &weight, &row);
            for (cpu, rows) in every_isa().flat_map(|cpu| [(cpu.clone(), 1), (cpu, 9)]) {
                let inputs = [[1.0; 256].repeat(rows - 1), row.to_vec()].concat();
                let got = &multiply(&cpu, &weight, &inputs)[(rows - 1) * want.len()..];
                for ((got, want), weights) in got.iter().zip(&want).zip(weights.chunks(256)) {
                    let size = 127.0 * weights.iter().map(|x| x.abs()).sum::<f32>();
                    assert!((got - want).abs() <= 1e-5 * size, "{ty} at {level} on {cpu}: {got}, not {want}");
                }
            }
        }
    }
}

/// An item's panels are read as four streams, and those left over as fewer.
#[test]
fn any_number_of_streamed_panels_has_the_bits_of_many_rows() {
    let mut random = Random::new(14);
    let cpu = Cpu::new(None, Some(1)).allowing_int16();
    for ty in
        [BlockType::Q4K, BlockType::Q8_0, BlockType::IQ4XS, BlockType::IQ2S, BlockType::BF16, BlockType::F32]
    {
        for panels in [2, 7, 8, 13, 22, 75] {
            let weight = random_blocks(&mut random, ty, [16 * panels - 3, 512]);
            let inputs = random.values(17 * 512, 1.0);
            let want = multiply(&cpu, &weight, &inputs);
            for rows in [1, 2, 3, 5, 8] {
                let got = multiply(&cpu, &weight, &inputs[..rows * 512]);
                assert!(got == want[..got.len()], "{rows} rows, {panels} panels, {ty}");
            }
        }
    }
}

#[test]
fn every_type_stays_about_as_small_as_in_its_file() {
    for ty in BlockType::ALL {
        let weight = Weight::new("zeros", ty, [16, 256], vec![0; 16 * ty.row_bytes(256)]);
        let bytes =
            Cpu::new(None, Some(1)).weight_bytes(&Graph::build(|g| g.input(256).matmul(&weight))) as usize;
        assert!((100..=108).contains(&(100 * bytes).div_ceil(weight.bytes().len())), "{ty}: {bytes} bytes");
    }
}

#[test]
fn every_f8_number_is_read_exactly() {
    let weight = Weight::new("every f8", BlockType::F8E4M3, [256, 1], (0..=255).collect::<Vec<u8>>());
    for cpu in every_isa() {
        for (got, want) in multiply(&cpu, &weight, &[1.0]).into_iter().zip(weight.decode()) {
            assert!(got == want || got.is_nan() && want.is_nan(), "{cpu}: {got}, not {want}");
        }
    }
}

#[test]
fn zeros_stay_zeros_and_a_nan_is_not_rounded_away() {
    for ty in BlockType::ALL {
        let weight = random_blocks(&mut Random::new(1), ty, [1, 256]);
        for cpu in every_isa() {
            let mut row = [0.0; 256];
            assert_eq!(multiply(&cpu, &weight, &row), [0.0], "{ty} on {cpu}");
            row[3] = f32::NAN;
            assert!(multiply(&cpu, &weight, &row)[0].is_nan(), "{ty} on {cpu}");
        }
    }
}

#[test]
fn a_router_that_gives_nan_shows_in_the_result() {
    let weight = Random::new(1).matrix(BlockType::F32, [4, 4]);
    let graph = Graph::build(|g| {
        let x = g.input(4);
        let route = x.route(Routing::top(2));
        x.routed_matmul(route, &weight).combine(route)
    });
    assert!(run(&Cpu::new(None, Some(1)), &graph, 4, &[f32::NAN; 4])[0].is_nan());
}
