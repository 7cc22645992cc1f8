//! The two files in which byte-level BPE was first saved: `vocab.json` and `merges.txt`.

use std::path::Path;

use super::entries::Entries;
use super::{TokenKind, TokenTable, TokenizerScheme, files};
use crate::split::Rules;
use crate::{Error, Result};

pub(super) const VOCABULARY: &str = "vocab.json";

pub(super) fn table(folder: &Path, rules: &'static Rules, rows: usize) -> Result<TokenTable> {
    let path = folder.join(VOCABULARY);
    let Some(Entries::Ids(entries)) = files::json(&path)? else {
        return Err(files::damaged(&path, "it is not a map from tokens to ids"));
    };
    let mut table = TokenTable::new(TokenizerScheme::ByteLevel(rules), rows);
    for (token, id) in entries {
        table.put_base(id, token, TokenKind::Normal, 0.0)?;
    }
    let path = folder.join("merges.txt");
    let text = files::text(&path)?.ok_or_else(|| Error::NoTokenizerFile { folder: folder.to_owned() })?;
    // Any other line that starts with `#` is a merge.
    let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.starts_with("#version"));
    for (number, line) in lines {
        match line.split_ascii_whitespace().collect::<Vec<_>>()[..] {
            [] => {}
            [left, right] => table.merges.push(format!("{left} {right}")),
            _ => return Err(files::damaged(&path, format!("line {number} is not a pair of tokens"))),
        }
    }
    Ok(table)
}
