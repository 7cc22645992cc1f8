//! The readers of files, each of which must answer any bytes without a panic. The first byte picks one.
#![no_main]

use std::sync::LazyLock;

use hf2q_formats::checkpoint::Checkpoint;
use hf2q_formats::gguf::{File, Metadata};
use hf2q_formats::imatrix::Imatrix;
use hf2q_text::Tokenizer;

static FOLDER: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());
const NAMES: [&str; 6] =
    ["a.gguf", "a.imatrix", "a.npy", "pytorch_model.bin", "model.safetensors", "tokenizer.model"];

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&choice, bytes)) = input.split_first() else { return };
    let folder = FOLDER.path();
    let name = NAMES[usize::from(choice) % NAMES.len()];
    let path = folder.join(name);
    std::fs::write(&path, bytes).unwrap();
    match name {
        "a.gguf" => drop(File::open(&path).map(|file| Tokenizer::from_metadata(file.metadata()))),
        "a.imatrix" => drop(Imatrix::read(&path)),
        "a.npy" => drop(hf2q_formats::npy::read(&path)),
        "tokenizer.model" => drop(hf2q_text::vocab::export(folder, 64, &mut Metadata::default())),
        _ => Checkpoint::open(folder).iter().flat_map(|checkpoint| checkpoint.tensors().values()).for_each(
            |tensor| {
                drop(tensor.read(0, &mut vec![0.0; tensor.values().min(4096)]));
            },
        ),
    }
    std::fs::remove_file(path).unwrap();
});
