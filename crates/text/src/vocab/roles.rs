//! The tokens that have a job, as a GGUF's keys name them, or else as they are commonly spelled.

use std::collections::HashMap;

use hf2q_formats::gguf::{Metadata, Value};

use super::reader::KeyReader;
use super::{TokenKind, TokenTable, TokenizerScheme, keys};
use crate::Result;

/// Control tokens that end a turn. Many files list only one of those that their model uses.
const END_SPELLINGS: [&str; 15] = [
    "</s>",
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|im_end|>",
    "<｜end▁of▁sentence｜>",
    "[e~[",
];
/// Gemma writes this after its tool calls, and waits. It need not be a control token.
const AWAITS_TOOLS: &str = "<|tool_response>";
/// What ends a turn of calls and what ends an answer, in gpt-oss and in Solar. There a turn has several messages.
const HARMONY_ENDS: [[&str; 2]; 2] = [["<|call|>", "<|calls|>"], ["<|return|>", "<|flush|>"]];
const END_OF_HARMONY_MESSAGE: &str = "<|end|>";

/// What comes before the prefix, the suffix and the middle, in the families that fill in code.
const INFILL_SPELLINGS: [[&str; 3]; 8] = [
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
    ["<|prefix|>", "<|suffix|>", "<|middle|>"],
    ["<PRE>", "<SUF>", "<MID>"],
    ["▁<PRE>", "▁<SUF>", "▁<MID>"],
];
/// Code Llama's end of the middle, and the tokens that pad, or start another repository or file.
const INFILL_END_SPELLINGS: [&str; 10] = [
    "▁<EOT>",
    "<|fim_pad|>",
    "<fim_pad>",
    "<fim-pad>",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<fim-repo>",
    "<reponame>",
    "<|file_sep|>",
    "<file_sep>",
];

/// The variables through which transformers gives a chat template the special tokens.
const VARIABLES: [(&str, &str); 7] = [
    ("bos_token", keys::BOS),
    ("eos_token", keys::EOS),
    ("unk_token", keys::UNKNOWN),
    ("sep_token", keys::SEPARATOR),
    ("pad_token", keys::PADDING),
    ("cls_token", keys::CLASS),
    ("mask_token", keys::MASK),
];

pub(crate) struct Roles {
    pub unknown: Option<u32>,
    pub bos_to_add: Option<u32>,
    pub eos_to_add: Option<u32>,
    /// Goes between the two texts of a pair, after the first one's EOS.
    pub separator_to_add: Option<u32>,
    /// A text that is too long loses its start.
    pub truncates_left: bool,
    /// In order.
    pub ends: Vec<u32>,
    pub infill: Option<[u32; 3]>,
    pub suppressed: Vec<u32>,
    /// A template's variable, and the spelling that it holds.
    pub variables: Vec<(&'static str, String)>,
}

/// Whether a model can fill in the middle, as far as its keys tell without a tokenizer being built.
pub fn has_infill_tokens(metadata: &Metadata) -> bool {
    let tokens = metadata.get(keys::TOKENS).and_then(Value::as_strings).unwrap_or_default();
    let is_spelled = |spelling: &&str| tokens.iter().any(|token| token == spelling);
    keys::INFILL.iter().all(|names| names.iter().any(|key| metadata.get(key).is_some()))
        || INFILL_SPELLINGS.iter().any(|family| family.iter().all(is_spelled))
}

/// Older converters did not mark some of these as control tokens, and the model's turn would then never end.
pub(super) fn is_surely_control(token: &str) -> bool {
    token.starts_with("<|") && END_SPELLINGS.contains(&token)
}

/// The tokens that can have a job by their spelling alone.
struct Spelled<'t>(HashMap<&'t str, (u32, TokenKind)>);

impl<'t> Spelled<'t> {
    fn new(table: &'t TokenTable) -> Self {
        let mut tokens = HashMap::new();
        for (id, (token, &kind)) in (0..).zip(table.tokens.iter().zip(&table.kinds)) {
            // Code Llama's markers are plain pieces.
            let is_marker = matches!(kind, TokenKind::Control | TokenKind::Unknown | TokenKind::UserDefined);
            if is_marker || token.starts_with("▁<") || is_surely_control(token) {
                tokens.entry(token.as_str()).or_insert((id, kind));
            }
        }
        Self(tokens)
    }

    fn any(&self, spelling: &str) -> Option<u32> {
        self.0.get(spelling).map(|&(id, _)| id)
    }

    /// An added word is part of the text, whatever it looks like.
    fn unless_a_word(&self, spelling: &str) -> Option<u32> {
        self.0.get(spelling).filter(|(_, kind)| *kind != TokenKind::UserDefined).map(|&(id, _)| id)
    }
}

