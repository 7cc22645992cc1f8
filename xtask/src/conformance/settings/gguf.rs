//! The keys that llama.cpp reads for our architectures and projectors.

use std::collections::{BTreeSet, HashMap};
use std::fs::read_to_string;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hf2q_formats::gguf::{File, Metadata, TensorSpec, Value, Writer};
use hf2q_models::{Description, Role, describe_checkpoint, describe_gguf, towers};
use hf2q_quant::BlockType;

use super::tiny::{NAMES, OTHER_NAMES, tiny};
use super::{Fate, Harmless, Tally, names_after};
use crate::Result;
use crate::conformance::Context;

#[rustfmt::skip]
const HARMLESS: Harmless = &[
    ("a label", &["general.name", "general.file_type"]),
    ("it lets llama.cpp round activations to 4 bits", &["general.tensor_extra.name", "general.tensor_extra.prec_a4"]),
    ("the file's reader obeys it", &["split.no", "split.count", "split.tensors.count"]),
    ("the tensors' shapes repeat it", &["vocab_size", "feed_forward_length", "expert_feed_forward_length"]),
    ("it counts experts or their groups, and there are none", &["expert_used_count", "expert_group_used_count"]),
    ("llama.cpp only prints it", &["rope.scaling.finetuned", "classifier.output_labels"]),
    ("it applies only with YaRN", &["rope.scaling.original_context_length"]),
    ("text has one position on every axis", &["dflash:rope.dimension_sections"]),
    ("there is no rope", &["bert:rope.freq_base", "bert:rope.dimension_count"]),
    ("a classifier's tensors decide", &["bert:pooling_type"]),
    ("a draft block's tensors decide", &["deepseek4:nextn_predict_layers"]),
    ("it is for sound", &["clip:has_audio_encoder", "clip:has_gen_audio_encoder"]),
    ("its other name is there, and wins", &["clip:projector_type", "clip:vision.projector_type", "deepseek4:rope.scale_linear"]),
    ("Gemma's images fill one area", &["clip:vision.image_size", "clip:vision.image_min_pixels"]),
];

type Read = fn(&Arc<File>) -> std::result::Result<Metadata, hf2q_models::Error>;

/// A tiny model whose keys can be changed.
struct Subject {
    architecture: String,
    metadata: Metadata,
    tensors: Vec<TensorSpec>,
    /// Gives the settings as they were taken.
    read: Read,
    path: PathBuf,
}

pub fn check(context: &Context) -> Result<()> {
    let (source, path) = (context.peers.llama_source(), context.scratch("probe.gguf"));
    let mut tally = Tally::default();
    let mut judge = |subject: Subject, keys: BTreeSet<String>| -> Result<()> {
        let usual = subject.settings(&subject.metadata)??;
        for key in keys {
            let short = key.strip_prefix(&format!("{}.", subject.architecture)).unwrap_or(&key);
            tally.add(&subject.architecture, short, subject.fate(&key, &usual)?, HARMLESS);
        }
        Ok(())
    };
    for name in NAMES.into_iter().chain(OTHER_NAMES) {
        let description = describe_checkpoint(&tiny(name), None, None)?;
        let subject = Subject::new(description, |file| Ok(describe_gguf(file)?.metadata), &path);
        let keys = model_keys(&source, &subject.architecture)?;
        judge(subject, keys)?;
    }
    for name in ["qwen3-vl", "gemma4-vision"] {
        let projector = towers::describe(&tiny(name), None, None)?.ok_or("the model has no tower")?;
        let mut subject =
            Subject::new(projector.description, |file| Ok(towers::load_with_settings(file)?.1), &path);
        let (patch_matrix, shape) = projector.patch_shape;
        subject
            .tensors
            .iter_mut()
            .filter(|spec| spec.name == patch_matrix)
            .for_each(|spec| spec.shape = shape.clone());
        judge(subject, projector_keys(&source)?)?;
    }
    tally.verdict()
}

/// The quoted text on each line that has `marker`, by the name that follows the marker.
fn definitions<'t>(text: &'t str, marker: &'t str) -> HashMap<&'t str, &'t str> {
    let defined = |line: &'t str| Some((names_after(line, marker).next()?, line.split('"').nth(1)?));
    text.lines().filter_map(defined).collect()
}

