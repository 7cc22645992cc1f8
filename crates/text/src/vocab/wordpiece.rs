//! BERT's vocabulary: `vocab.txt`, and the spelling that GGUF gives its pieces.

use std::path::Path;

use super::{Folding, Kind, Scheme, Table, files};
use crate::tokenizer::alphabet::SPACE;
use crate::{Error, Result};

/// How a checkpoint marks a piece that continues a word.
pub(super) const CONTINUES: &str = "##";

/// Reads a file with a piece on each line, if it is there.
pub(super) fn listed<'a>(
    path: &Path,
    rows: usize,
    specials: impl Iterator<Item = &'a str>,
) -> Result<Option<Table>> {
    let Some(text) = files::text(path)? else { return Ok(None) };
    let specials: Vec<&str> = specials.collect();
    let mut table = Table::new(Scheme::WordPiece(Folding { lowercase: true, strip_accents: None }), rows);
    for (id, piece) in text.lines().enumerate() {
        if id >= rows {
            return Err(Error::TokenBeyondEmbedding { token: piece.to_owned(), id, rows });
        }
        table.put(
            id,
            piece.to_owned(),
            if specials.contains(&piece) { Kind::Control } else { Kind::Normal },
            0.0,
        );
    }
    Ok(Some(table))
}

/// GGUF marks the pieces that start a word, where a checkpoint marks the others.
pub(super) fn respell(table: &mut Table) {
    for (token, _) in table.tokens.iter_mut().zip(&table.kinds).filter(|(_, kind)| **kind != Kind::Control) {
        *token = token.strip_prefix(CONTINUES).map_or_else(|| format!("{SPACE}{token}"), str::to_owned);
    }
}
