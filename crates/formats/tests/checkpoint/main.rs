//! Checkpoints built by hand, in memory. Conformance compares each format with its own library.

mod adapters;
mod folders;
mod pytorch;
mod quantized;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use hf2q_formats::Error;
use hf2q_formats::checkpoint::{Bytes, Checkpoint, Files, Tensor};
use proptest::prelude::*;
use serde_json::{Value as Json, json};

/// What was asked of the files: the verb, the file's name and the bytes.
type Log = Arc<Mutex<Vec<(&'static str, PathBuf, Range<u64>)>>>;

#[derive(Clone, Default)]
struct Folder {
    files: BTreeMap<String, Vec<u8>>,
    log: Log,
}

struct File(PathBuf, Vec<u8>, Log);

impl File {
    fn note(&self, verb: &'static str, range: Range<u64>) {
        assert!(range.start <= range.end && range.end <= self.size(), "{verb} {range:?}");
        self.2.lock().unwrap().push((verb, self.0.clone(), range));
    }
}

impl Bytes for File {
    fn path(&self) -> &Path {
        &self.0
    }

    fn size(&self) -> u64 {
        self.1.len() as u64
    }

    fn read(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>, Error> {
        self.note("read", range.clone());
        Ok(self.1[range.start as usize..range.end as usize].into())
    }

    fn release(&self, range: Range<u64>) {
        self.note("release", range);
    }
}

impl Files for Folder {
    fn path(&self) -> &Path {
        Path::new("folder")
    }

    fn names(&self) -> Vec<String> {
        self.files.keys().cloned().collect()
    }

    fn open(&self, name: &str) -> Result<Option<Arc<dyn Bytes>>, Error> {
        Ok(self
            .files
            .get(name)
            .map(|bytes| Arc::new(File(name.into(), bytes.clone(), self.log.clone())) as _))
    }
}

impl Folder {
    fn of(tensors: &[Stored]) -> Folder {
        Folder::default().with("model.safetensors", safetensors(tensors))
    }

    fn with(mut self, name: &str, bytes: Vec<u8>) -> Folder {
        self.files.insert(name.into(), bytes);
        self
    }

    fn with_json(self, name: &str, value: Json) -> Folder {
        self.with(name, format!("\u{feff}{value}\r\n").into())
    }

    fn checkpoint(&self) -> Result<Checkpoint, Error> {
        Checkpoint::open_from(self)
    }

    fn is_refused(&self, words: &str) {
        let message = self.checkpoint().expect_err(words).to_string();
        assert!(message.contains(words), "{message:?} lacks {words:?}");
    }

    /// Whatever a damaged folder holds, reading all of it gives values or an error.
    fn survives(&self) {
        for tensor in self.checkpoint().iter().flat_map(|checkpoint| checkpoint.tensors().values()) {
            tensor.release(0..tensor.values());
            let _ =
                (tensor.read(0, &mut vec![0.0; tensor.values()]), tensor.global_scale(), tensor.position());
            if let Some(ty) = tensor.exact_type() {
                let _ = tensor.read_blocks(0..tensor.values(), &mut vec![0; ty.row_bytes(tensor.values())]);
            }
        }
    }

    /// The ranges that one verb was given since the log was last emptied.
    fn asked(&self, verb: &str) -> Vec<Range<u64>> {
        self.log.lock().unwrap().iter().filter(|entry| entry.0 == verb).map(|entry| entry.2.clone()).collect()
    }
}

/// A tensor's name, safetensors' name for its type, its shape and its bytes.
type Stored = (String, &'static str, Vec<usize>, Vec<u8>);

fn stored(name: &str, ty: &'static str, shape: &[usize], bytes: Vec<u8>) -> Stored {
    (name.into(), ty, shape.to_vec(), bytes)
}

fn floats(name: &str, shape: &[usize], values: &[f32]) -> Stored {
    stored(name, "F32", shape, values.iter().flat_map(|value| value.to_le_bytes()).collect())
}

fn safetensors(tensors: &[Stored]) -> Vec<u8> {
    let mut header = json!({});
    let mut data = Vec::new();
    for (name, ty, shape, bytes) in tensors {
        header[name] =
            json!({"dtype": ty, "shape": shape, "data_offsets": [data.len(), data.len() + bytes.len()]});
        data.extend(bytes);
    }
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

fn values(tensor: &Tensor) -> Vec<f32> {
    let mut values = vec![f32::NAN; tensor.values()];
    tensor.read(0, &mut values).unwrap();
    values
}

fn names(checkpoint: &Checkpoint) -> Vec<&str> {
    checkpoint.tensors().keys().map(String::as_str).collect()
}

fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = prop::test_runner::RngSeed::Fixed(1);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}