impl Roles {
    pub(super) fn read(reader: &mut KeyReader, table: &TokenTable) -> Result<Self> {
        let size = table.tokens.len();
        let spelled = Spelled::new(table);
        let first_unknown = table.of_kind(&[TokenKind::Unknown]).next().map(|(_, id)| id);
        let mut variables = Vec::new();
        for (name, key) in VARIABLES {
            if let Some(id) = reader.id(key, size)? {
                variables.push((name, table.tokens[id as usize].clone()));
            }
        }
        let [bos_to_add, eos_to_add, separator_to_add] = wrappers(reader, table)?;
        let infill = infill(reader, &spelled, size)?;
        Ok(Self {
            unknown: reader.id(keys::UNKNOWN, size)?.or(first_unknown),
            bos_to_add,
            eos_to_add,
            separator_to_add,
            truncates_left: reader.flag(keys::TRUNCATE_LEFT)?.unwrap_or(false),
            ends: ends(reader, &spelled, size, infill.is_some())?,
            infill,
            suppressed: reader.ids(keys::SUPPRESSED, size)?,
            variables,
        })
    }
}

/// The tokens to add before a text, after it, and between two.
fn wrappers(reader: &mut KeyReader, table: &TokenTable) -> Result<[Option<u32>; 3]> {
    let size = table.tokens.len();
    let mut bos = reader.id(keys::BOS, size)?;
    let mut eos = reader.id(keys::EOS, size)?;
    let separator = reader.id(keys::SEPARATOR, size)?.or(reader.id(keys::SEPARATOR_AS_SPECIFIED, size)?);
    let add_bos = reader.flag(keys::ADD_BOS)?;
    let add_eos = reader.flag(keys::ADD_EOS)?;
    let add_separator = reader.flag(keys::ADD_SEPARATOR)?;
    let [adds_bos, adds_eos, adds_separator] = match table.scheme {
        TokenizerScheme::ByteLevel(rules) => [
            add_bos.unwrap_or(rules.adds_bos),
            add_eos.unwrap_or(false),
            add_separator.unwrap_or(rules.adds_separator),
        ],
        TokenizerScheme::SentencePiece(_) => {
            [add_bos.unwrap_or(true), add_eos.unwrap_or(false), add_separator.unwrap_or(false)]
        }
        // Gemma's answers are poor without BOS, and its first published files say not to add it.
        TokenizerScheme::Characters => [true, add_eos.unwrap_or(false), add_separator.unwrap_or(false)],
        TokenizerScheme::Unigram => [add_bos, add_eos, add_separator].map(|flag| flag.unwrap_or(true)),
        TokenizerScheme::WordPiece(_) => {
            // Older files of BERT name its two wrappers by other keys.
            bos = bos.or(reader.id(keys::CLASS, size)?);
            eos = eos.or(separator);
            // Ollama writes `false` for each flag that the checkpoint does not state.
            let is_from_ollama = reader.claim(keys::ADD_CLASS).is_some();
            let closes = is_from_ollama || add_eos.unwrap_or(true);
            // Where EOS is not stated, the flag for a separator means that same token.
            let separates = add_eos == Some(true) && add_separator == Some(true);
            [is_from_ollama || add_bos.unwrap_or(true), closes, separates]
        }
    };
    let added = |token, is_added| if is_added { token } else { None };
    Ok([added(bos, adds_bos), added(eos, adds_eos), added(separator, adds_separator)])
}

fn ends(reader: &mut KeyReader, spelled: &Spelled, size: usize, fills_in: bool) -> Result<Vec<u32>> {
    let mut ends = reader.ids(keys::END_IDS, size)?;
    for key in [keys::EOS, keys::END_OF_TURN, keys::END_OF_MESSAGE].into_iter().chain(keys::INFILL_ENDS) {
        ends.extend(reader.id(key, size)?);
    }
    let of_infill: &[&str] = if fills_in { &INFILL_END_SPELLINGS } else { &[] };
    let spellings = END_SPELLINGS.iter().chain(of_infill);
    ends.extend(spellings.filter_map(|spelling| spelled.unless_a_word(spelling)));
    ends.extend(spelled.any(AWAITS_TOOLS));
    let [calls, answers] = HARMONY_ENDS.map(|ends| ends.iter().find_map(|end| spelled.any(end)));
    if let (Some(calls), Some(answers)) = (calls, answers) {
        ends.retain(|&id| Some(id) != spelled.any(END_OF_HARMONY_MESSAGE));
        ends.extend([calls, answers]);
    }
    ends.sort_unstable();
    ends.dedup();
    Ok(ends)
}

fn infill(reader: &mut KeyReader, spelled: &Spelled, size: usize) -> Result<Option<[u32; 3]>> {
    let mut families = INFILL_SPELLINGS.iter().map(|family| family.map(|spelling| spelled.any(spelling)));
    let mut markers = families.find(|family| !family.contains(&None)).unwrap_or_default();
    for (marker, [key, older_key]) in markers.iter_mut().zip(keys::INFILL) {
        *marker = reader.id(key, size)?.or(reader.id(older_key, size)?).or(*marker);
    }
    Ok(match markers {
        [Some(prefix), Some(suffix), Some(middle)] => Some([prefix, suffix, middle]),
        _ => None,
    })
}
