//! Each quantized layout, packed bit by bit from known codes.

use hf2q_quant::BlockType;

use super::*;

const ROWS: usize = 32;
const COLUMNS: usize = 64;
const FP4: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

/// A number of so many bits that depends on both of its places.
fn code(row: usize, column: usize, bits: usize) -> usize {
    ((row * 977 + column + 1) as u32).pow(2).wrapping_mul(2_654_435_761) as usize >> (32 - bits)
}

fn scale(row: usize, group: usize) -> f32 {
    (code(row, group + 500, 6) + 1) as f32 / 64.0
}

fn fp4(row: usize, column: usize) -> f32 {
    let code = code(row, column, 4);
    if code < 8 { FP4[code] } else { -FP4[code - 8] }
}

/// A byte of E4M3 with no sign, and its value.
fn fp8(row: usize, column: usize) -> (u8, f32) {
    let code = code(row, column, 5);
    (0x38 + code as u8, (8 + code % 8) as f32 * (1 << (code / 8)) as f32 / 8.0)
}

fn table<T>(rows: usize, columns: usize, at: impl Fn(usize, usize) -> T) -> Vec<T> {
    (0..rows * columns).map(|index| at(index / columns, index % columns)).collect()
}

fn float_table(name: &str, rows: usize, columns: usize, at: impl Fn(usize, usize) -> f32) -> Stored {
    floats(name, &[rows, columns], &table(rows, columns, at))
}

/// Words that hold a stream of `len` codes for each line. Lines are rows, or else columns.
fn packed(
    name: &str,
    [lines, len]: [usize; 2],
    bits: usize,
    as_rows: bool,
    at: impl Fn(usize, usize) -> usize,
) -> Stored {
    let words = (len * bits).div_ceil(32);
    let word = |line: usize, word: usize| {
        let places = (32 * word..32 * word + 32).take_while(|place| place / bits < len);
        places.map(|place| (at(line, place / bits) as u32 >> (place % bits) & 1) << (place % 32)).sum::<u32>()
    };
    let (shape, words) = match as_rows {
        true => ([lines, words], table(lines, words, word)),
        false => ([words, lines], table(words, lines, |index, line| word(line, index))),
    };
    stored(name, "I32", &shape, words.into_iter().flat_map(u32::to_le_bytes).collect())
}

fn retyped((name, _, _, bytes): Stored, ty: &'static str, shape: &[usize]) -> Stored {
    (name, ty, shape.into(), bytes)
}

fn fp4_codes(name: &str, ty: &'static str, shape: &[usize]) -> Stored {
    retyped(packed(name, [ROWS, COLUMNS], 4, true, |row, column| code(row, column, 4)), ty, shape)
}

fn order(name: &str, group: impl Fn(usize) -> usize) -> Stored {
    retyped(packed(name, [1, COLUMNS], 32, true, |_, column| group(column)), "I32", &[COLUMNS])
}

struct Case {
    storage: String,
    settings: Json,
    tensors: Vec<Stored>,
    wanted: Vec<f32>,
    exact: Option<BlockType>,
}

impl Case {
    fn new(
        storage: &str,
        settings: Json,
        tensors: Vec<Stored>,
        wanted: impl Fn(usize, usize) -> f32,
    ) -> Case {
        Case { storage: storage.into(), settings, tensors, wanted: table(ROWS, COLUMNS, wanted), exact: None }
    }

    fn exactly(self, ty: BlockType) -> Case {
        Case { exact: Some(ty), ..self }
    }

    fn folder(&self) -> Folder {
        Folder::of(&self.tensors)
            .with_json("config.json", json!({"text_config": {"quantization_config": self.settings}}))
    }
}

fn gptq(bits: usize, format: &str) -> Case {
    let group = |column| code(0, column, 2) % 3;
    let zero = |row, group| code(row, group + 900, bits);
    let tensors = vec![
        packed("m.qweight", [ROWS, COLUMNS], bits, false, |row, column| code(row, column, bits)),
        packed("m.qzeros", [3, ROWS], bits, true, |group, row| zero(row, group)),
        float_table("m.scales", 3, ROWS, |group, row| scale(row, group)),
        order("m.g_idx", group),
    ];
    let settings = json!({"quant_method": "gptq", "group_size": 24, "checkpoint_format": format});
    Case::new(&format!("{bits}-bit GPTQ"), settings, tensors, |row, column| {
        let zero = zero(row, group(column)) + usize::from(format == "gptq");
        (code(row, column, bits) as f32 - zero as f32) * scale(row, group(column))
    })
}

