//! The command line that `/model` runs its model with: the chat's own, as if it had named that model.

use std::ffi::OsString;

/// These flags belong to the model that the command line names.
const OWN_FLAGS: [&str; 4] = ["--model", "--draft", "--mmproj", "--chat-template"];

/// `first` is the MODEL of `words`.
pub fn words_for(words: &[OsString], first: Option<&str>, model: &str) -> Vec<OsString> {
    let mut kept: Vec<OsString> = Vec::new();
    let mut has_flag = false;
    let mut words = words.iter().filter(|word| *word != "--");
    while let Some(word) = words.next() {
        let text = word.to_string_lossy();
        let flag = text.split('=').next().unwrap_or_default();
        has_flag |= flag == "--model";
        if !OWN_FLAGS.contains(&flag) {
            kept.push(word.clone());
        } else if flag == text {
            words.next();
        }
    }
    if !has_flag && let Some(place) = kept.iter().rposition(|word| first.is_some_and(|first| word == first)) {
        kept.remove(place);
    }
    kept.push(format!("--model={model}").into());
    kept
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_model_and_its_own_files_are_replaced() {
        for line in [
            "chat a --ctx 9",
            "chat --draft d --ctx 9 -- a",
            "chat --model a --mmproj=p --ctx 9",
            "chat --ctx 9",
        ] {
            let words: Vec<_> = line.split(' ').map(Into::into).collect();
            assert_eq!(super::words_for(&words, Some("a"), "b"), ["chat", "--ctx", "9", "--model=b"]);
        }
    }
}
