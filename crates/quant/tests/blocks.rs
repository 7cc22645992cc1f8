use hf2q_quant::{BlockType, Isa};
use proptest::prelude::*;

fn encode(ty: BlockType, cap: Isa, values: &[f32]) -> Vec<u8> {
    // Off by one byte, and not zeroed: an encoder may assume neither.
    let mut bytes = vec![0xa5; 1 + ty.row_bytes(values.len())];
    ty.encode_capped(Some(cap), values, &mut bytes[1..]);
    bytes.split_off(1)
}

fn decode(ty: BlockType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![f32::NAN; bytes.len() / ty.block_bytes() * ty.block_len()];
    ty.decode(&[&[0], bytes].concat()[1..], &mut values);
    values
}

fn fnv(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3))
}

/// Twelve kinds of block, which between them reach every branch of the encoders.
fn awkward_values() -> Vec<f32> {
    let mut state = 1_u32;
    let value = |index: usize| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        let (noise, group) = (((state >> 16) as f32 - 32_768.0) / 32_768.0, index / 32);
        match index / 256 % 12 {
            0 => noise * noise * noise,
            1 => noise,
            2 => noise.abs() + 0.5,
            4 => -0.25,
            5 => (noise * 4.0).floor() / 4.0,
            6 if group % 3 == 0 => noise,
            7 => noise * if group % 2 == 0 { 1e-4 } else { 1.0 },
            8 => noise * 1e-7,
            9 => noise * 1e-17,
            10 => noise * 1e-37,
            11 => noise * 300.0,
            _ => 0.0,
        }
    };
    (0..256 * 96).map(value).collect()
}

#[test]
fn every_instruction_set_gives_ggmls_bytes() {
    // The hashes of what GGML's `ggml_quantize_chunk` makes of these values, and of its decoding of that.
    let cases = [
        (BlockType::F32, 0x29e0_daa5_8a11_e314, 0x29e0_daa5_8a11_e314),
        (BlockType::F16, 0xe172_3096_4a25_df3f, 0x6e97_ef58_299f_5ede),
        (BlockType::BF16, 0x8368_1cb7_f9c4_f218, 0x78a0_4e0d_8678_cf08),
        (BlockType::Q4_0, 0x618e_91db_9746_a79a, 0x6566_a79c_66d4_2efa),
        (BlockType::Q4_1, 0xc23b_e417_4918_f5f3, 0xb1e7_b96a_a3d2_3681),
        (BlockType::Q5_0, 0xca2b_97d4_8b1c_c7de, 0x2b7f_b19a_718d_222d),
        (BlockType::Q5_1, 0x2140_ce22_77c4_09d2, 0x6762_a4b3_caa3_1e69),
        (BlockType::Q8_0, 0xb7b8_2bf1_5539_de15, 0xd043_cafc_85b6_4fd6),
        (BlockType::Q4K, 0xe3a1_2f5f_539e_0a29, 0xc4b7_1b3a_4446_8e61),
        (BlockType::Q5K, 0x40a7_31e2_455c_3fe6, 0x41be_fd4f_5d3c_2480),
        (BlockType::Q6K, 0xc77d_e746_6f4c_f250, 0xc7a0_9b0e_f0f8_0426),
    ];
    assert_eq!(cases.map(|(ty, ..)| ty), BlockType::ALL);
    let values = awkward_values();
    for (ty, encoded, decoded) in cases {
        for isa in Isa::ALL {
            assert_eq!(fnv(&encode(ty, isa, &values)), encoded, "encoding {ty} with {isa}");
        }
        let back = decode(ty, &encode(ty, Isa::Portable, &values));
        assert_eq!(fnv(&encode(BlockType::F32, Isa::Portable, &back)), decoded, "decoding {ty}");
        assert_eq!(BlockType::from_id(ty.id()), Some(ty));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_block_depends_on_its_own_values_alone(values in prop::collection::vec(-8.0_f32..8.0, 768)) {
        for ty in BlockType::ALL {
            let one_by_one: Vec<_> = values.chunks(ty.block_len()).flat_map(|block| encode(ty, Isa::Portable, block)).collect();
            prop_assert_eq!(encode(ty, Isa::best(None), &values), one_by_one, "{}", ty);
        }
    }

    #[test]
    fn the_error_is_within_a_step(values in prop::collection::vec(-1.0_f32..1.0, 256)) {
        use BlockType::*;
        for (ty, levels) in [(Q4_0, 15.0), (Q4_1, 15.0), (Q4K, 15.0), (Q5_0, 31.0), (Q5_1, 31.0), (Q5K, 31.0), (Q6K, 63.0), (Q8_0, 254.0)] {
            let back = decode(ty, &encode(ty, Isa::best(None), &values));
            let worst = std::iter::zip(&values, back).map(|(x, y)| (x - y).abs()).fold(0.0, f32::max);
            prop_assert!(worst <= 2.0 / levels, "{} errs by {}", ty, worst);
        }
    }

    #[test]
    fn any_bits_encode_without_a_panic(bits in prop::collection::vec(any::<u32>(), 256)) {
        let mut values: Vec<_> = bits.into_iter().map(f32::from_bits).collect();
        values[..3].copy_from_slice(&[f32::NAN, f32::INFINITY, f32::MIN]);
        for ty in BlockType::ALL {
            prop_assert_eq!(decode(ty, &encode(ty, Isa::best(None), &values)).len(), values.len());
        }
    }
}