fn awq() -> Case {
    let row = |nibble: usize| nibble / 8 * 8 + [0, 2, 4, 6, 1, 3, 5, 7][nibble % 8];
    let tensors = vec![
        packed("m.qweight", [COLUMNS, ROWS], 4, true, |column, nibble| code(row(nibble), column, 4)),
        packed("m.qzeros", [2, ROWS], 4, true, |group, nibble| code(row(nibble), group + 900, 4)),
        float_table("m.scales", 2, ROWS, |group, row| scale(row, group)),
    ];
    Case::new("4-bit AWQ", json!({"quant_method": "AWQ", "version": "GEMM"}), tensors, |row, column| {
        (code(row, column, 4) as f32 - code(row, column / 32 + 900, 4) as f32) * scale(row, column / 32)
    })
}

fn compressed(bits: usize) -> Case {
    let tensors = vec![
        packed("m.weight_packed", [ROWS, COLUMNS], bits, true, |row, column| code(row, column, bits)),
        packed("m.weight_zero_point", [4, ROWS], bits, false, |group, row| code(row, group + 900, bits)),
        float_table("m.weight_scale", ROWS, 4, scale),
        stored("m.weight_shape", "I64", &[2], [ROWS as u64, COLUMNS as u64].map(u64::to_le_bytes).concat()),
    ];
    let settings = json!({"config_groups": {"all": {"weights": {"num_bits": bits, "group_size": 16}}}});
    Case::new(&format!("{bits}-bit compressed-tensors"), settings, tensors, |row, column| {
        (code(row, column, bits) as f32 - code(row, column / 16 + 900, bits) as f32) * scale(row, column / 16)
    })
}

/// A stack of two matrices, whose settings are their module's own.
fn mlx(bits: usize) -> Case {
    let stacked = |part: Stored, ty, width| retyped(part, ty, &[2, ROWS / 2, width]);
    let codes = packed("m.weight", [ROWS, COLUMNS], bits, true, |row, column| code(row, column, bits));
    let tensors = vec![
        stacked(codes, "U32", 2 * bits),
        stacked(float_table("m.scales", ROWS, 2, scale), "F32", 2),
        stacked(float_table("m.biases", ROWS, 2, |row, group| -scale(group, row)), "F32", 2),
    ];
    let settings = json!({"bits": 4, "group_size": 64, "m": {"bits": bits, "group_size": 32}});
    Case::new(&format!("{bits}-bit MLX"), settings, tensors, |row, column| {
        code(row, column, bits) as f32 * scale(row, column / 32) - scale(column / 32, row)
    })
}

fn eight_bit_floats() -> [Case; 4] {
    let codes =
        |shape: &[usize]| stored("m.weight", "F8_E4M3", shape, table(ROWS, COLUMNS, |r, c| fp8(r, c).0));
    let case = |settings, parts: &[Stored], scale: &dyn Fn(usize, usize) -> f32| {
        Case::new("FP8", settings, parts.into(), |row, column| fp8(row, column).1 * scale(row, column))
    };
    let matrix = codes(&[ROWS, COLUMNS]);
    let tiles = json!({"quant_method": "fp8", "weight_block_size": [5, 24]});
    let run_time = [floats("m.input_scale", &[], &[2.0]), floats("attention.k_scale", &[], &[1.0])];
    let whole = [&[matrix.clone(), floats("m.weight_scale", &[], &[0.75])][..], &run_time].concat();
    let by_row = retyped(float_table("m.weight_scale", ROWS, 1, scale), "F32", &[ROWS]);
    let powers = stored("m.scale", "F8_E8M0", &[2, 1, 1], vec![126, 129]);
    [
        case(tiles, &[matrix.clone(), float_table("m.weight_scale_inv", 7, 3, scale)], &|r, c| {
            scale(r / 5, c / 24)
        }),
        case(json!(null), &whole, &|_, _| 0.75).exactly(BlockType::F8E4M3),
        case(json!(null), &[matrix, by_row], &|row, _| scale(row, 0)),
        case(json!(null), &[codes(&[2, ROWS / 2, COLUMNS]), powers], &|row, _| [0.5, 4.0][row * 2 / ROWS]),
    ]
}

