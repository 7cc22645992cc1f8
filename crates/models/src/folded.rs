//! Bonsai's GGUF files, whose matrices are stored in a rotated basis. The keys under `prism.hadamard` list them.
//!
//! Invariant: each listed tensor is one that the graph multiplies by or looks rows up in, so none is read unrotated.

use std::collections::HashMap;
use std::sync::Arc;

use hf2q_formats::gguf::{File, Value};
use hf2q_graph::Folding;

use crate::Error;
use crate::keys::GGUF_FILE;

const PREFIX: &str = "prism.hadamard.";
const NAMES: [&str; 11] = [
    "version",
    "tied_output",
    "block_size",
    "transform",
    "axis",
    "sign_mode",
    "sign_widths",
    "sign_values",
    "weight_names",
    "inverse_weight_names",
    "gdn_v_grouped",
];
/// Those that llama.cpp runs folded.
const ARCHITECTURES: [&str; 6] = ["llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next"];
const EMBEDDING: &str = "token_embd.weight";
const OUTPUT: &str = "output.weight";

/// By the tensor's name.
pub type Foldings = HashMap<String, Arc<Folding>>;

struct FoldingKeys<'a>(&'a File);

impl<'a> FoldingKeys<'a> {
    fn get(&self, name: &str) -> Option<&'a Value> {
        self.0.metadata().get(&format!("{PREFIX}{name}"))
    }

    fn invalid(&self, name: &str, expected: impl Into<String>) -> Error {
        let key = format!("{PREFIX}{name}");
        match self.get(name) {
            Some(found) => {
                let found = format!("{:.80}", found.to_string());
                Error::InvalidKey { file: GGUF_FILE, key, found, expected: expected.into() }
            }
            None => Error::MissingKey { file: GGUF_FILE, key },
        }
    }

    fn read<T>(&self, name: &str, expected: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<T, Error> {
        self.get(name).and_then(read).ok_or_else(|| self.invalid(name, expected))
    }

    fn one_of(&self, name: &str, known: &[&str]) -> Result<&'a str, Error> {
        self.read(name, &known.join(" or "), |value| value.as_str().filter(|text| known.contains(text)))
    }

    fn is_on(&self, name: &str) -> Result<bool, Error> {
        self.get(name).map_or(Ok(false), |_| self.read(name, "true or false", Value::as_bool))
    }

    /// The signs for each width of input. `None` if every sign is 1.
    fn signs(&self) -> Result<Option<HashMap<usize, Vec<f32>>>, Error> {
        const EXPECTED: &str = "a 1 or a -1 for each column of each width";
        if self.one_of("sign_mode", &["identity", "explicit"])? == "identity" {
            return Ok(None);
        }
        let values = self.read("sign_values", EXPECTED, Value::as_ints)?;
        let mut rest = &values[..];
        let mut signs = HashMap::new();
        for width in self.read("sign_widths", "a list of widths", Value::as_ints)? {
            let own = usize::try_from(width).ok().and_then(|width| rest.split_off(..width));
            let own = own.ok_or_else(|| self.invalid("sign_values", EXPECTED))?;
            signs.insert(own.len(), own.iter().map(|&sign| sign as f32).collect());
        }
        if !rest.is_empty() || values.iter().any(|sign| sign.unsigned_abs() != 1) {
            return Err(self.invalid("sign_values", EXPECTED));
        }
        Ok(Some(signs))
    }

    /// The folded matrices, and then the embedding if it is folded.
    fn tensors(&self) -> Result<Vec<&'a str>, Error> {
        const TABLES: &str = "inverse_weight_names";
        let matrices = self.read("weight_names", "a list of tensors", Value::as_strings)?;
        if let Some(name) = matrices.iter().find(|name| !is_foldable(name) || self.0.tensor(name).is_none()) {
            return Err(self
                .invalid("weight_names", format!("a list of the file's larger matrices, unlike `{name}`")));
        }
        let tables = match self.get(TABLES).map(Value::as_strings) {
            None => &[][..],
            Some(Some(tables)) if tables.iter().all(|name| name == EMBEDDING) => tables,
            Some(_) => return Err(self.invalid(TABLES, format!("`{EMBEDDING}` alone"))),
        };
        let is_tied = !tables.is_empty() && self.0.tensor(OUTPUT).is_none();
        if self.is_on("tied_output")? != is_tied {
            return Err(self.invalid("tied_output", "true just if a folded embedding is the output head too"));
        }
        Ok(matrices.iter().chain(tables).map(String::as_str).collect())
    }

    /// A folded DeltaNet's output matrix may keep the checkpoint's order of heads, where the file's other tensors cycle
    /// through the key heads.
    fn head_order(&self, columns: usize) -> Result<Option<[usize; 2]>, Error> {
        if !self.is_on("gdn_v_grouped")? {
            return Ok(None);
        }
        let count = |key| Some(self.0.metadata().setting(key)?.as_u64()? as usize).filter(|count| *count > 0);
        match (count("ssm.time_step_rank"), count("ssm.group_count")) {
            (Some(heads), Some(groups)) if heads.is_multiple_of(groups) && columns.is_multiple_of(heads) => {
                Ok(Some([heads / groups, columns / heads]))
            }
            _ => Err(self.invalid("gdn_v_grouped", "false, since the DeltaNet's heads form no groups")),
        }
    }
}

