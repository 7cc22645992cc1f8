//! Reads a model's settings from `config.json` or from GGUF metadata, by both of their names.
//!
//! Invariant: each setting that was read, or that took its default, is recorded under its GGUF name.
//! That record is what conversion writes, so loading the result gives the same config.

use std::path::Path;

use hf2q_formats::gguf::{self, Metadata, Value};
use hf2q_formats::{json, safetensors};
use serde_json::Value as Json;

use crate::family::Class;
use crate::setting::{Item, Setting, value_of};
use crate::{ARCHITECTURE, Error};

pub const CONFIG: &str = "config.json";

/// Limits on sizes, each far above any published model's. They keep products from overflowing.
pub const MAX_LAYERS: usize = 1 << 10;
pub const MAX_WIDTH: usize = 1 << 20;
const MAX_VOCAB: usize = 1 << 22;

enum Source<'a> {
    Config { json: Json, model_type: &'static str, folder: Option<&'a Path>, tensors: Vec<&'a str> },
    Gguf(&'a gguf::File),
}

/// A config name may be a dotted path. A GGUF name leaves out the architecture's prefix.
pub struct Keys<'a> {
    architecture: &'static str,
    source: Source<'a>,
    record: Metadata,
}

impl<'a> Keys<'a> {
    /// `tensors` are the checkpoint's names: none, if there is only a config.
    pub fn of_config(
        class: &Class,
        json: &Json,
        folder: Option<&'a Path>,
        tensors: Vec<&'a str>,
    ) -> Keys<'a> {
        let Class { architecture, model_type, .. } = *class;
        let mut record = Metadata::default();
        record.set(ARCHITECTURE, architecture);
        let json = gather_rope(&gather_text(json));
        Keys { architecture, source: Source::Config { json, model_type, folder, tensors }, record }
    }

    pub fn of_gguf(architecture: &'static str, file: &'a gguf::File) -> Keys<'a> {
        Keys { architecture, source: Source::Gguf(file), record: Metadata::default() }
    }

    pub fn into_metadata(self) -> Metadata {
        self.record
    }

    pub fn architecture(&self) -> &'static str {
        self.architecture
    }

    pub fn is_gguf(&self) -> bool {
        matches!(self.source, Source::Gguf(_))
    }

    /// The whole of `config.json`, if it is the source and has this `model_type`.
    pub fn config_of(&self, wanted: &str) -> Option<&Json> {
        match &self.source {
            Source::Config { json, model_type, .. } if *model_type == wanted => Some(json),
            _ => None,
        }
    }

    /// The whole of `config.json`, or null for a GGUF file.
    pub fn json(&self) -> &Json {
        if let Source::Config { json, .. } = &self.source { json } else { &Json::Null }
    }

    /// Where `config.json` has no `usual`, the setting `other` stands for it. Both may be dotted paths.
    pub fn respell(&mut self, usual: &str, other: &str) {
        self.assume(usual, at(self.json(), other).clone());
    }

    /// Gives a setting that `config.json` leaves out its default in transformers.
    pub fn assume(&mut self, usual: &str, value: impl Into<Json>) {
        let Source::Config { json, .. } = &mut self.source else { return };
        let (parent, name) = usual.rsplit_once('.').unwrap_or(("", usual));
        let pointer: String = parent.split_terminator('.').flat_map(|name| ["/", name]).collect();
        if let Some(Json::Object(object)) = json.pointer_mut(&pointer)
            && object.get(name).is_none_or(Json::is_null)
        {
            object.insert(name.into(), value.into());
        }
    }

    /// The names of the checkpoint's tensors, for a setting that they decide. `None` without a checkpoint.
    pub fn tensor_names(&self) -> Option<&[&str]> {
        match &self.source {
            Source::Config { tensors, .. } if !tensors.is_empty() => Some(tensors),
            _ => None,
        }
    }

    /// The names of the tensors, in either kind of file.
    pub fn stored_names(&self) -> Vec<&str> {
        match &self.source {
            Source::Config { tensors, .. } => tensors.clone(),
            Source::Gguf(file) => file.tensors().iter().map(|tensor| tensor.name.as_str()).collect(),
        }
    }

    /// The shape of a tensor of the GGUF file, for a setting that it decides.
    pub fn stored_shape(&self, name: &str) -> Option<&[usize]> {
        let Source::Gguf(file) = self.source else { return None };
        file.tensor(name).map(|tensor| &tensor.shape[..])
    }

    /// A JSON file of the checkpoint, such as `1_Pooling/config.json`, if it is there.
    pub fn side_file(&self, name: &str) -> Result<Option<Json>, Error> {
        let Source::Config { folder: Some(folder), .. } = self.source else { return Ok(None) };
        let path = Some(folder.join(name)).filter(|path| safetensors::stays_inside(name) && path.exists());
        Ok(path.map(|path| json::read(&path)).transpose()?)
    }

    /// A setting that is not recorded, since conversion has no need to write it.
    pub fn peek<T: Setting>(&self, config: &str, gguf: &str) -> Result<Option<T>, Error> {
        let parsed = |value: &Value| {
            T::from_value(value).ok_or_else(|| self.invalid(config, gguf, value, T::EXPECTED))
        };
        match &self.source {
            Source::Gguf(file) => file.metadata().get(&self.gguf_key(gguf)).map(parsed).transpose(),
            Source::Config { json, .. } => match at(json, config) {
                Json::Null => Ok(None),
                found => match value_of(found) {
                    Some(value) => parsed(&value).map(Some),
                    None => Err(self.invalid(config, gguf, "a mixed list or an object", T::EXPECTED)),
                },
            },
        }
    }

    /// A setting that only `config.json` has.
    pub fn config_only<T: Setting>(&self, config: &str) -> Result<Option<T>, Error> {
        if self.is_gguf() { Ok(None) } else { self.peek(config, "") }
    }

    /// A setting that only a GGUF file has.
    pub fn gguf_only<T: Setting>(&self, gguf: &str) -> Result<Option<T>, Error> {
        if self.is_gguf() { self.peek("", gguf) } else { Ok(None) }
    }

    /// Records a value under a GGUF name, and hands it back.
    pub fn record<T: Setting>(&mut self, gguf: &str, value: T) -> T {
        self.record.set(self.gguf_key(gguf), value.to_value());
        value
    }

    /// Records a value under a whole key, such as one of the tokenizer's.
    pub fn record_key(&mut self, key: &str, value: impl Into<Value>) {
        self.record.set(key, value);
    }

    /// A required setting that a GGUF file has under a whole key.
    pub fn whole_key<T: Setting>(&mut self, config: &str, key: &str) -> Result<T, Error> {
        let value = match self.source {
            Source::Gguf(file) => (file.metadata().get(key).and_then(T::from_value))
                .ok_or_else(|| Error::MissingKey { file: "the GGUF file", key: key.into() })?,
            Source::Config { .. } => self.peek(config, "")?.ok_or_else(|| self.missing(config, ""))?,
        };
        self.record_key(key, value.to_value());
        Ok(value)
    }

    /// A setting for each layer, given once for all or as a list, which may be longer. It is not recorded.
    pub fn by_layer<T: Item + Clone>(
        &self,
        config: &str,
        gguf: &str,
        layers: usize,
    ) -> Result<Option<Vec<T>>, Error> {
        if let Ok(one) = self.peek::<T>(config, gguf) {
            return Ok(one.map(|one| vec![one; layers]));
        }
        let list: Vec<T> = self.peek(config, gguf)?.unwrap_or_default();
        let short = || {
            self.invalid(
                config,
                gguf,
                format!("a list of {}", list.len()),
                format!("as long as the {layers} layers"),
            )
        };
        list.get(..layers).map(|list| Some(list.to_vec())).ok_or_else(short)
    }

    /// Records a setting for each layer: as one value if they are all the same, unless `as_list`.
    pub fn record_by_layer(&mut self, gguf: &str, values: Vec<usize>, as_list: bool) -> Vec<usize> {
        if as_list || values.iter().any(|value| *value != values[0]) {
            return self.record(gguf, values);
        }
        self.record(gguf, values[0]);
        values
    }

    pub fn optional<T: Setting>(&mut self, config: &str, gguf: &str) -> Result<Option<T>, Error> {
        Ok(self.peek(config, gguf)?.map(|value| self.record(gguf, value)))
    }

    pub fn get_or<T: Setting>(&mut self, config: &str, gguf: &str, default: T) -> Result<T, Error> {
        let value = self.peek(config, gguf)?.unwrap_or(default);
        Ok(self.record(gguf, value))
    }

    pub fn get<T: Setting>(&mut self, config: &str, gguf: &str) -> Result<T, Error> {
        self.optional(config, gguf)?.ok_or_else(|| self.missing(config, gguf))
    }

    /// A count from 1 to `limit`. It is required unless it has a default.
    pub fn count(
        &mut self,
        config: &str,
        gguf: &str,
        default: Option<usize>,
        limit: usize,
    ) -> Result<usize, Error> {
        let count = match default {
            Some(default) => self.get_or(config, gguf, default)?,
            None => self.get(config, gguf)?,
        };
        if !(1..=limit).contains(&count) {
            return Err(self.invalid(config, gguf, count, format!("from 1 to {limit}")));
        }
        Ok(count)
    }

    /// A count from 0, which is its default, to `limit`.
    pub fn up_to(&mut self, config: &str, gguf: &str, limit: usize) -> Result<usize, Error> {
        match self.get_or(config, gguf, 0)? {
            count if count <= limit => Ok(count),
            count => Err(self.invalid(config, gguf, count, format!("at most {limit}"))),
        }
    }

    /// The rows of the embedding. Older GGUF files have no key for it, so there the tensor decides.
    pub fn vocab_size(&mut self) -> Result<usize, Error> {
        let Source::Gguf(file) = self.source else {
            return self.count("vocab_size", "vocab_size", None, MAX_VOCAB);
        };
        let name = "token_embd.weight";
        let table = file.tensor(name).ok_or_else(|| Error::MissingTensor { name: name.into() })?;
        let rows = table.shape.first().copied().filter(|rows| (1..=MAX_VOCAB).contains(rows));
        rows.ok_or_else(|| Error::unsupported(format!("an embedding of shape {:?}", table.shape)))
    }

    pub fn missing(&self, config: &str, gguf: &str) -> Error {
        let (file, key) = self.locate(config, gguf);
        Error::MissingKey { file, key }
    }

    pub fn invalid(
        &self,
        config: &str,
        gguf: &str,
        found: impl ToString,
        expected: impl Into<String>,
    ) -> Error {
        let (file, key) = self.locate(config, gguf);
        Error::InvalidKey { file, key, found: found.to_string(), expected: expected.into() }
    }

    fn locate(&self, config: &str, gguf: &str) -> (&'static str, String) {
        match self.source {
            Source::Config { .. } => (CONFIG, config.to_owned()),
            Source::Gguf(_) => ("the GGUF file", self.gguf_key(gguf)),
        }
    }

    fn gguf_key(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }
}

