//! Which served model a request's `model` means.

/// These name no model in particular.
const PLACEHOLDERS: [&str; 3] = ["", "any", "default"];

pub(crate) fn is_placeholder(name: &str) -> bool {
    PLACEHOLDERS.iter().any(|placeholder| placeholder.eq_ignore_ascii_case(name.trim()))
}

/// The places of the ids that `name` fits best: as it is, in another letter case, or as the same model.
pub(crate) fn find(ids: &[&str], name: &str) -> Vec<usize> {
    let tests: [&dyn Fn(&str) -> bool; 3] =
        [&|id| id == name, &|id| id.eq_ignore_ascii_case(name), &|id| is_same_model(id, name)];
    let places =
        |fits: &dyn Fn(&str) -> bool| (0..ids.len()).filter(|&place| fits(ids[place])).collect::<Vec<_>>();
    tests.into_iter().map(places).find(|found| !found.is_empty()).unwrap_or_default()
}

/// A model goes by its Hub name, by that without its owner, and by its file's name, each with or without a preset.
fn is_same_model(id: &str, name: &str) -> bool {
    let [id, name] = [id, name].map(str::to_lowercase);
    let [(id_owner, id), (owner, name)] = [parts(&id), parts(&name)];
    id == name && (id_owner.is_none() || owner.is_none() || id_owner == owner)
}

fn parts(name: &str) -> (Option<&str>, &str) {
    let name = match name.rsplit_once(':') {
        Some((name, tag)) if tag == "latest" || is_preset(tag) => name,
        _ => name,
    };
    let (owner, name) = name.rsplit_once('/').map_or((None, name), |(owner, name)| (Some(owner), name));
    let name = name.trim_end_matches(".gguf").trim_end_matches("-gguf");
    match name.rsplit_once(['-', '.']) {
        Some((name, ending)) if is_preset(ending) => (owner, name),
        _ => (owner, name),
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
    #[test]
    fn a_name_finds_its_own_model_and_no_other() {
        let ids = ["org/MiniLM-L6-v2", "e5-small-v2-q8_0", "org/Tern:q8_0", "org/Tern:q4_0"];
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
            assert_eq!(super::find(&ids, name), places, "{name}");
        }
    }
}
