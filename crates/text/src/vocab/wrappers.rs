//! The tokens that the post-processor of `tokenizer.json` puts around a text.

use serde_json::Value as Json;

/// By their spellings.
#[derive(Default)]
pub(super) struct Wrappers<'f> {
    pub first: Option<&'f str>,
    pub last: Option<&'f str>,
    /// What stands between the two texts of a pair, if the post-processor says.
    pub between: Vec<&'f str>,
}

/// A post-processor that GGUF has no keys for.
pub(super) struct Inexpressible;

impl<'f> Wrappers<'f> {
    /// `None` if there are no `steps`, so that other files may say.
    pub fn of(steps: &[&'f Json]) -> Result<Option<Self>, Inexpressible> {
        // A byte-level step only moves offsets.
        let adding: Vec<_> = steps.iter().filter(|step| step["type"] != "ByteLevel").collect();
        let step = match adding[..] {
            [] => return Ok((!steps.is_empty()).then(Self::default)),
            [step] => *step,
            _ => return Err(Inexpressible),
        };
        let separators = match step["type"].as_str() {
            Some("TemplateProcessing") => return Self::of_template(step).map(Some),
            Some("BertProcessing") => 1,
            Some("RobertaProcessing") => 2,
            _ => return Err(Inexpressible),
        };
        let last = step["sep"][0].as_str().ok_or(Inexpressible)?;
        Ok(Some(Self { first: step["cls"][0].as_str(), last: Some(last), between: vec![last; separators] }))
    }

    fn of_template(step: &'f Json) -> Result<Self, Inexpressible> {
        // The special tokens before, between and after the texts.
        let runs = |key: &str| -> Vec<Vec<&'f str>> {
            let parts = step[key].as_array().map_or(&[][..], Vec::as_slice);
            let runs = parts.split(|part| part.get("Sequence").is_some());
            runs.map(|run| run.iter().flat_map(|part| spellings(step, part)).collect()).collect()
        };
        let single = runs("single");
        let [before, after] = &single[..] else { return Err(Inexpressible) };
        if before.len() > 1 || after.len() > 1 {
            return Err(Inexpressible);
        }
        let between = runs("pair").into_iter().nth(1).unwrap_or_default();
        Ok(Self { first: before.first().copied(), last: after.first().copied(), between })
    }
}

/// A template names each of its special parts, and a name may stand for several tokens.
fn spellings<'f>(step: &'f Json, part: &'f Json) -> Vec<&'f str> {
    let Some(name) = part["SpecialToken"]["id"].as_str() else { return Vec::new() };
    match step["special_tokens"][name]["tokens"].as_array() {
        Some(tokens) => tokens.iter().filter_map(Json::as_str).collect(),
        None => vec![name],
    }
}
