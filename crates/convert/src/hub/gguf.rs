//! Chooses among the GGUF files of a repository, by their names.

use hf2q_formats::gguf::{part_name, split_name};

use crate::Preset;

/// The parts of each model that `tag` could mean, the best first. Without a tag, that is one for
/// each automatic preset, or else the only model there is. If it is unclear, the error lists them all.
pub fn choose<'a>(files: &'a [String], tag: Option<&str>) -> Result<Vec<Vec<String>>, Vec<&'a str>> {
    let is_model = |name: &&str| {
        let lower = name.to_lowercase();
        let is_companion = ["mmproj", "imatrix."]
            .iter()
            .any(|word| lower.rsplit('/').next().is_some_and(|f| f.contains(word)));
        lower.ends_with(".gguf") && !is_companion && split_name(name).is_none_or(|(_, part, _)| part == 1)
    };
    let models: Vec<_> = files.iter().map(String::as_str).filter(is_model).collect();
    let tagged = |tag: &str| match models.iter().filter(|name| ends_with_tag(name, tag)).collect::<Vec<_>>()[..]
    {
        [only] => Some(*only),
        _ => None,
    };
    let mut chosen: Vec<_> = match tag {
        Some(tag) => tagged(tag).or_else(|| tagged(tag.parse::<Preset>().ok()?.name())).into_iter().collect(),
        None => Preset::automatic().filter_map(|preset| tagged(preset.name())).collect(),
    };
    if chosen.is_empty() && tag.is_none() && models.len() == 1 {
        chosen.clone_from(&models);
    }
    if chosen.is_empty() && !models.is_empty() {
        return Err(models);
    }
    Ok(chosen.into_iter().map(parts).collect())
}

/// The projector in f16, or else the one that is nearest to that.
pub fn projector(files: &[String]) -> Option<&String> {
    let is_projector = |name: &&String| {
        name.to_lowercase()
            .rsplit('/')
            .next()
            .is_some_and(|file| file.contains("mmproj") && file.ends_with(".gguf"))
    };
    let rank = |name: &&String| {
        ["f16", "bf16", "f32", "q8_0"].iter().take_while(|tag| !ends_with_tag(name, tag)).count()
    };
    files.iter().filter(is_projector).min_by_key(rank)
}

/// Whether the name, less its ending, is `tag` or ends with it as a word of its own.
fn ends_with_tag(name: &str, tag: &str) -> bool {
    let stem = split_name(name).map_or(name, |(stem, ..)| stem).to_lowercase();
    let tag = tag.to_lowercase();
    let before = stem.trim_end_matches(".gguf").strip_suffix(tag.trim_end_matches(".gguf"));
    before.is_some_and(|before| !before.ends_with(char::is_alphanumeric))
}

fn parts(first: &str) -> Vec<String> {
    match split_name(first) {
        Some((stem, _, count @ 1..)) => (1..=count).map(|part| part_name(stem, part, count)).collect(),
        _ => vec![first.to_owned()],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_or_the_presets_choose_the_file() {
        let split = ["big/m-Q8_0-00001-of-00002.gguf", "big/m-Q8_0-00002-of-00002.gguf"];
        let others = [
            "README.md",
            "m-BF16.gguf",
            "m.Q4_K_M.gguf",
            "m-Q4_K_S.gguf",
            "m-IQ4_0.gguf",
            "mmproj-m-Q8_0.gguf",
        ];
        let files: Vec<_> = split.iter().chain(&others).map(|name| name.to_string()).collect();
        assert_eq!(choose(&files, None).unwrap(), [&split[..], &["m.Q4_K_M.gguf"]]);
        assert_eq!(choose(&files, Some("q4_k")).unwrap(), [["m.Q4_K_M.gguf"]]);
        assert_eq!(choose(&files, Some("q4_k_s")).unwrap(), [["m-Q4_K_S.gguf"]]);
        assert_eq!(choose(&files, Some("f16")).unwrap_err().len(), 5);
        assert_eq!(choose(&files[2..4], None).unwrap(), [["m-BF16.gguf"]]);
        assert!(choose(&files[2..3], None).unwrap().is_empty());
        let projectors =
            ["m-F16.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"].map(String::from);
        assert_eq!(projector(&projectors).unwrap(), "mmproj-F16.gguf");
    }
}
