//! Writes a checkpoint's tokenizer as GGUF metadata.

use std::path::Path;

use hf2q_formats::gguf::Metadata;

use super::added::ADDED_SCORE;
use super::checkpoint::TokenizerFolder;
use super::{MAX_TOKENS, TokenizerScheme, added, base, generation, keys, special, templates, wordpiece};
use crate::{Error, Result};

/// Writes the `tokenizer.*` keys of the checkpoint in `folder`, whose embedding has `vocab_size` rows.
/// A chat template that is already in `metadata` stays, unless the checkpoint has its own.
pub fn export(folder: &Path, vocab_size: usize, metadata: &mut Metadata) -> Result<()> {
    export_over(folder, None, vocab_size, metadata)
}

/// As [`export`], for an adapter that has a tokenizer of its own and leaves the other settings to its `base`.
pub fn export_over(
    folder: &Path,
    base: Option<&Path>,
    vocab_size: usize,
    metadata: &mut Metadata,
) -> Result<()> {
    if !(1..=MAX_TOKENS).contains(&vocab_size) {
        return Err(Error::VocabularySize { size: vocab_size, limit: MAX_TOKENS });
    }
    let mut checkpoint = TokenizerFolder::open(folder, base)?;
    let mut table = base::table(&mut checkpoint, vocab_size)?;
    added::add_tokens(&checkpoint, &mut table)?;
    match table.scheme {
        TokenizerScheme::WordPiece(_) => wordpiece::respell(&mut table),
        TokenizerScheme::Characters => table.scores.fill(ADDED_SCORE),
        _ => {}
    }
    table.write(metadata);
    // llama.cpp's converter has a name of its own for these rules in this model.
    if checkpoint.model_type() == "modernbert" && metadata.get(keys::PRE) == Some(&"gpt-2".into()) {
        metadata.set(keys::PRE, "modern-bert");
    }
    special::write(&checkpoint, &table, metadata)?;
    generation::write(&checkpoint, vocab_size, metadata)?;
    templates::write(&checkpoint, metadata)
}