fn model_keys(source: &Path, architecture: &str) -> Result<BTreeSet<String>> {
    let table = read_to_string(source.join("src/llama-arch.cpp"))?;
    let spellings = definitions(&table, "{ LLM_KV_");
    let mut keys = BTreeSet::new();
    for file in ["llama-model", "llama-model-loader", &format!("models/{architecture}")] {
        for name in names_after(&read_to_string(source.join(format!("src/{file}.cpp")))?, "(LLM_KV_") {
            let key = spellings.get(name).ok_or_else(|| format!("llama.cpp does not spell LLM_KV_{name}"))?;
            keys.insert(key.replace("%s", architecture));
        }
    }
    let drafting = read_to_string(source.join("common/speculative.cpp"))?;
    keys.extend(
        names_after(&drafting, &format!("\"{architecture}.")).map(|name| format!("{architecture}.{name}")),
    );
    // The vocabulary claims its own.
    keys.retain(|key| !key.starts_with("tokenizer."));
    Ok(keys)
}

fn projector_keys(source: &Path) -> Result<BTreeSet<String>> {
    let table = read_to_string(source.join("tools/mtmd/mtmd-impl.h"))?;
    let keys = definitions(&table, "#define KEY_").into_values().map(|key| key.replace("%s", "vision"));
    let is_for_sound = |key: &str| key.starts_with("clip.audio.") || key.starts_with("clip.gen.");
    Ok(keys.filter(|key| key.starts_with("clip.") && !is_for_sound(key)).collect())
}

impl Subject {
    fn new(Description { metadata, specs, .. }: Description, read: Read, path: &Path) -> Subject {
        let architecture =
            metadata.get("general.architecture").and_then(Value::as_str).unwrap_or_default().to_owned();
        let listed = |spec: hf2q_models::WeightSpec| {
            let ty =
                if matches!(spec.role, Role::ExpertTable { .. }) { BlockType::I32 } else { BlockType::F32 };
            TensorSpec { name: spec.name, shape: spec.shape, ty: ty.into() }
        };
        Subject {
            architecture,
            metadata,
            tensors: specs.into_iter().map(listed).collect(),
            read,
            path: path.to_owned(),
        }
    }

    fn settings(&self, metadata: &Metadata) -> Result<std::result::Result<Metadata, hf2q_models::Error>> {
        let mut writer = Writer::new(Vec::new(), metadata, &self.tensors)?;
        for spec in &self.tensors {
            let value: f32 = if spec.ty == BlockType::I32.into() { 0.0 } else { 1.0 };
            writer.write(&value.to_le_bytes().repeat(spec.shape.iter().product()))?;
        }
        std::fs::write(&self.path, writer.finish()?)?;
        Ok(File::open(&self.path).map_err(Into::into).and_then(|file| (self.read)(&Arc::new(file))))
    }

    fn fate(&self, key: &str, usual: &Metadata) -> Result<Fate> {
        let fate_at = |value: Value| -> Result<Fate> {
            let mut metadata = self.metadata.clone();
            metadata.set(key, value);
            Ok(match self.settings(&metadata)? {
                Ok(settings) if settings == *usual => Fate::Ignored,
                Ok(_) => Fate::Obeyed,
                Err(_) => Fate::Refused,
            })
        };
        let odd: [Value; 4] = [14_u32.into(), 2.5_f32.into(), "odd".into(), vec![14_i32, 1, 1, 0].into()];
        let fates = odd.into_iter().map(fate_at).collect::<Result<Vec<_>>>()?;
        if fates.contains(&Fate::Ignored) {
            return Ok(Fate::Ignored);
        }
        // One of a switch's two values is the usual one. A number that may be 0 or 1 is no switch.
        let switch = fate_at(true.into())?.min(fate_at(false.into())?);
        let is_number = fate_at(0_u32.into())? == Fate::Ignored;
        Ok(match fates.into_iter().min() {
            Some(Fate::Obeyed) => Fate::Obeyed,
            _ if is_number => Fate::Refused,
            _ => switch,
        })
    }
}
