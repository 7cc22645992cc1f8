//! BERT's vocabulary: `vocab.txt`, and the spelling that GGUF gives its pieces.

use std::path::Path;

use super::{Folding, TokenKind, TokenTable, TokenizerScheme, files};
use crate::Result;
use crate::alphabet::SPACE;

pub(super) const VOCABULARY: &str = "vocab.txt";
/// BERT's special tokens, which `vocab.txt` does not mark: each one's setting, and its usual spelling.
pub(super) const SPECIAL_TOKENS: [(&str, &str); 5] = [
    ("unk_token", "[UNK]"),
    ("sep_token", "[SEP]"),
    ("pad_token", "[PAD]"),
    ("cls_token", "[CLS]"),
    ("mask_token", "[MASK]"),
];
/// In characters. A longer word is unknown.
pub(crate) const LONGEST_WORD: usize = 100;

/// How a checkpoint marks a piece that continues a word.
pub(super) const CONTINUES: &str = "##";

/// Reads a file with a piece on each line, if it is there.
pub(super) fn listed(path: &Path, rows: usize) -> Result<Option<TokenTable>> {
    let Some(text) = files::text(path)? else { return Ok(None) };
    let mut table = TokenTable::new(TokenizerScheme::WordPiece(Folding::default()), rows);
    for (id, piece) in text.lines().enumerate() {
        table.put_base(id, piece.to_owned(), TokenKind::Normal, 0.0)?;
    }
    Ok(Some(table))
}

/// GGUF marks the pieces that start a word, where a checkpoint marks the others.
pub(super) fn respell(table: &mut TokenTable) {
    for (token, _) in
        table.tokens.iter_mut().zip(&table.kinds).filter(|(_, kind)| **kind != TokenKind::Control)
    {
        *token = token.strip_prefix(CONTINUES).map_or_else(|| format!("{SPACE}{token}"), str::to_owned);
    }
}