fn four_bit_floats() -> [Case; 4] {
    let powers = |name: &str, ty, shape: &[usize]| {
        stored(name, ty, shape, table(ROWS, 2, |r, g| 125 + code(r, g, 2) as u8))
    };
    let mxfp4 = |tensors| {
        let wanted = |row, column| fp4(row, column) * (1 << code(row, column / 32, 2)) as f32 / 4.0;
        Case::new("MXFP4", json!(null), tensors, wanted).exactly(BlockType::MXFP4)
    };
    let nvfp4 = |codes: &str, global: Stored| {
        let scales =
            stored("m.weight_scale", "F8_E4M3", &[ROWS, 4], table(ROWS, 4, |row, group| fp8(group, row).0));
        let tensors = vec![fp4_codes(codes, "U8", &[ROWS, COLUMNS / 2]), scales, global];
        let wanted = |row, column| fp4(row, column) * fp8(column / 16, row).1 / 4.0;
        Case::new("NVFP4", json!(null), tensors, wanted).exactly(BlockType::NVFP4)
    };
    [
        mxfp4(vec![
            fp4_codes("m.weight", "I8", &[ROWS, COLUMNS / 2]),
            powers("m.scale", "F8_E8M0", &[ROWS, 2]),
        ]),
        mxfp4(vec![
            fp4_codes("m.weight_blocks", "U8", &[2, 16, 2, 16]),
            powers("m.weight_scales", "U8", &[2, 16, 2]),
        ]),
        nvfp4("m.weight", floats("m.weight_scale_2", &[], &[0.25])),
        nvfp4("m.weight_packed", floats("m.weight_global_scale", &[1], &[4.0])),
    ]
}

static CASES: std::sync::LazyLock<Vec<Case>> = std::sync::LazyLock::new(|| {
    let mut cases = vec![gptq(4, "gptq_v2"), awq()];
    cases.extend([2, 3, 4, 8].map(|bits| gptq(bits, "gptq")));
    cases.extend((1..=8).map(compressed).chain([2, 3, 4, 5, 6, 8].map(mlx)));
    cases.extend(eight_bit_floats().into_iter().chain(four_bit_floats()));
    cases
});

#[test]
fn each_layout_is_one_tensor_with_the_right_values() {
    for case in CASES.iter() {
        let folder = case.folder();
        let why = format!("{} in `{}`", case.storage, case.tensors[0].0);
        let checkpoint = folder.checkpoint().unwrap();
        let data: usize = case.tensors.iter().map(|part| part.3.len()).sum();
        let header_end = (folder.files["model.safetensors"].len() - data) as u64;
        assert!(
            folder.asked("read").iter().all(|range| range.start == 0 || range.end == header_end),
            "{why}"
        );

        let tensor = &checkpoint.tensors()["m.weight"];
        assert_eq!((names(&checkpoint), values(tensor)), (vec!["m.weight"], case.wanted.clone()), "{why}");
        assert_eq!(checkpoint.quantization().unwrap().to_string(), case.storage);
        assert_eq!((checkpoint.is_mlx(), tensor.exact_type()), (why.contains("MLX"), case.exact), "{why}");
    }
}

#[test]
fn exact_blocks_decode_to_the_same_values() {
    for (case, ty) in CASES.iter().filter_map(|case| Some((case, case.exact?))) {
        let checkpoint = case.folder().checkpoint().unwrap();
        let tensor = &checkpoint.tensors()["m.weight"];
        let rows = 3 * COLUMNS..20 * COLUMNS;
        let mut blocks = vec![0; ty.row_bytes(rows.len())];
        let mut decoded = vec![0.0; rows.len()];
        tensor.read_blocks(rows.clone(), &mut blocks).unwrap();
        ty.decode(&blocks, &mut decoded);
        let factor = tensor.global_scale().unwrap().unwrap_or(1.0);
        assert_eq!(decoded.iter().map(|value| value * factor).collect::<Vec<_>>(), case.wanted[rows], "{ty}");
    }
}

