use std::path::{Path, PathBuf};

use hf2q_formats::checkpoint::Checkpoint;
use hf2q_formats::gguf::{File, Metadata, RemoteHeader, TensorSpec, TensorType, Value, Writer};
use hf2q_formats::{Error, npy, safetensors};
use hf2q_quant::BlockType;
use proptest::prelude::*;

fn spec(name: &str, shape: &[usize], id: u32) -> TensorSpec {
    TensorSpec { name: name.into(), shape: shape.to_vec(), ty: TensorType::from_id(id).unwrap() }
}

fn contents(tensor: &TensorSpec) -> Vec<u8> {
    (0..tensor.ty.bytes(&tensor.shape).unwrap()).map(|index| index as u8).collect()
}

fn gguf(metadata: &Metadata, tensors: &[TensorSpec]) -> Vec<u8> {
    let mut writer = Writer::new(Vec::new(), metadata, tensors).unwrap();
    let size = writer.size();
    tensors
        .iter()
        .for_each(|tensor| contents(tensor).chunks(7).for_each(|piece| writer.write(piece).unwrap()));
    let bytes = writer.finish().unwrap();
    assert_eq!(bytes.len() as u64, size);
    bytes
}

fn sample() -> (Metadata, [TensorSpec; 3]) {
    let mut metadata = Metadata::default();
    metadata.set("z.text", "héllo");
    metadata.set("a.count", 7_u16);
    metadata.set("negative", -1_i64);
    metadata.set("flag", true);
    metadata.set("words", vec!["a".to_owned(), String::new()]);
    metadata.set("scores", vec![0.5_f32, -2.0]);
    (metadata, [spec("matrix", &[3, 32], 8), spec("activations", &[256], 15), spec("vector", &[8], 0)])
}

fn save(folder: &Path, name: &str, bytes: &[u8]) -> PathBuf {
    std::fs::write(folder.join(name), bytes).unwrap();
    folder.join(name)
}

fn open(bytes: &[u8]) -> Result<Vec<usize>, Error> {
    let folder = tempfile::tempdir().unwrap();
    let file = File::open(save(folder.path(), "model.gguf", bytes))?;
    Ok(file.tensors().iter().map(|tensor| file.data(tensor).len()).collect())
}

#[test]
fn a_gguf_file_reads_back_as_it_was_written() {
    let folder = tempfile::tempdir().unwrap();
    let (metadata, tensors) = sample();
    let file = File::open(save(folder.path(), "model.gguf", &gguf(&metadata, &tensors))).unwrap();
    assert!(file.metadata().iter().eq(metadata.iter()));
    assert_eq!(file.metadata().get("negative").map(|n| (n.as_i64(), n.as_u64())), Some((Some(-1), None)));
    assert_eq!(file.metadata().get("scores").and_then(Value::as_floats), Some(vec![0.5, -2.0]));
    for written in &tensors {
        let tensor = file.tensor(&written.name).unwrap();
        file.release(tensor, 0..usize::MAX);
        assert_eq!(
            (&tensor.shape, tensor.ty, file.data(tensor)),
            (&written.shape, written.ty, &contents(written)[..])
        );
    }
    let refusal = file.tensor("activations").unwrap().block_type().unwrap_err().to_string();
    assert!(refusal.contains("`activations` has type q8_k"), "{refusal}");
}

#[test]
fn the_writer_refuses_too_many_bytes_and_too_few() {
    let mut writer = Writer::new(Vec::new(), &Metadata::default(), &[spec("vector", &[2], 0)]).unwrap();
    assert!(writer.write(&[0; 9]).is_err());
    writer.write(&[0; 7]).unwrap();
    assert!(writer.finish().is_err());
}

#[test]
fn a_file_cut_anywhere_is_refused() {
    let (metadata, tensors) = sample();
    let bytes = gguf(&metadata, &tensors);
    for end in 0..bytes.len() {
        assert!(open(&bytes[..end]).unwrap_err().to_string().contains("model.gguf"), "cut at {end}");
    }
    assert!(
        matches!(open(&bytes[..bytes.len() - 1]), Err(Error::Truncated { tensor, .. }) if tensor == "vector")
    );
}

#[test]
fn a_huge_length_is_refused_at_its_offset() {
    let bytes =
        [&b"GGUF\x03\0\0\0"[..], &0_u64.to_le_bytes(), &1_u64.to_le_bytes(), &(1_u64 << 63).to_le_bytes()];
    assert!(matches!(open(&bytes.concat()), Err(Error::Damaged { offset: 24, .. })));
    assert!(matches!(open(b"version https://git-lfs.github.com/spec/v1\n"), Err(Error::LfsPointer { .. })));
}

#[test]
fn a_split_set_opens_from_its_first_part() {
    let folder = tempfile::tempdir().unwrap();
    let part = |index: u16, tensor: &str| {
        let mut metadata = Metadata::default();
        metadata.set("split.no", index);
        metadata.set("split.count", 2_u16);
        let name = format!("m-{:05}-of-00002.gguf", index + 1);
        save(folder.path(), &name, &gguf(&metadata, &[spec(tensor, &[4], 0)]))
    };
    let first = part(0, "a");
    assert!(
        matches!(File::open(&first), Err(Error::MissingPart { path, .. }) if path.ends_with("m-00002-of-00002.gguf"))
    );
    assert!(matches!(File::open(part(1, "a")), Err(Error::NotFirstPart { part: 2, .. })));
    assert!(File::open(&first).unwrap_err().to_string().contains("`a` appears twice"));
    part(1, "b");
    let file = File::open(&first).unwrap();
    assert_eq!(file.data(file.tensor("b").unwrap()), contents(&spec("b", &[4], 0)));
}

