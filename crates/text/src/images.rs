//! Marks that say where images stand in a text. They travel through whatever is done to messages.
//! Invariant: no text from outside holds a mark, since each has a secret of this process in it.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use serde_json::{Value as Json, json};

const END: char = '\u{fdd2}';

static START: LazyLock<String> = LazyLock::new(|| {
    let [high, low] = [0, 1].map(|half| RandomState::new().hash_one(half));
    format!("\u{fdd1}{high:016x}{low:016x}")
});

/// Stands for a request's image of this number, from 0.
pub fn image_mark(nth: usize) -> String {
    format!("{}{nth}{END}", *START)
}

/// The stretches of text, each with the image that follows it. The last has none.
fn split(text: &str) -> impl Iterator<Item = (&str, Option<usize>)> {
    let mut rest = Some(text);
    std::iter::from_fn(move || {
        let text = rest.take()?;
        let marked = text.split_once(START.as_str()).and_then(|(before, mark)| {
            let (nth, after) = mark.split_once(END)?;
            Some((before, nth.parse().ok()?, after))
        });
        let Some((before, nth, after)) = marked else { return Some((text, None)) };
        rest = Some(after);
        Some((before, Some(nth)))
    })
}

/// The images in a text, in order.
pub fn marked_images(text: &str) -> impl Iterator<Item = usize> {
    split(text).filter_map(|(_, image)| image)
}

/// Adds more to a text. The separator goes only between words: an image's tokens separate it.
pub fn join_text(text: &mut String, separator: &str, more: &str) {
    let ends_with_image = text.strip_suffix(END).is_some_and(|start| {
        let from = start.floor_char_boundary(start.len().saturating_sub(START.len() + 20));
        start[from..].contains(START.as_str())
    });
    if !ends_with_image && !more.starts_with(START.as_str()) {
        text.push_str(separator);
    }
    text.push_str(more);
}

/// The text with `placeholder` for each image.
pub fn spell_images(text: &str, placeholder: &str) -> String {
    split(text).flat_map(|(text, image)| [text, image.map_or("", |_| placeholder)]).collect()
}

/// What stands for an image in a model's texts.
#[derive(Clone, Debug)]
pub struct ImageSpelling {
    /// The token that its chat template writes.
    pub in_template: String,
    /// What its processor puts in that token's place. It has one placeholder.
    pub in_prompt: String,
}

impl ImageSpelling {
    /// A template's text, which has its own token for some images and marks for the others.
    pub(crate) fn spell(&self, text: &str) -> String {
        spell_images(text, &self.in_template).replace(&self.in_template, &self.in_prompt)
    }
}

/// The text as a list of parts, which is how transformers gives images to a template.
pub(crate) fn parts(text: &str) -> Json {
    let parts = split(text).flat_map(|(text, image)| {
        let text = (!text.is_empty()).then(|| json!({"type": "text", "text": text}));
        text.into_iter().chain(image.map(|_| json!({"type": "image"})))
    });
    parts.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_marks_are_images() {
        let forged = format!("\u{fdd1}{:032x}0{END}", 0);
        let mut text = forged.clone();
        for more in ["a", &image_mark(12), &image_mark(3), "b", "c"].iter() {
            join_text(&mut text, "|", more);
        }
        assert_eq!(marked_images(&text).collect::<Vec<_>>(), [12, 3]);
        assert_eq!(spell_images(&text, "#"), format!("{forged}|a##b|c"));
    }
}
