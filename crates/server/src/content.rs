//! A message's content in OpenAI's protocols.

use hf2q_text::join_text;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::error::ApiError;
use crate::images::{ImageSource, RequestImages};

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected a string, or an array of parts such as {\"type\": \"text\", \"text\": \"Hello\"}"
)]
pub(crate) enum Content {
    Text(String),
    Parts(Vec<ContentPart>),
}

#[derive(Deserialize, JsonSchema)]
pub(crate) struct ContentPart {
    #[serde(rename = "type")]
    kind: String,
    #[serde(alias = "refusal")]
    text: Option<String>,
    image_url: Option<ImageUrl>,
    /// Refused, since no file is stored.
    file_id: Option<String>,
}

/// A data URL, or one on a host that the server may fetch from. Chat Completions nests it, and Responses does not.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
enum ImageUrl {
    Plain(String),
    Nested { url: String },
}

impl Content {
    /// Its parts, with a line break between two texts. `path` names it in errors. Without `images` it may have no image.
    pub fn text(self, path: &str, mut images: Option<&mut RequestImages>) -> Result<String, ApiError> {
        let parts = match self {
            Self::Text(text) => return Ok(text),
            Self::Parts(parts) => parts,
        };
        let mut whole = String::new();
        for (index, part) in parts.into_iter().enumerate() {
            let text = part.text(format!("{path}[{index}]"), images.as_deref_mut())?;
            join_text(&mut whole, if index > 0 { "\n" } else { "" }, &text);
        }
        Ok(whole)
    }
}

impl ContentPart {
    fn text(self, path: String, images: Option<&mut RequestImages>) -> Result<String, ApiError> {
        match (self.kind.as_str(), images) {
            ("image_url" | "input_image", Some(_)) if self.file_id.is_some() => {
                Err(ApiError::unsupported(&format!("{path}.file_id"), "a stored file"))
            }
            ("image_url" | "input_image", Some(images)) => match self.image_url {
                Some(ImageUrl::Plain(url) | ImageUrl::Nested { url }) => {
                    images.add(path, ImageSource::Url(url))
                }
                None => Err(ApiError::missing(&format!("{path}.image_url"))),
            },
            (kind, _) if kind.ends_with("text") || kind == "refusal" => {
                self.text.ok_or_else(|| ApiError::missing(&format!("{path}.text")))
            }
            (kind, _) => Err(ApiError::unsupported(&path, &format!("`{kind}` input"))),
        }
    }
}
