//! Reads a model's settings from `config.json` or from GGUF metadata, by both of their names.
//!
//! Invariant: each setting that was read, or that took its default, is recorded under its GGUF name.
//! That record is what conversion writes, so loading the result gives the same config.

use hf2q_formats::gguf::{self, Metadata, Value};
use serde_json::Value as Json;

use crate::{ARCHITECTURE, Error};

pub const CONFIG: &str = "config.json";

/// Limits on sizes, each far above any published model's. They keep products from overflowing.
pub const MAX_LAYERS: usize = 1 << 10;
pub const MAX_WIDTH: usize = 1 << 20;
const MAX_VOCAB: usize = 1 << 22;

/// A type of setting.
pub trait Setting: Sized {
    const EXPECTED: &'static str;
    fn from_value(value: &Value) -> Option<Self>;
    fn to_value(&self) -> Value;
}

impl Setting for usize {
    const EXPECTED: &'static str = "a whole number below 2^32";

    fn from_value(value: &Value) -> Option<usize> {
        // Some tools save 8192 as 8192.0.
        value.as_f64().filter(|x| x.fract() == 0.0 && (0.0..=u32::MAX.into()).contains(x)).map(|x| x as usize)
    }

    fn to_value(&self) -> Value {
        Value::U32(*self as u32)
    }
}

impl Setting for f32 {
    const EXPECTED: &'static str = "a number that is finite and not negative";

    fn from_value(value: &Value) -> Option<f32> {
        value.as_f64().map(|x| x as f32).filter(|x| x.is_finite() && *x >= 0.0)
    }

    fn to_value(&self) -> Value {
        Value::F32(*self)
    }
}

impl Setting for bool {
    const EXPECTED: &'static str = "true or false";

    fn from_value(value: &Value) -> Option<bool> {
        value.as_bool()
    }

    fn to_value(&self) -> Value {
        Value::Bool(*self)
    }
}

impl Setting for String {
    const EXPECTED: &'static str = "a string";

    fn from_value(value: &Value) -> Option<String> {
        value.as_str().map(str::to_owned)
    }

    fn to_value(&self) -> Value {
        Value::String(self.clone())
    }
}

enum Source<'a> {
    Config { json: Json, model_type: &'static str },
    Gguf(&'a gguf::File),
}

/// A config name may be a dotted path. A GGUF name leaves out the architecture's prefix.
pub struct Keys<'a> {
    architecture: &'static str,
    source: Source<'a>,
    record: Metadata,
}

impl<'a> Keys<'a> {
    pub fn of_config(architecture: &'static str, json: &Json, model_type: &'static str) -> Keys<'a> {
        let mut record = Metadata::default();
        record.set(ARCHITECTURE, architecture);
        Keys { architecture, source: Source::Config { json: gather_rope(json), model_type }, record }
    }

    pub fn of_gguf(architecture: &'static str, file: &'a gguf::File) -> Keys<'a> {
        Keys { architecture, source: Source::Gguf(file), record: Metadata::default() }
    }

    pub fn into_metadata(self) -> Metadata {
        self.record
    }

    pub fn is_gguf(&self) -> bool {
        matches!(self.source, Source::Gguf(_))
    }

    /// The whole of `config.json`, if it is the source and has this `model_type`.
    pub fn config_of(&self, wanted: &str) -> Option<&Json> {
        match &self.source {
            Source::Config { json, model_type } if *model_type == wanted => Some(json),
            _ => None,
        }
    }

    /// A setting that is not recorded, since conversion has no need to write it.
    pub fn peek<T: Setting>(&self, config: &str, gguf: &str) -> Result<Option<T>, Error> {
        let parsed = |value: &Value| {
            T::from_value(value).ok_or_else(|| self.invalid(config, gguf, value, T::EXPECTED))
        };
        match &self.source {
            Source::Gguf(file) => file.metadata().get(&self.gguf_key(gguf)).map(parsed).transpose(),
            Source::Config { json, .. } => match config.split('.').fold(json, |json, name| &json[name]) {
                Json::Null => Ok(None),
                Json::Bool(flag) => parsed(&Value::Bool(*flag)).map(Some),
                Json::String(text) => parsed(&Value::String(text.clone())).map(Some),
                Json::Number(number) => parsed(&Value::F64(number.as_f64().unwrap_or(f64::NAN))).map(Some),
                _ => Err(self.invalid(config, gguf, "a list or an object", T::EXPECTED)),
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

    pub fn optional<T: Setting>(&mut self, config: &str, gguf: &str) -> Result<Option<T>, Error> {
        Ok(self.peek(config, gguf)?.map(|value| self.record(gguf, value)))
    }

    pub fn get_or<T: Setting>(&mut self, config: &str, gguf: &str, default: T) -> Result<T, Error> {
        let value = self.peek(config, gguf)?.unwrap_or(default);
        Ok(self.record(gguf, value))
    }

    pub fn get<T: Setting>(&mut self, config: &str, gguf: &str) -> Result<T, Error> {
        self.optional(config, gguf)?.ok_or_else(|| {
            let (file, key) = self.locate(config, gguf);
            Error::MissingKey { file, key }
        })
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