#[test]
fn padding_is_trimmed_to_the_stored_shape() {
    let tensors = [
        packed("m.weight_packed", [2, 11], 4, true, |row, column| code(row, column, 4)),
        float_table("m.weight_scale", 2, 1, scale),
        stored("m.weight_shape", "I32", &[2], [2, 11].map(u32::to_le_bytes).concat()),
    ];
    let settings = json!({"quantization_config": {"config_groups": {"all": {"weights": {"num_bits": 4}}}}});
    let checkpoint = Folder::of(&tensors).with_json("config.json", settings).checkpoint().unwrap();
    let wanted = table(2, 11, |row, column| (code(row, column, 4) as f32 - 8.0) * scale(row, 0));
    assert_eq!(values(&checkpoint.tensors()["m.weight"]), wanted);
}

#[test]
fn what_cannot_be_decoded_is_named() {
    let with = |settings: Json| Case { settings, ..awq() }.folder();
    with(json!({"quant_method": "bitsandbytes"})).is_refused("quantized with bitsandbytes");
    with(json!({"quant_method": "awq", "version": "gemv"})).is_refused("packed for gemv");
    with(json!({"quant_method": "gptq", "checkpoint_format": "marlin"})).is_refused("packed for marlin");
    with(json!({"sparsity_config": {"format": "sparse-24-bitmask"}})).is_refused("sparse-24-bitmask");
    let rotated = json!({"transform_config": {"config_groups": {"r": {"apply": [{"location": "input"}]}}}});
    with(rotated).is_refused("transforms at run time");
    Case { settings: json!({"bits": 4, "group_size": 32}), ..mlx(8) }.folder().is_refused("codes of 4 bits");

    let [tiles, ..] = eight_bit_floats();
    for (mut case, part) in [(awq(), 1), (mlx(4), 2), (compressed(4), 2), (tiles, 1)] {
        let name = case.tensors.remove(part).0;
        case.folder().is_refused(&format!("`{name}` is missing"));
    }
    let mut case = gptq(4, "gptq");
    case.tensors[3] = order("m.g_idx", |column| column % 4);
    let failure = case.folder().checkpoint().unwrap().tensors()["m.weight"].read(0, &mut [0.0]).unwrap_err();
    assert!(failure.to_string().contains("names group 3, of only 3"), "{failure}");
}

#[test]
fn settings_left_over_from_a_quantization_do_no_harm() {
    let stale = json!({"quantization_config": {"quant_method": "bitsandbytes"}});
    let folder = Folder::of(&[floats("m.weight", &[1, 1], &[2.0]), floats("m.scale", &[1], &[3.0])]);
    assert_eq!(names(&folder.with_json("config.json", stale).checkpoint().unwrap()), ["m.scale", "m.weight"]);
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn any_range_has_its_values_and_all_that_it_reads_is_released(index in 0..CASES.len(), ends in [0..=ROWS * COLUMNS, 0..=ROWS * COLUMNS]) {
        let folder = CASES[index].folder();
        let range = ends[0].min(ends[1])..ends[0].max(ends[1]);
        let tensor = folder.checkpoint().unwrap().tensors()["m.weight"].clone();
        folder.log.lock().unwrap().clear();
        let mut part = vec![0.0; range.len()];
        tensor.read(range.start, &mut part).unwrap();
        tensor.release(0..tensor.values());
        prop_assert_eq!(&part, &CASES[index].wanted[range]);
        let released = folder.asked("release");
        let is_released = |read: &Range<u64>| released.iter().any(|range| range.start <= read.start && read.end <= range.end);
        prop_assert!(folder.asked("read").iter().all(is_released));
    }
}

proptest! {
    #![proptest_config(seeded(1500))]

    #[test]
    fn parts_of_any_shape_or_type_give_values_or_an_error(
        index in 0..CASES.len(),
        part in 0..4_usize,
        shape in prop::option::weighted(0.7, prop::collection::vec(prop::sample::select(vec![0, 1, 1, 2, 2, 3, 4, 16, 32]), 0..4)),
        ty in prop::sample::select(vec![("U8", 1), ("I8", 1), ("F8_E4M3", 1), ("F16", 2), ("F32", 4), ("I32", 4), ("U32", 4), ("I64", 8)]),
    ) {
        let Case { settings, tensors, .. } = &CASES[index];
        let mut case = Case::new("", settings.clone(), tensors.clone(), |_, _| 0.0);
        let part = &mut case.tensors[part % tensors.len()];
        let shape = shape.unwrap_or(part.2.clone());
        *part = stored(&part.0, ty.0, &shape, vec![1; shape.iter().product::<usize>() * ty.1]);
        case.folder().survives();
    }
}
