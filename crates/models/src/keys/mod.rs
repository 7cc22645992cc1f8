//! Reads a model's settings from `config.json` or from GGUF metadata, by both of their names.
//!
//! Invariant: each setting that was read, or that took its default, is recorded under its GGUF name.
//! That record is what conversion writes, so loading the result gives the same config.
//!
//! Invariant: reading a setting claims it. [`Keys::finish`] refuses a model with any other that could matter.

mod config;
mod inert;
mod unclaimed;

use std::cell::RefCell;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

use hf2q_formats::gguf::{self, Metadata, Value};
use hf2q_formats::{json, safetensors};
use serde_json::Value as Json;

use self::config::at;
pub use self::config::gathered;
pub use self::unclaimed::refuse_foreign_keys;
use crate::class::Class;
use crate::setting::{ListItem, SettingType, value_of};
use crate::{ARCHITECTURE, Error};

pub const CONFIG: &str = "config.json";
pub const GGUF_FILE: &str = "the GGUF file";

/// Limits on sizes, each far above any published model's. They keep sizes, multiplied together, from overflowing.
pub const MAX_LAYERS: usize = 1 << 10;
pub const MAX_WIDTH: usize = 1 << 20;
const MAX_VOCAB: usize = 1 << 22;

enum KeySource<'a> {
    Config { json: Json, model_type: &'static str, folder: Option<&'a Path>, tensors: Vec<&'a str> },
    Gguf(&'a gguf::File),
}

/// A config name may be a dotted path. A GGUF name leaves out the architecture's prefix.
pub struct Keys<'a> {
    architecture: &'static str,
    source: KeySource<'a>,
    record: Metadata,
    /// Paths in the config, or whole GGUF keys.
    claimed: RefCell<HashSet<String>>,
    /// Whether code that hf2q does not know may read the config.
    has_other_readers: bool,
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
        let has_other_readers = config::has_other_readers(json, model_type);
        let source = KeySource::Config { json: gathered(json), model_type, folder, tensors };
        Keys { architecture, source, record, claimed: RefCell::default(), has_other_readers }
    }

    pub fn of_gguf(architecture: &'static str, file: &'a gguf::File) -> Keys<'a> {
        Keys {
            architecture,
            source: KeySource::Gguf(file),
            record: Metadata::default(),
            claimed: RefCell::default(),
            has_other_readers: false,
        }
    }

    /// The record, unless a setting that is not claimed could change the result.
    pub fn finish(self) -> Result<Metadata, Error> {
        let claimed = self.claimed.into_inner();
        match self.source {
            KeySource::Gguf(file) => {
                unclaimed::check_keys(self.architecture, file.metadata(), &claimed, &self.record)?
            }
            KeySource::Config { json, .. } => {
                unclaimed::check_config(&json, &claimed, self.has_other_readers)?
            }
        }
        Ok(self.record)
    }

    /// The record, for a part of a checkpoint whose config is the text model's to claim.
    pub fn into_metadata(self) -> Metadata {
        self.record
    }

    /// Claims a setting that has no effect in this family, whatever its value.
    pub fn pass_over(&self, config: &str, gguf: &str) {
        let name = if self.is_gguf() { self.gguf_key(gguf) } else { config.to_owned() };
        self.claimed.borrow_mut().insert(name);
    }

    /// For a family that is published with code of its own, whose switches the family checks itself.
    pub fn follow_publishers_code(&mut self) {
        self.has_other_readers = false;
    }

    pub fn architecture(&self) -> &'static str {
        self.architecture
    }

    /// For a class that llama.cpp gives another architecture under some settings. Nothing may be recorded yet.
    pub fn set_architecture(&mut self, architecture: &'static str) {
        self.architecture = architecture;
        self.record.set(ARCHITECTURE, architecture);
    }

    pub fn is_gguf(&self) -> bool {
        matches!(self.source, KeySource::Gguf(_))
    }

    /// Whether the source is a config of this `model_type`.
    pub fn is_config_of(&self, wanted: &str) -> bool {
        matches!(self.source, KeySource::Config { model_type, .. } if model_type == wanted)
    }

    /// Whether the source is a GGUF file that hf2q wrote.
    pub fn is_own_file(&self) -> bool {
        matches!(self.source, KeySource::Gguf(file) if crate::is_own(file.metadata()))
    }

    /// Claims a setting of `config.json`, with all that is in it. It is null for a GGUF file.
    pub fn raw(&self, config: &str) -> &Json {
        let KeySource::Config { json, .. } = &self.source else { return &Json::Null };
        self.pass_over(config, "");
        at(json, config)
    }

    /// Whether `config.json` has a setting, even as null. It is not claimed.
    pub fn states(&self, config: &str) -> bool {
        let KeySource::Config { json, .. } = &self.source else { return false };
        match config.rsplit_once('.') {
            Some((parent, name)) => at(json, parent).get(name).is_some(),
            None => json.get(config).is_some(),
        }
    }

    /// Where `config.json` has no `usual`, the setting `other` stands for it. Both may be dotted paths.
    pub fn respell(&mut self, usual: &str, other: &str) {
        self.assume(usual, self.raw(other).clone());
    }

    /// Gives a setting that `config.json` leaves out its default in transformers.
    pub fn assume(&mut self, usual: &str, value: impl Into<Json>) {
        if matches!(&self.source, KeySource::Config { json, .. } if at(json, usual).is_null()) {
            self.replace(usual, value);
        }
    }

    /// Gives a setting of `config.json` the value that follows from others.
    pub fn replace(&mut self, config: &str, value: impl Into<Json>) {
        let KeySource::Config { json, .. } = &mut self.source else { return };
        let (parent, name) = config.rsplit_once('.').unwrap_or(("", config));
        let pointer: String = parent.split_terminator('.').flat_map(|name| ["/", name]).collect();
        if let Some(Json::Object(object)) = json.pointer_mut(&pointer) {
            object.insert(name.into(), value.into());
        }
    }

    /// The names of the checkpoint's tensors, for a setting that they decide. `None` without a checkpoint.
    pub fn tensor_names(&self) -> Option<&[&str]> {
        match &self.source {
            KeySource::Config { tensors, .. } if !tensors.is_empty() => Some(tensors),
            _ => None,
        }
    }

    /// The names of the tensors, in either kind of file.
    pub fn stored_names(&self) -> Vec<&str> {
        match &self.source {
            KeySource::Config { tensors, .. } => tensors.clone(),
            KeySource::Gguf(file) => file.tensors().iter().map(|tensor| tensor.name.as_str()).collect(),
        }
    }

    /// The shape of a tensor of the GGUF file, for a setting that it decides.
    pub fn stored_shape(&self, name: &str) -> Option<&[usize]> {
        let KeySource::Gguf(file) = self.source else { return None };
        file.tensor(name).map(|tensor| &tensor.shape[..])
    }

    /// The checkpoint's folder, if there is one.
    pub fn folder(&self) -> Option<&Path> {
        if let KeySource::Config { folder, .. } = self.source { folder } else { None }
    }

    /// A file of the checkpoint, if it is there.
    pub fn side_path(&self, name: &str) -> Option<PathBuf> {
        let path = self.folder()?.join(name);
        (safetensors::stays_inside(name) && path.exists()).then_some(path)
    }

    /// A JSON file of the checkpoint, such as `1_Pooling/config.json`, if it is there.
    pub fn side_file(&self, name: &str) -> Result<Option<Json>, Error> {
        Ok(self.side_path(name).map(|path| json::read(&path)).transpose()?)
    }

    /// A setting that is not recorded, since conversion has no need to write it.
    pub fn peek<T: SettingType>(&self, config: &str, gguf: &str) -> Result<Option<T>, Error> {
        self.pass_over(config, gguf);
        let invalid = |found: &dyn ToString| self.invalid(config, gguf, found.to_string(), T::EXPECTED);
        match &self.source {
            KeySource::Gguf(file) => match file.metadata().get(&self.gguf_key(gguf)) {
                None => Ok(None),
                Some(value) => T::from_value(value).map(Some).ok_or_else(|| invalid(value)),
            },
            KeySource::Config { json, .. } => match at(json, config) {
                Json::Null => Ok(None),
                found => T::from_json(found).map(Some).ok_or_else(|| match value_of(found) {
                    Some(value) => invalid(&value),
                    None => invalid(&"a mixed list or an object"),
                }),
            },
        }
    }

    /// Refuses a model whose setting is there, and is not the one value that the family computes.
    /// A name is empty where one kind of file has no such setting.
    pub fn require<T: SettingType + PartialEq>(
        &self,
        config: &str,
        gguf: &str,
        only: T,
    ) -> Result<(), Error> {
        match self.peek::<T>(config, gguf)? {
            Some(found) if found != only => Err(self.uncomputed(config, gguf, found.to_value())),
            _ => Ok(()),
        }
    }

    /// Whether a switch that only `config.json` has is on. It is off by default.
    pub fn is_on(&self, config: &str) -> Result<bool, Error> {
        Ok(self.config_only(config)?.unwrap_or(false))
    }

    /// A setting that only `config.json` has.
    pub fn config_only<T: SettingType>(&self, config: &str) -> Result<Option<T>, Error> {
        if self.is_gguf() { Ok(None) } else { self.peek(config, "") }
    }

    /// A setting that only a GGUF file has.
    pub fn gguf_only<T: SettingType>(&self, gguf: &str) -> Result<Option<T>, Error> {
        if self.is_gguf() { self.peek("", gguf) } else { Ok(None) }
    }

    /// Records a value under a GGUF name, and hands it back.
    pub fn record<T: SettingType>(&mut self, gguf: &str, value: T) -> T {
        self.record.set(self.gguf_key(gguf), value.to_value());
        value
    }

    /// What has been recorded under a GGUF name.
    pub fn recorded<T: SettingType>(&self, gguf: &str) -> Option<T> {
        self.record.get(&self.gguf_key(gguf)).and_then(T::from_value)
    }

    /// Records a value under a whole key, such as one of the tokenizer's.
    pub fn record_key(&mut self, key: &str, value: impl Into<Value>) {
        self.record.set(key, value);
    }

    /// A required setting that a GGUF file has under a whole key.
    pub fn whole_key<T: SettingType>(&mut self, config: &str, key: &str) -> Result<T, Error> {
        let value = match self.source {
            KeySource::Gguf(file) => (file.metadata().get(key).and_then(T::from_value))
                .ok_or_else(|| Error::MissingKey { file: GGUF_FILE, key: key.into() })?,
            KeySource::Config { .. } => self.peek(config, "")?.ok_or_else(|| self.missing(config, ""))?,
        };
        self.record_key(key, value.to_value());
        Ok(value)
    }

    /// A setting for each layer, given once for all or as a list, which may be longer. It is not recorded.
    pub fn by_layer<T: ListItem + Clone>(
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

    pub fn optional<T: SettingType>(&mut self, config: &str, gguf: &str) -> Result<Option<T>, Error> {
        Ok(self.peek(config, gguf)?.map(|value| self.record(gguf, value)))
    }

    pub fn get_or<T: SettingType>(&mut self, config: &str, gguf: &str, default: T) -> Result<T, Error> {
        let value = self.peek(config, gguf)?.unwrap_or(default);
        Ok(self.record(gguf, value))
    }

    pub fn get<T: SettingType>(&mut self, config: &str, gguf: &str) -> Result<T, Error> {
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
        let KeySource::Gguf(file) = self.source else {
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

    pub fn uncomputed(&self, config: &str, gguf: &str, found: impl ToString) -> Error {
        let (file, key) = self.locate(config, gguf);
        Error::uncomputed(file, &key, found)
    }

    fn locate(&self, config: &str, gguf: &str) -> (&'static str, String) {
        match self.source {
            KeySource::Config { .. } => (CONFIG, config.to_owned()),
            KeySource::Gguf(_) => (GGUF_FILE, self.gguf_key(gguf)),
        }
    }

    fn gguf_key(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }
}
