//! Makes a seeded checkpoint from a config, converts it to f32, and runs it on the interpreter.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use hf2q_formats::checkpoint::{Adapter, Checkpoint};
use hf2q_formats::gguf::{File, Metadata, TensorSpec, Value, Writer};
use hf2q_formats::safetensors;
use hf2q_graph::check::{Random, Trial};
use hf2q_graph::{Interpreter, KvType};
use hf2q_models::{Error, Loaded, TensorRole, Typical, WeightSpec, as_published, describe_checkpoint, load};
use hf2q_quant::BlockType;
use serde_json::Value as Json;
use tempfile::TempDir;

/// Each tensor's shape and values, by name.
pub type NamedTensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

pub fn seeded(config: &Json) -> NamedTensors {
    let mut random = Random::new(7);
    let mut tensors = NamedTensors::new();
    for source in describe_checkpoint(config, None, None).unwrap().specs.iter().flat_map(WeightSpec::sources)
    {
        let count = source.shape.iter().product();
        let values = match source.typical {
            Typical::Bell { mean, deviation } => {
                random.values(count, deviation).iter().map(|x| x + mean).collect()
            }
            Typical::Below(end) => (0..count).map(|index| (index % end) as f32).collect(),
        };
        tensors.insert(source.name, (source.shape, values));
    }
    tensors
}

pub fn folder_of(files: &[(&str, Json)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, contents) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents.to_string()).unwrap();
    }
    folder
}

pub fn save(path: &Path, tensors: &NamedTensors) {
    let named: Vec<_> =
        tensors.clone().into_iter().map(|(name, (shape, values))| (name, shape, values)).collect();
    safetensors::write(path, BlockType::F32, &named).unwrap();
}

pub fn checkpoint(tensors: &NamedTensors) -> Checkpoint {
    let folder = tempfile::tempdir().unwrap();
    save(&folder.path().join(safetensors::SINGLE), tensors);
    Checkpoint::open(folder.path()).unwrap()
}

/// The contents of a GGUF file, which a test may change.
#[derive(Clone, Debug, PartialEq)]
pub struct TestModel {
    pub metadata: Metadata,
    pub tensors: NamedTensors,
}

impl TestModel {
    pub fn of(config: &Json) -> TestModel {
        TestModel::from(config, &seeded(config)).unwrap()
    }

    pub fn from(config: &Json, tensors: &NamedTensors) -> Result<TestModel, Error> {
        TestModel::with_files(config, checkpoint(tensors), &[], None)
    }

    /// `files` lie beside the config, each with its contents.
    pub fn with_files(
        config: &Json,
        checkpoint: Checkpoint,
        files: &[(&str, Json)],
        adapter: Option<&Adapter>,
    ) -> Result<TestModel, Error> {
        let folder = folder_of(files);
        let checkpoint = as_published(config, checkpoint, adapter)?;
        let description = describe_checkpoint(config, Some(folder.path()), Some(&checkpoint))?;
        let tensors = description.specs.iter().map(|spec| {
            let mut values = vec![0.0; spec.height() * spec.width()];
            spec.read(&checkpoint, 0..spec.height(), &mut values).unwrap();
            assert_eq!(matches!(spec.role, TensorRole::ExpertTable { .. }), is_table(&spec.name));
            (spec.name.clone(), (spec.shape.clone(), values))
        });
        Ok(TestModel { tensors: tensors.collect(), metadata: description.metadata })
    }

    pub fn with_key(&self, key: &str, value: impl Into<Value>) -> TestModel {
        let mut changed = self.clone();
        changed.metadata.set(key, value);
        changed
    }

    /// A key of its architecture.
    pub fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.metadata.get("general.architecture").unwrap().as_str().unwrap())
    }

    pub fn file(&self) -> Arc<File> {
        let spec = |(name, (shape, _)): (&String, &(Vec<usize>, _))| TensorSpec {
            name: name.clone(),
            shape: shape.clone(),
            ty: if is_table(name) { BlockType::I32 } else { BlockType::F32 }.into(),
        };
        let specs: Vec<_> = self.tensors.iter().map(spec).collect();
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut writer =
            Writer::new(std::io::BufWriter::new(file.as_file()), &self.metadata, &specs).unwrap();
        for (name, (_, values)) in &self.tensors {
            let mut bytes = vec![0; 4 * values.len()];
            BlockType::F32.encode(values, &mut bytes);
            if is_table(name) {
                bytes = values.iter().flat_map(|x| (*x as i32).to_le_bytes()).collect();
            }
            writer.write(&bytes).unwrap();
        }
        writer.finish().unwrap().into_inner().unwrap();
        Arc::new(File::open(file.path()).unwrap())
    }

    pub fn load(&self) -> Result<Loaded, Error> {
        load(&self.file())
    }

    /// The logits of one sequence, fed in steps of these lengths.
    pub fn logits(&self, steps: &[usize]) -> Vec<f32> {
        let graph = self.load().unwrap().graph;
        let steps: Vec<_> = steps.iter().map(|rows| vec![*rows]).collect();
        Trial::new(&Interpreter, &graph, KvType::F32).unwrap().run(&steps).unwrap().swap_remove(0)
    }
}

fn is_table(name: &str) -> bool {
    name.ends_with("tid2eid.weight")
}

pub fn assert_refused<T>(result: Result<T, Error>, words: &str) {
    let message = result.err().unwrap_or_else(|| panic!("not refused: {words}")).to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}
