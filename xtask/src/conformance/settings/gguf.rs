//! The keys that llama.cpp reads for our architectures and projectors.

use std::collections::{BTreeSet, HashMap};
use std::fs::read_to_string;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hf2q_formats::gguf::{File, Metadata, TensorSpec, Value, Writer};
use hf2q_models::{Description, TensorRole, describe_checkpoint, describe_gguf, towers};
use hf2q_quant::BlockType;

use super::{Fate, Harmless, SettingCounts, harmless, names_after};
use crate::Result;
use crate::conformance::CheckContext;
use crate::conformance::tiny::{Aspect, CHECKS, distinct};

#[rustfmt::skip]
const HARMLESS: Harmless = &[
    ("a label", &["general.name", "general.file_type"]),
    ("it lets llama.cpp round activations to 4 bits", &["general.tensor_extra.name", "general.tensor_extra.prec_a4"]),
    ("the file's reader obeys it", &["split.no", "split.count", "split.tensors.count"]),
    ("the tensors' shapes repeat it", &["vocab_size", "feed_forward_length", "expert_feed_forward_length"]),
    ("it counts experts or their groups, and there are none", &["expert_used_count", "expert_group_used_count"]),
    ("llama.cpp only prints it", &["rope.scaling.finetuned", "classifier.output_labels"]),
    ("it applies only with YaRN", &["rope.scaling.original_context_length"]),
    ("it is for sound", &["has_audio_encoder", "has_gen_audio_encoder"]),
    ("its other name is there, and wins", &["projector_type", "vision.projector_type"]),
];

type ReadSettings = fn(&Arc<File>) -> std::result::Result<Metadata, hf2q_models::Error>;

/// A tiny model whose keys can be changed.
struct ProbedFile {
    architecture: String,
    metadata: Metadata,
    tensors: Vec<TensorSpec>,
    /// Gives the settings as they were taken.
    read: ReadSettings,
    path: PathBuf,
}

pub fn check(context: &CheckContext) -> Result<()> {
    let source = context.peers.llama_source();
    let path = context.scratch("probe.gguf");
    let mut tally = SettingCounts::default();
    for variant in distinct().filter(|variant| variant.exception(Aspect::Peer).is_none()) {
        let harmless = harmless(HARMLESS, &CHECKS[variant.family].harmless.gguf);
        let description = describe_checkpoint(&variant.config, None, None)?;
        let model = ProbedFile::new(description, |file| Ok(describe_gguf(file)?.metadata), &path);
        model.judge(model_keys(&source, &variant.architecture)?, &harmless, &mut tally)?;

        let Some(projector) = towers::describe(&variant.config, None, None)? else { continue };
        let mut tower =
            ProbedFile::new(projector.description, |file| Ok(towers::load_with_settings(file)?.1), &path);
        let (patch_matrix, shape) = projector.patch_shape;
        if let Some(spec) = tower.tensors.iter_mut().find(|spec| spec.name == patch_matrix) {
            spec.shape = shape;
        }
        tower.judge(projector_keys(&source)?, &harmless, &mut tally)?;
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
    let own = match architecture {
        "glm4moe" => "glm4-moe",
        "gpt-oss" => "openai-moe",
        "granitehybrid" => "granite-hybrid",
        "nemotron_h" | "nemotron_h_moe" => "nemotron-h",
        other => other,
    };
    let own = format!("models/{own}");
    for file in ["llama-model", "llama-model-loader", &own] {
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

impl ProbedFile {
    fn new(Description { metadata, specs, .. }: Description, read: ReadSettings, path: &Path) -> ProbedFile {
        let architecture =
            metadata.get("general.architecture").and_then(Value::as_str).unwrap_or_default().to_owned();
        let listed = |spec: hf2q_models::WeightSpec| {
            let ty = if matches!(spec.role, TensorRole::ExpertTable { .. }) {
                BlockType::I32
            } else {
                BlockType::F32
            };
            TensorSpec { name: spec.name, shape: spec.shape, ty: ty.into() }
        };
        ProbedFile {
            architecture,
            metadata,
            tensors: specs.into_iter().map(listed).collect(),
            read,
            path: path.to_owned(),
        }
    }

    fn judge(
        &self,
        keys: BTreeSet<String>,
        harmless: &BTreeSet<&str>,
        tally: &mut SettingCounts,
    ) -> Result<()> {
        let usual = self.settings(&self.metadata)??;
        for key in keys {
            let short = key.strip_prefix(&format!("{}.", self.architecture)).unwrap_or(&key);
            tally.add(&self.architecture, short, self.fate(&key, &usual)?, harmless);
        }
        Ok(())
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
        let odd: [Value; 4] = [14_u32.into(), 2.7_f32.into(), "odd".into(), vec![14_i32, 1, 1, 0].into()];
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
