use hf2q_quant::{BlockType, e2m1, e4m3, e8m0, pack_mxfp4, pack_nvfp4};

#[test]
fn small_floats_have_their_standard_values() {
    let e4m3_cases = [(0x01, 1.0 / 512.0), (0x08, 1.0 / 64.0), (0x38, 1.0), (0x7e, 448.0), (0xbc, -1.5)];
    assert_eq!(e4m3_cases.map(|(byte, _)| e4m3(byte)), e4m3_cases.map(|(_, value)| value));
    assert!(e4m3(0x7f).is_nan() && e4m3(0xff).is_nan());
    assert_eq!([0, 1, 127, 130].map(e8m0), [f32::MIN_POSITIVE / 2.0, f32::MIN_POSITIVE, 1.0, 8.0]);
    assert_eq!(
        [0, 1, 2, 3, 4, 5, 6, 7, 9, 15].map(e2m1),
        [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.5, -6.0]
    );
}

#[test]
fn e4m3_rounds_to_the_nearest_and_ties_to_even() {
    for byte in (0..0x7e).chain(0x80..0xfe) {
        let middle = (e4m3(byte) + e4m3(byte + 1)) / 2.0;
        let mut bytes = [0; 4];
        BlockType::F8E4M3.encode(&[e4m3(byte), middle * 0.999, middle, middle * 1.001], &mut bytes);
        assert_eq!(bytes, [byte, byte, byte + byte % 2, byte + 1]);
    }
    let mut bytes = [0; 3];
    BlockType::F8E4M3.encode(&[465.0, f32::NEG_INFINITY, f32::NAN], &mut bytes);
    assert_eq!(bytes, [0x7e, 0xfe, 0x7f]);
}

#[test]
fn fp4_codes_are_packed_without_loss() {
    let codes: Vec<u8> = (0..=255_u8).map(|nth| nth.wrapping_mul(167)).collect();
    let check = |ty: BlockType, group: usize, pack: fn(&[u8], &[u8], &mut [u8]), scale: fn(u8) -> f32| {
        let scales: Vec<_> = (0..512 / group).map(|nth| 4 * nth as u8).collect();
        let mut bytes = vec![0; ty.row_bytes(512)];
        let mut values = [f32::NAN; 512];
        pack(&codes, &scales, &mut bytes);
        ty.decode(&bytes, &mut values);
        assert!(ty.is_finite(&bytes) && !ty.is_finite(&vec![0xff; ty.block_bytes()]));
        for (index, value) in values.into_iter().enumerate() {
            assert_eq!(
                value,
                e2m1(codes[index / 2] >> (index % 2 * 4)) * scale(scales[index / group]),
                "{ty} {index}"
            );
        }
    };
    check(BlockType::MXFP4, 32, pack_mxfp4, e8m0);
    check(BlockType::NVFP4, 16, pack_nvfp4, e4m3);
}