fn at<'j>(json: &'j Json, path: &str) -> &'j Json {
    path.split('.').fold(json, |json, name| &json[name])
}

/// Lifts the language model's settings out of a config that also has an image tower's.
fn gather_text(json: &Json) -> Json {
    let mut config = json.as_object().cloned().unwrap_or_default();
    for (name, value) in json["text_config"].as_object().into_iter().flatten() {
        // The outer model owns the output head.
        if name != "tie_word_embeddings" || json[name].is_null() {
            config.insert(name.clone(), value.clone());
        }
    }
    config.into()
}

/// Gathers the older spellings of the rope's settings under `rope_parameters`, as transformers does.
fn gather_rope(json: &Json) -> Json {
    let mut config = json.as_object().cloned().unwrap_or_default();
    let given = ["rope_scaling", "rope_parameters"].map(|name| json[name].as_object());
    let mut rope = given.into_iter().flatten().find(|rope| !rope.is_empty()).cloned().unwrap_or_default();
    let fallbacks = [
        ("rope_type", rope.get("type").cloned().unwrap_or_default()),
        ("rope_theta", json["rope_theta"].clone()),
        ("partial_rotary_factor", json["partial_rotary_factor"].clone()),
        ("original_max_position_embeddings", json["original_max_position_embeddings"].clone()),
    ];
    for (name, fallback) in fallbacks {
        if rope.get(name).is_none_or(Json::is_null) {
            rope.insert(name.into(), fallback);
        }
    }
    config.insert("rope_parameters".into(), rope.into());
    config.into()
}
