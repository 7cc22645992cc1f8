use hf2q_quant::{BlockType, Isa};
use proptest::prelude::*;

fn encode(ty: BlockType, cap: Isa, values: &[f32]) -> Vec<u8> {
    encode_weighted(ty, cap, values, None)
}

fn encode_weighted(ty: BlockType, cap: Isa, values: &[f32], importance: Option<&[f32]>) -> Vec<u8> {
    // Off by one byte, and not zeroed: an encoder may assume neither.
    let mut bytes = vec![0xa5; 1 + ty.row_bytes(values.len())];
    ty.encode_weighted(Some(cap), values, importance, &mut bytes[1..]);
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
        let noise = ((state >> 16) as f32 - 32_768.0) / 32_768.0;
        let group = index / 32;
        match index / 256 % 12 {
            0 => noise * noise * noise,
            1 => noise,
            2 => noise.abs() + 0.5,
            4 => -0.25,
            5 => (noise * 4.0).floor() / 4.0,
            6 if group.is_multiple_of(3) => noise,
            7 => noise * if group.is_multiple_of(2) { 1e-4 } else { 1.0 },
            8 => noise * 1e-7,
            9 => noise * 1e-17,
            10 => noise * 1e-37,
            11 => noise * 300.0,
            _ => 0.0,
        }
    };
    (0..256 * 96).map(value).collect()
}

/// Lopsided, with zeros alone and in a whole group.
fn importance(columns: usize) -> Vec<f32> {
    let of = |column: usize| {
        if column < 40 || column.is_multiple_of(11) { 0 } else { (column * 37 % 101 + 1).pow(2) }
    };
    (0..columns).map(|column| of(column) as f32 / 1024.0).collect()
}

