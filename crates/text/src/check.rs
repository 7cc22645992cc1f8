//! The converter's check of what it exported, from the metadata alone.

use hf2q_formats::gguf::Metadata;

use crate::vocab::keys;
use crate::{Chat, ChatTemplate, Detokenizer, Error, Message, Result, Role, Tokenizer};

/// Every vocabulary must keep these.
const ASCII: [&str; 2] = [
    "The quick brown fox jumps over the lazy dog. It's 2024, and WE'VE paid 1,356.79!",
    "if (a[i] <= b) {\n\treturn x_1 + \"y\";  # 50% off?\n\n    }\n",
];
/// A small vocabulary may lack these. They are in composed form, which some tokenizers impose.
const OTHER_SCRIPTS: [&str; 3] =
    ["façade, Kyōto, naïve — «да», Ελλάδα", "今天天气很好。東京タワー 안녕 مرحبا नमस्ते", "ok 👍🏽 🦀"];
const QUESTION: &str = "Will it rain?";

/// Checks that the tokenizer gives varied text back, and that the chat template renders.
/// Metadata without a tokenizer, or without a template, passes.
pub fn self_check(metadata: &Metadata) -> Result<()> {
    let tokenizer = match Tokenizer::from_metadata(metadata) {
        Err(Error::NoTokenizer) => return Ok(()),
        built => built?,
    };
    for text in ASCII {
        round_trip(&tokenizer, text)?;
    }
    // WordPiece says so, with its unknown token, when it cannot spell a word.
    if keys::text(metadata, keys::MODEL) != Some("bert")
        && let Some(text) = OTHER_SCRIPTS.iter().find(|text| round_trip(&tokenizer, text).is_err())
    {
        tracing::warn!(
            "the tokenizer cannot spell all of {text:?}, so the model will not see such text whole"
        );
    }
    match render(&tokenizer, metadata) {
        Ok(Some(text)) if !text.contains(QUESTION) => {
            tracing::warn!("the chat template leaves out the user's message")
        }
        Ok(_) => {}
        // A template for a special task may want other roles.
        Err(refusal @ Error::TemplateRefused(_)) => tracing::warn!("asked one question, {refusal}"),
        Err(Error::TemplateSyntax(reason) | Error::TemplateFailed(reason)) => {
            return Err(Error::CheckpointTemplate(reason));
        }
        Err(error) => return Err(error),
    }
    Ok(())
}

fn round_trip(tokenizer: &Tokenizer, text: &str) -> Result<()> {
    let mut stream = Detokenizer::for_new_text(tokenizer);
    let returned: String =
        tokenizer.encode_plain(text)?.iter().map(|&id| stream.push(tokenizer, id)).collect();
    let returned = returned + &stream.finish();
    if tokenizer.is_kept(text, &returned) {
        Ok(())
    } else {
        Err(Error::RoundTrip { text: text.to_owned(), returned })
    }
}

fn render(tokenizer: &Tokenizer, metadata: &Metadata) -> Result<Option<String>> {
    let chat = Chat::new(&[Message::new(Role::User, QUESTION)]);
    ChatTemplate::from_metadata(metadata)?.map(|template| tokenizer.render_chat(&template, &chat)).transpose()
}
