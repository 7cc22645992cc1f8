use std::path::Path;

use hf2q_formats::atomic::Existing;
use hf2q_formats::gguf::{File, GgufLayout, Metadata, Output, TensorSpec, TensorType, Writer};
use proptest::prelude::*;

/// Tensors of so many bytes.
fn model(sizes: &[usize]) -> (Metadata, Vec<TensorSpec>) {
    let mut metadata = Metadata::default();
    metadata.set("general.name", "a name that only the first part keeps");
    metadata.set("general.alignment", 64_u32);
    let ty = TensorType::from_id(24).unwrap();
    let spec =
        |(index, size): (usize, &usize)| TensorSpec { name: format!("t{index}"), shape: vec![*size], ty };
    (metadata, sizes.iter().enumerate().map(spec).collect())
}

/// Fills each tensor with its index, backwards and in two halves.
fn filled(path: &Path, sizes: &[usize], limit: Option<u64>, existing: Existing) -> Output {
    let (metadata, tensors) = model(sizes);
    let output =
        Output::create(GgufLayout::new(path, &metadata, &tensors, limit).unwrap(), existing).unwrap();
    for (index, size) in sizes.iter().enumerate().rev() {
        output.write_at(index, size / 2, &vec![index as u8; size - size / 2]).unwrap();
        output.write_at(index, 0, &vec![index as u8; size / 2]).unwrap();
    }
    assert_eq!(output.written(), output.layout().size());
    output
}

fn names(folder: &Path) -> Vec<String> {
    let name = |entry: std::fs::DirEntry| entry.file_name().into_string().unwrap();
    let mut names: Vec<_> = folder.read_dir().unwrap().flatten().map(name).collect();
    names.sort();
    names
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn parts_have_their_planned_sizes_and_read_back(sizes in prop::collection::vec(1_usize..900, 1..7), limit in 1_u64..3000) {
        let folder = tempfile::tempdir().unwrap();
        let output = filled(&folder.path().join("m.gguf"), &sizes, Some(limit), Existing::Keep);
        let parts = output.layout().parts().to_vec();
        prop_assert!(!parts[0].path.exists());
        output.commit().unwrap();
        for part in &parts {
            let bytes = std::fs::read(&part.path).unwrap();
            prop_assert_eq!(bytes.len() as u64, part.size);
            let tensors = bytes[8];
            prop_assert!(part.size <= limit || tensors <= u8::from(*part != parts[0]));
        }
        let file = File::open(&parts[0].path).unwrap();
        for (index, size) in sizes.iter().enumerate() {
            prop_assert_eq!(file.data(&file.tensors()[index]), vec![index as u8; *size]);
        }
    }
}

#[test]
fn one_file_has_the_bytes_of_the_sequential_writer() {
    let folder = tempfile::tempdir().unwrap();
    let sizes = [5, 100];
    let path = folder.path().join("new/m.gguf");
    let (metadata, tensors) = model(&sizes);
    let mut writer = Writer::new(Vec::new(), &metadata, &tensors).unwrap();
    for (size, index) in sizes.iter().zip(0..) {
        writer.write(&vec![index; *size]).unwrap();
    }
    filled(&path, &sizes, Some(writer.size()), Existing::Replace).commit().unwrap();
    assert_eq!(std::fs::read(&path).unwrap(), writer.finish().unwrap());

    let output =
        Output::create(GgufLayout::new(&path, &metadata, &tensors, None).unwrap(), Existing::Replace)
            .unwrap();
    assert!(output.write_at(0, 1, &[0; 5]).is_err() && output.write_at(2, 0, &[]).is_err());
    assert!(output.commit().is_err());
}

#[test]
fn a_set_replaces_its_earlier_parts_unless_they_are_to_be_kept() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, sizes: &[usize], existing| {
        filled(&folder.path().join(name), sizes, Some(1400), existing)
    };
    write("other.gguf", &[900; 2], Existing::Keep).commit().unwrap();
    write("m.gguf", &[900; 3], Existing::Keep).commit().unwrap();
    write("m.gguf", &[900; 2], Existing::Replace).commit().unwrap();
    write("m-00001-of-00002.gguf", &[800; 2], Existing::Replace).commit().unwrap();
    let sets = [
        "m-00001-of-00002.gguf",
        "m-00002-of-00002.gguf",
        "other-00001-of-00002.gguf",
        "other-00002-of-00002.gguf",
    ];
    assert_eq!(names(folder.path()), sets);
    assert_eq!(File::open(folder.path().join(sets[0])).unwrap().tensors()[1].shape, [800]);

    let outrun = write("late.gguf", &[900; 3], Existing::Keep);
    std::fs::write(folder.path().join("late-00002-of-00003.gguf"), "rival").unwrap();
    assert!(outrun.commit().is_err());
    assert_eq!(names(folder.path())[..2], ["late-00002-of-00003.gguf", sets[0]]);
}