fn is_foldable(name: &str) -> bool {
    let Some(matrix) =
        name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')?.1.strip_suffix(".weight"))
    else {
        return name == OUTPUT;
    };
    let ffn = matrix.trim_end_matches("_exps").trim_end_matches("_shexp");
    ["attn_q", "attn_k", "attn_v", "attn_qkv", "attn_gate", "attn_output", "ssm_out"].contains(&matrix)
        || ["ffn_gate", "ffn_up", "ffn_gate_up", "ffn_down"].contains(&ffn)
}

/// It is empty for a file that has no key of Prism's.
pub fn read(file: &File) -> Result<Foldings, Error> {
    let mut own = file.metadata().iter().filter(|(key, _)| key.starts_with("prism.")).peekable();
    let Some(&(first, value)) = own.peek() else { return Ok(Foldings::new()) };
    let architecture = file.metadata().get("general.architecture").and_then(Value::as_str);
    if !architecture.is_some_and(|name| ARCHITECTURES.contains(&name)) {
        return Err(Error::uncomputed(GGUF_FILE, first, value));
    }
    if let Some((key, value)) =
        own.find(|(key, _)| !key.strip_prefix(PREFIX).is_some_and(|name| NAMES.contains(&name)))
    {
        return Err(Error::uncomputed(GGUF_FILE, key, value));
    }
    let keys = FoldingKeys(file);
    keys.read("version", "1 or 2", |value| value.as_u64().filter(|version| (1..=2).contains(version)))?;
    keys.one_of("transform", &["normalized-sylvester-walsh-hadamard"])?;
    keys.one_of("axis", &["input-last-dimension"])?;
    let is_run = |run: &usize| run.is_power_of_two() && *run <= Folding::LONGEST_RUN;
    let expected = format!("a power of two up to {}", Folding::LONGEST_RUN);
    let run = keys.read("block_size", &expected, |value| Some(value.as_u64()? as usize).filter(is_run))?;
    let signs = keys.signs()?;

    // Matrices that share a folding share their rotated input.
    let mut shared = HashMap::new();
    let mut foldings = Foldings::new();
    for name in keys.tensors()? {
        let columns = file.tensor(name).and_then(|tensor| tensor.shape.last().copied()).unwrap_or(0);
        if columns == 0 || !columns.is_multiple_of(run) {
            return Err(keys.invalid("block_size", format!("a divisor of the {columns} columns of `{name}`")));
        }
        let lacking =
            || keys.invalid("sign_widths", format!("a list with the {columns} columns of `{name}`"));
        let signs = signs
            .as_ref()
            .map_or(Some(&[][..]), |all| all.get(&columns).map(Vec::as_slice))
            .ok_or_else(lacking)?;
        let transposed = if name.ends_with(".ssm_out.weight") { keys.head_order(columns)? } else { None };
        let new = || Arc::new(Folding { run, signs: signs.to_vec(), transposed });
        foldings.insert(name.to_owned(), shared.entry((columns, transposed)).or_insert_with(new).clone());
    }
    Ok(foldings)
}
