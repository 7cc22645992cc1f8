//! Which model a name means. A name is only ever compared with ids: it is never read as a path.

use hf2q_hub::{HubName, is_address};

use crate::name::split_tag;
use crate::published::fits_tag;

/// These name no model in particular.
const PLACEHOLDERS: [&str; 3] = ["", "any", "default"];
/// How alike a name and an id must be, from 0 to 1, for the one to be a typo of the other.
const LEAST_LIKENESS: f64 = 0.7;
/// No id is this long, and comparing a longer name would take a while.
const MAX_NAME_BYTES: usize = 1024;

/// What a model can be called by.
#[derive(Clone, Copy)]
pub struct Spellings<'a> {
    pub id: &'a str,
    /// The id less any preset.
    pub base: &'a str,
    /// Its preset or its file's stem. With `None`, any preset in a name will do.
    pub variant: Option<&'a str>,
    /// Its whole name on the Hub.
    pub on_hub: Option<&'a str>,
}

/// A name taken apart, in lower case.
struct LooseName<'a> {
    owner: Option<&'a str>,
    model: &'a str,
    preset: Option<&'a str>,
}

pub fn is_placeholder(name: &str) -> bool {
    PLACEHOLDERS.iter().any(|placeholder| placeholder.eq_ignore_ascii_case(name.trim()))
}

/// The places of the models that `name` fits best: as it is, in another letter case, with a tag, or as the same model.
pub fn find(models: &[Spellings], name: &str) -> Vec<usize> {
    if name.len() > MAX_NAME_BYTES {
        return Vec::new();
    }
    let plain = plain(name);
    let (untagged, tag) = split_tag(&plain);
    let has_tag =
        |model: &Spellings| tag.is_none_or(|tag| model.variant.is_some_and(|own| fits_tag(own, tag)));
    let tests: [&dyn Fn(&Spellings) -> bool; 6] = [
        &|model| model.id == name,
        &|model| model.id.eq_ignore_ascii_case(&plain),
        &|model| model.on_hub.is_some_and(|own| own.eq_ignore_ascii_case(&plain)),
        &|model| model.base.eq_ignore_ascii_case(untagged) && has_tag(model),
        &|model| without_owner(model.base).eq_ignore_ascii_case(untagged) && has_tag(model),
        &|model| is_same_model(model, &plain),
    ];
    let places = |fits: &dyn Fn(&Spellings) -> bool| -> Vec<usize> {
        (0..models.len()).filter(|&place| fits(&models[place])).collect()
    };
    tests.into_iter().map(places).find(|found| !found.is_empty()).unwrap_or_default()
}

/// The id that `name` is most likely a typo of, or the start of.
pub fn nearest<'a>(ids: impl Iterator<Item = &'a str>, name: &str) -> Option<&'a str> {
    if name.len() > MAX_NAME_BYTES {
        return None;
    }
    let name = plain(name).to_lowercase();
    let likeness = |id: &str| {
        let id = id.to_lowercase();
        let short = without_owner(&id);
        let forms = [&id, short, split_tag(&id).0, split_tag(short).0, LooseName::of(&id).model];
        let is_start = name.len() >= 3 && short.starts_with(&name);
        let least = if is_start { LEAST_LIKENESS } else { 0.0 };
        forms
            .map(|form| strsim::normalized_damerau_levenshtein(form, &name))
            .into_iter()
            .fold(least, f64::max)
    };
    let alike = ids.map(|id| (id, likeness(id))).filter(|(_, likeness)| *likeness >= LEAST_LIKENESS);
    alike.min_by(|a, b| b.1.total_cmp(&a.1)).map(|(id, _)| id)
}

/// Without the Hub's host, and without the `:latest` that Ollama's clients add.
fn plain(name: &str) -> String {
    let name = name.trim();
    match HubName::parse(name) {
        Ok((name, Some(tag))) => format!("{name}:{tag}"),
        Ok((on_hub, None)) if is_address(name) => on_hub.to_string(),
        _ => name.strip_suffix(":latest").unwrap_or(name).to_owned(),
    }
}

fn without_owner(id: &str) -> &str {
    id.split_once('/').map_or(id, |(_, rest)| rest)
}