#[test]
fn an_index_names_its_shards_freely_but_only_inside_its_folder() {
    let folder = tempfile::tempdir().unwrap();
    let shard = |file: &str, tensor: &str| {
        safetensors::write(
            &folder.path().join(file),
            BlockType::F16,
            &[(tensor.into(), vec![2], vec![1.0, 2.0])],
        )
        .unwrap();
    };
    let open_with = |second: &str| {
        let index =
            format!("\u{feff}{{\"weight_map\": {{\"a\": \"one.safetensors\",\r\n\"b\": {second:?}}}}}");
        save(folder.path(), safetensors::INDEX, index.as_bytes());
        Checkpoint::open(folder.path())
    };
    shard("one.safetensors", "a");
    assert!(
        matches!(open_with("mtp.safetensors"), Err(Error::MissingPart { path, .. }) if path.ends_with("mtp.safetensors"))
    );
    for outside in ["../one.safetensors", "/one.safetensors", "C:one", "a\\b", ""] {
        assert!(open_with(outside).unwrap_err().to_string().contains("outside its folder"), "{outside}");
    }
    shard("mtp.safetensors", "b");
    let checkpoint = open_with("mtp.safetensors").unwrap();
    let mut values = [0.0; 2];
    checkpoint.tensors()["b"].read(0, &mut values).unwrap();
    assert_eq!(values, [1.0, 2.0]);
}

#[test]
fn npy_files_round_trip_and_widen() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.npy");
    for shape in [&[2, 1][..], &[2]] {
        npy::write(&path, shape, &[1.5, -2.0]).unwrap();
        assert_eq!(npy::read(&path).unwrap(), (shape.to_vec(), vec![1.5, -2.0]));
    }
    let read = |descr: &str, shape: &str, data: &[u8]| {
        let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}, }}\n");
        let bytes =
            [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat();
        npy::read(&save(folder.path(), "y.npy", &bytes)).map(|(_, values)| values)
    };
    assert_eq!(read("<f8", "(1,)", &0.25_f64.to_le_bytes()).unwrap(), [0.25]);
    assert_eq!(read("<f2", "()", &[0x00, 0x3c]).unwrap(), [1.0]);
    assert!(read("<i4", "(1,)", &[0; 4]).unwrap_err().to_string().contains("<i4"));
    assert!(read("<f4", "(4611686018427387905, 1)", &[0; 4]).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_damaged_header_is_refused_or_stays_inside_the_file(
        changes in prop::collection::vec((4..320_usize, prop_oneof![Just(0), Just(255), any::<u8>()], 1..9_usize), 1..4),
    ) {
        let (metadata, tensors) = sample();
        let mut bytes = gguf(&metadata, &tensors);
        for (at, byte, run) in changes {
            bytes[at..at + run].fill(byte);
        }
        match open(&bytes) {
            Ok(sizes) => prop_assert!(sizes.iter().sum::<usize>() <= bytes.len()),
            Err(error) => prop_assert!(error.to_string().contains("model.gguf")),
        }
    }
}

/// Opens a file by its header, and counts the bytes that were read.
fn open_remote(bytes: &[u8]) -> (Result<File, Error>, usize) {
    let mut count = 0;
    let read = |range: std::ops::Range<u64>| {
        count += (range.end - range.start) as usize;
        Ok::<_, Error>(bytes[range.start as usize..range.end as usize].to_vec())
    };
    let header = RemoteHeader::fetch("remote.gguf".into(), bytes.len() as u64, read).unwrap();
    (File::open_with(Path::new("remote.gguf"), &[header]), count)
}

#[test]
fn a_long_header_is_fetched_whole_and_its_tensors_are_not() {
    let (mut metadata, _) = sample();
    metadata.set("tokens", (0..30_000).map(|id| id.to_string()).collect::<Vec<_>>());
    let tensors = [spec("factors", &[2], 0), spec("matrix", &[4096, 256], 0)];
    let bytes = gguf(&metadata, &tensors);
    let (file, count) = open_remote(&bytes);
    let file = file.unwrap();
    assert!(count < bytes.len() / 3, "{count}");
    assert!(*file.metadata() == metadata && file.size() == bytes.len() as u64 && !file.is_on_disk());
    assert_eq!(file.data(&file.tensors()[0]), 1_f32.to_le_bytes().repeat(2));
    assert_eq!(file.data(&file.tensors()[1]).len(), 4 << 20);
}

proptest! {
    #[test]
    fn a_header_alone_is_refused_exactly_if_its_file_is(place: prop::sample::Index, byte: u8, cut in 0..700_usize) {
        let (metadata, tensors) = sample();
        let mut bytes = gguf(&metadata, &tensors);
        *place.get_mut(&mut bytes) = byte;
        bytes.truncate(bytes.len().saturating_sub(cut * (cut % 2)));
        prop_assert_eq!(open_remote(&bytes).0.is_ok(), open(&bytes).is_ok());
    }
}