#[test]
fn every_instruction_set_gives_ggmls_bytes() {
    // The hashes of what GGML's `ggml_quantize_chunk` makes of these values, of its decoding of that, and of
    // what it makes with importances. Where it insists on some, the first hash is for importances of one.
    let cases = [
        (BlockType::F32, 0x29e0_daa5_8a11_e314, 0x29e0_daa5_8a11_e314, 0x29e0_daa5_8a11_e314),
        (BlockType::F16, 0xe172_3096_4a25_df3f, 0x6e97_ef58_299f_5ede, 0xe172_3096_4a25_df3f),
        (BlockType::BF16, 0x8368_1cb7_f9c4_f218, 0x78a0_4e0d_8678_cf08, 0x8368_1cb7_f9c4_f218),
        (BlockType::Q4_0, 0x618e_91db_9746_a79a, 0x6566_a79c_66d4_2efa, 0x4ae8_f895_66f9_88b1),
        (BlockType::Q4_1, 0xc23b_e417_4918_f5f3, 0xb1e7_b96a_a3d2_3681, 0x95a0_dc7b_81fa_9bb0),
        (BlockType::Q5_0, 0xca2b_97d4_8b1c_c7de, 0x2b7f_b19a_718d_222d, 0x10a4_7028_4e10_b3b0),
        (BlockType::Q5_1, 0x2140_ce22_77c4_09d2, 0x6762_a4b3_caa3_1e69, 0xcc48_7657_94f2_1e31),
        (BlockType::Q8_0, 0xb7b8_2bf1_5539_de15, 0xd043_cafc_85b6_4fd6, 0xb7b8_2bf1_5539_de15),
        (BlockType::Q4K, 0xe3a1_2f5f_539e_0a29, 0xc4b7_1b3a_4446_8e61, 0x0236_d5da_e11b_3129),
        (BlockType::Q5K, 0x40a7_31e2_455c_3fe6, 0x41be_fd4f_5d3c_2480, 0x759f_8d26_08c6_a311),
        (BlockType::Q6K, 0xc77d_e746_6f4c_f250, 0xc7a0_9b0e_f0f8_0426, 0xb4ae_e6cf_9203_1273),
        (BlockType::F8E4M3, 0xcae6_e365_fbf3_e389, 0x1f52_0ec9_dec0_0143, 0xcae6_e365_fbf3_e389),
        (BlockType::Q2K, 0xdd5e_db00_9ce6_ed6c, 0x3e2c_5aab_1206_a42d, 0x206f_c326_6e57_d386),
        (BlockType::Q3K, 0x7c89_bff7_0716_6b94, 0x6658_941a_62b0_385e, 0x51f4_1e7f_b94b_1efb),
        (BlockType::IQ4NL, 0x410f_90c0_7d3f_a9e7, 0xd4e7_bbaa_c163_06e3, 0xf117_e6ce_dba1_05b8),
        (BlockType::IQ4XS, 0x0032_5a58_939f_81e5, 0x7cbe_0722_9310_04eb, 0xfeb9_5e85_f66e_e64b),
        (BlockType::IQ3S, 0x222b_b171_674a_b60c, 0x691a_4dd8_7987_52c1, 0x3776_26b8_722d_012c),
        (BlockType::IQ3XXS, 0x89d5_455a_30c5_ced0, 0x3329_6ab5_d096_2287, 0xa227_fd7a_fc02_c3ce),
        (BlockType::IQ2S, 0xadc9_62d4_33cc_8d2f, 0xe1c1_e1c0_2110_8933, 0xb9ef_5d53_a64f_7c45),
        (BlockType::IQ2XS, 0x2f8e_5bf8_518b_ff56, 0x7ae8_41f8_af0e_6d94, 0x693d_a70f_49b2_46af),
        (BlockType::IQ2XXS, 0xbe12_9469_e75b_e2cc, 0x2efc_42a8_a3d3_1dc6, 0xbaf1_640b_c7f3_9cf6),
        (BlockType::IQ1M, 0x3df7_a22f_c7f9_8989, 0x8190_a60b_242c_8ead, 0x6a1b_e14b_9ad1_5f7b),
        (BlockType::IQ1S, 0xe8e3_b337_a567_9500, 0x5e5e_10e2_a54c_22c9, 0x78f2_b6de_b1ca_b335),
        (BlockType::TQ1_0, 0xa9fa_25f7_09c4_e949, 0xc5ed_a77b_2f9a_5422, 0xa9fa_25f7_09c4_e949),
        (BlockType::TQ2_0, 0xa293_c3be_ff42_6b8f, 0xc5ed_a77b_2f9a_5422, 0xa293_c3be_ff42_6b8f),
        (BlockType::Q1_0, 0x2066_9f4f_15c3_0687, 0x350a_a744_7fc7_43a5, 0x2066_9f4f_15c3_0687),
        (BlockType::Q2_0, 0x5722_440f_5b02_20a4, 0x8957_df51_46ce_b0bc, 0x5722_440f_5b02_20a4),
        (BlockType::MXFP4, 0xd2b4_b4e9_89ad_97a1, 0xb9c4_37d4_85fe_adc2, 0xd2b4_b4e9_89ad_97a1),
        (BlockType::NVFP4, 0x5f40_1c8f_e82b_96f9, 0x7a3a_44af_3eed_15e5, 0x5f40_1c8f_e82b_96f9),
    ];
    assert_eq!(cases.map(|(ty, ..)| ty), BlockType::ALL);
    let values = awkward_values();
    let importance = importance(2048);
    for (ty, encoded, decoded, weighted) in cases {
        for isa in Isa::ALL.into_iter().filter(|isa| isa.is_supported()) {
            assert_eq!(
                fnv(&encode_weighted(ty, isa, &values, Some(&importance))),
                weighted,
                "weighted {ty} with {isa}"
            );
            assert_eq!(fnv(&encode(ty, isa, &values)), encoded, "encoding {ty} with {isa}");
        }
        let back = decode(ty, &encode(ty, Isa::best(None), &values));
        assert_eq!(fnv(&encode(BlockType::F32, Isa::Portable, &back)), decoded, "decoding {ty}");
        assert_eq!(ty.uses_imatrix(), weighted != encoded, "{ty}");
    }
}

#[test]
fn types_are_found_by_number_and_by_name_in_any_case() {
    for ty in BlockType::ALL {
        assert_eq!(BlockType::from_id(ty.id()), Some(ty));
        assert_eq!(ty.name().to_uppercase().parse::<BlockType>().unwrap(), ty);
    }
    assert_eq!(BlockType::from_id(26), Some(BlockType::I32));
    assert!("q7_k".parse::<BlockType>().unwrap_err().to_string().contains("iq2_xxs"));
}

#[test]
fn whole_numbers_survive_i32() {
    let values = [0.0, -1.0, 255.0, 16_777_216.0];
    let bytes = encode(BlockType::I32, Isa::Portable, &values);
    assert_eq!(bytes[4..12], [255, 255, 255, 255, 255, 0, 0, 0]);
    assert_eq!(decode(BlockType::I32, &bytes), values);
}

