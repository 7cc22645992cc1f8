//! tiktoken's file: a line for each token, with its bytes in base64 and its rank. It lists no merges, since a pair
//! merges when it spells a token, the lowest rank first.

use std::collections::HashMap;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::{TokenKind, TokenTable, TokenizerScheme, files};
use crate::Result;
use crate::alphabet::char_of;
use crate::split::Rules;

pub(super) const FILE: &str = "tiktoken.model";
/// Finding a token's merge takes the square of its length. Real ones have a few hundred bytes at most.
const LONGEST_TOKEN: usize = 1 << 10;

pub(super) fn table(path: &Path, rules: &'static Rules, rows: usize) -> Result<TokenTable> {
    let text = files::text(path)?.unwrap_or_default();
    let mut tokens = Vec::new();
    for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.is_empty()) {
        let damaged = || files::damaged(path, format!("line {number} is not a token in base64 and its rank"));
        tokens.push(parse(line).ok_or_else(damaged)?);
    }
    tokens.sort_by_key(|(_, rank)| *rank);
    let ranks: HashMap<&[u8], usize> = tokens.iter().map(|(bytes, rank)| (&bytes[..], *rank)).collect();
    let mut table = TokenTable::new(TokenizerScheme::ByteLevel(rules), rows);
    for (bytes, rank) in &tokens {
        table.put_base(*rank, spelled(bytes), TokenKind::Normal, 0.0)?;
        if let Some(middle) = last_join(bytes, *rank, &ranks) {
            table.merges.push(format!("{} {}", spelled(&bytes[..middle]), spelled(&bytes[middle..])));
        }
    }
    Ok(table)
}

fn parse(line: &str) -> Option<(Vec<u8>, usize)> {
    let (token, rank) = line.split_once(' ')?;
    let bytes =
        BASE64_STANDARD.decode(token).ok().filter(|bytes| (1..=LONGEST_TOKEN).contains(&bytes.len()))?;
    Some((bytes, rank.parse().ok()?))
}

fn spelled(bytes: &[u8]) -> String {
    bytes.iter().map(|&byte| char_of(byte)).collect()
}

/// Where the two parts meet that the tokens of lower rank make of `token`, if they make two.
fn last_join(token: &[u8], rank: usize, ranks: &HashMap<&[u8], usize>) -> Option<usize> {
    let mut bounds: Vec<usize> = (0..=token.len()).collect();
    while bounds.len() > 3 {
        let joined = |nth: usize| Some((*ranks.get(&token[bounds[nth - 1]..bounds[nth + 1]])?, nth));
        let (_, nth) = (1..bounds.len() - 1).filter_map(joined).min().filter(|(lowest, _)| *lowest < rank)?;
        bounds.remove(nth);
    }
    (bounds.len() == 3).then(|| bounds[1])
}
