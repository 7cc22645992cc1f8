//! What turns a model's prompts into tokens, and its tokens into text. It needs none of the weights.

use hf2q_formats::gguf::Metadata;
use hf2q_text::{ChatTemplate, Tokenizer};

use crate::intake::{Intake, IntakeLimits};
use crate::request::defaults::Defaults;
use crate::request::sampling::Sampling;
use crate::request::{Prompt, Refusal};
use crate::vision::{Image, ImagePreprocessor, PromptImageError};

/// An engine has one, and [`Engine::prompter_of`](crate::Engine::prompter_of) makes one alone.
pub struct Prompter {
    pub(crate) defaults: Defaults,
    pub(crate) intake: Intake,
}

impl Prompter {
    /// `template` takes the place of the one in `metadata`.
    pub(crate) fn new(
        metadata: &Metadata,
        tokenizer: Tokenizer,
        preprocessor: Result<ImagePreprocessor, PromptImageError>,
        template: Option<ChatTemplate>,
        defaults: Defaults,
        limits: IntakeLimits,
    ) -> Self {
        let template = match template {
            Some(template) => Ok(Some(template)),
            None => ChatTemplate::from_metadata(metadata).map_err(|error| error.to_string()),
        };
        let intake = Intake::new(tokenizer, template, Sampling::from_metadata(metadata), limits);
        Self { defaults, intake: intake.seeing(preprocessor) }
    }

    /// The ids that the model would read, however many.
    pub fn tokenize(&self, prompt: Prompt) -> Result<Vec<u32>, Refusal> {
        self.tokenize_with_images(prompt, &[])
    }

    /// As for a request with these images. None is decoded.
    pub fn tokenize_with_images(&self, mut prompt: Prompt, images: &[Image]) -> Result<Vec<u32>, Refusal> {
        self.defaults.fill_prompt(&mut prompt);
        Ok(self.intake.tokenize(prompt, images, false)?.0.tokens)
    }

    /// Fails, with the reason, if it takes no images.
    pub fn sees(&self) -> Result<(), PromptImageError> {
        self.intake.preprocessor().map(drop)
    }

    /// The text of these ids, with control tokens spelled out.
    pub fn detokenize(&self, ids: &[u32]) -> Result<String, Refusal> {
        self.intake.check_ids(ids)?;
        let bytes: Vec<u8> = ids.iter().flat_map(|&id| self.tokenizer().spelling(id)).copied().collect();
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        &self.intake.tokenizer
    }

    /// The most tokens in a prompt and its answer together.
    pub fn context(&self) -> usize {
        self.intake.limits.context
    }
}