#[test]
fn rows_are_encoded_alike_in_one_call_or_in_many() {
    // More values than an encoder takes at a time, in rows that do not divide that number.
    let values = awkward_values().repeat(2);
    let importance = importance(768);
    for ty in BlockType::ALL.into_iter().filter(|ty| ty.uses_imatrix()) {
        let encode = |values| encode_weighted(ty, Isa::best(None), values, Some(&importance));
        assert!(encode(&values) == values.chunks(768).flat_map(encode).collect::<Vec<_>>(), "{ty}");
    }
}

#[test]
fn the_bound_on_distortion_passes_sound_encodings_and_fails_misplaced_values() {
    let mut state = 7_u32;
    let mut uniform = || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 8) as f32 / (1 << 23) as f32 - 1.0
    };
    let bell: Vec<f32> = (0..8192).map(|_| 0.2 * (uniform() + uniform() + uniform())).collect();
    let scaled = |factor: fn(usize, f32) -> f32| {
        bell.iter().enumerate().map(|(i, x)| x * factor(i, *x)).collect::<Vec<_>>()
    };
    let tensors = [
        ("bell", bell.clone()),
        ("heavy tails", scaled(|_, x| 30.0 * x * x)),
        ("an outlying column", scaled(|i, _| if i % 1024 == 77 { 300.0 } else { 1.0 })),
        ("dead rows", scaled(|i, _| [1.0, 0.0, 1e-6, 1.0][i / 1024 % 4])),
        ("too small for an f16 scale", scaled(|_, _| 1e-5)),
        ("zeros", scaled(|_, _| 0.0)),
    ];
    let lopsided: Vec<_> = (0..1024).map(|_| (5.0 * uniform()).exp()).collect();
    for (ty, importance) in
        BlockType::ALL.into_iter().flat_map(|ty| [(ty, None), (ty, Some(lopsided.as_slice()))])
    {
        for (why, values) in &tensors {
            let mut back = decode(ty, &encode_weighted(ty, Isa::best(None), values, importance));
            let error = ty.distortion(values, &back, importance).relative();
            assert!(error <= ty.max_error(), "{ty}, {why}, weighted {}: {error}", importance.is_some());
            if *why == "bell" {
                back.rotate_left(16);
                assert!(ty.distortion(values, &back, importance).relative() > ty.max_error(), "{ty}");
                back[0] = f32::NAN;
                assert_eq!(ty.distortion(values, &back, importance).relative(), f64::INFINITY);
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 16, rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_block_depends_on_its_own_values_alone(values in prop::collection::vec(-8.0_f32..8.0, 768)) {
        for ty in BlockType::ALL {
            let one_by_one: Vec<_> = values.chunks(ty.block_len()).flat_map(|block| encode(ty, Isa::best(None), block)).collect();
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
            for importance in [None, Some(values.as_slice())] {
                prop_assert_eq!(decode(ty, &encode_weighted(ty, Isa::best(None), &values, importance)).len(), values.len());
            }
        }
    }

    #[test]
    fn every_instruction_set_encodes_the_same_bytes(values in prop::collection::vec(-40_i8..40, 512), importance in prop::collection::vec(0.0_f32..4.0, 256)) {
        let values: Vec<_> = values.into_iter().map(|x| f32::from(x) / 64.0).collect();
        for (ty, importance) in BlockType::ALL.into_iter().flat_map(|ty| [(ty, None), (ty, Some(importance.as_slice()))]) {
            let [narrow, wide] = [Isa::Portable, Isa::best(None)].map(|isa| encode_weighted(ty, isa, &values, importance));
            prop_assert_eq!(narrow, wide, "{}", ty);
        }
    }

    #[test]
    fn a_block_is_finite_if_it_decodes_so(bytes in prop::collection::vec(any::<u8>(), 4096)) {
        // The FP4 types decode a scale that is NaN as a number, and can overflow from one that is not.
        for ty in BlockType::ALL.into_iter().filter(|ty| !matches!(ty, BlockType::MXFP4 | BlockType::NVFP4)) {
            for block in bytes.chunks_exact(ty.block_bytes()) {
                prop_assert_eq!(ty.is_finite(block), decode(ty, block).iter().all(|x| x.is_finite()), "{}", ty);
            }
        }
    }
}