/// A model goes by its Hub name, by that without its owner, and by its file's name, each with or without a preset.
fn is_same_model(model: &Spellings, name: &str) -> bool {
    let [base, name] = [model.base, name].map(str::to_lowercase);
    let [own, asked] = [LooseName::of(&base), LooseName::of(&name)];
    let has_owner = own.owner.is_none() || asked.owner.is_none() || own.owner == asked.owner;
    let has_preset = match (model.variant, asked.preset) {
        (Some(variant), Some(preset)) => fits_tag(variant, preset),
        _ => true,
    };
    own.model == asked.model && has_owner && has_preset
}

impl<'a> LooseName<'a> {
    fn of(name: &'a str) -> Self {
        let (name, tag) = match split_tag(name) {
            (name, Some(tag)) if is_preset(tag) => (name, Some(tag)),
            _ => (name, None),
        };
        let (owner, name) = name.rsplit_once('/').map_or((None, name), |(owner, name)| (Some(owner), name));
        let name = name.trim_end_matches(".gguf").trim_end_matches("-gguf");
        match name.rsplit_once(['-', '.']) {
            Some((model, ending)) if is_preset(ending) => Self { owner, model, preset: tag.or(Some(ending)) },
            _ => Self { owner, model: name, preset: tag },
        }
    }
}

fn is_preset(word: &str) -> bool {
    let has_bits =
        |start| word.strip_prefix(start).is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
    ["f16", "f32", "bf16", "fp16"].contains(&word)
        || (word.contains('_') && (has_bits("q") || has_bits("iq")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_finds_its_own_model_and_no_other() {
        let ids = ["org/MiniLM-L6-v2", "e5-small-v2-q8_0", "org/Tern:q8_0", "org/Tern:q4_0"];
        let models = ids.map(|id| Spellings { id, base: split_tag(id).0, variant: None, on_hub: None });
        let cases: [(&str, &[usize]); 10] = [
            ("minilm-l6-v2", &[0]),
            ("org/MiniLM-L6-v2:f16", &[0]),
            ("MiniLM-L6-v2.Q4_K_M.gguf", &[0]),
            ("intfloat/e5-small-v2", &[1]),
            ("ORG/tern:Q4_0", &[3]),
            ("org/Tern", &[2, 3]),
            ("other/MiniLM-L6-v2", &[]),
            ("MiniLM-L6-v2:large", &[]),
            ("e5-small", &[]),
            ("text-embedding-3-small", &[]),
        ];
        for (name, places) in cases {
            assert_eq!(find(&models, name), places, "{name}");
        }
    }

    #[test]
    fn in_the_library_a_preset_must_be_the_models_own() {
        let model = |id, variant, on_hub| Spellings { id, base: id, variant: Some(variant), on_hub };
        let models = [
            model("org/Tern", "q8_0", Some("org/Tern:q8_0")),
            model("org/Gull-GGUF", "Gull-UD-Q4_K_XL", Some("org/Gull-GGUF/Gull-UD-Q4_K_XL.gguf")),
            model("Skua-Q4_K_M", "Skua-Q4_K_M", None),
        ];
        let cases: [(&str, &[usize]); 11] = [
            ("tern:latest", &[0]),
            ("hf.co/org/Tern:Q8_0", &[0]),
            ("org/Tern:q4_0", &[]),
            ("huggingface.co/org/Gull-GGUF:latest", &[1]),
            ("gull-gguf:UD-Q4_K_XL", &[1]),
            ("org/Gull-GGUF/Gull-UD-Q4_K_XL.gguf", &[1]),
            ("gull", &[1]),
            ("skua", &[2]),
            ("skua:q4_k_m", &[2]),
            ("Skua-Q8_0", &[]),
            ("", &[]),
        ];
        for (name, places) in cases {
            assert_eq!(find(&models, name), places, "{name}");
        }
    }

    #[test]
    fn a_typo_or_a_start_gets_a_suggestion() {
        let ids = ["org/SmolLM2-135M-Instruct:q8_0", "org/Qwen3-8B", "Skua-Q4_K_M"];
        for (name, wanted) in [
            ("smollm2-135m-instrcut", Some(ids[0])),
            ("smollm2", Some(ids[0])),
            ("og/Qwen3-8B", Some(ids[1])),
            ("skau", Some(ids[2])),
            ("gpt-4o", None),
        ] {
            assert_eq!(nearest(ids.into_iter(), name), wanted, "{name}");
        }
    }
}
