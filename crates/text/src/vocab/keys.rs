//! The `tokenizer.*` keys of a GGUF.

use hf2q_formats::gguf::Metadata;

pub const MODEL: &str = "tokenizer.ggml.model";
pub const PRE: &str = "tokenizer.ggml.pre";
pub const TOKENS: &str = "tokenizer.ggml.tokens";
pub const KINDS: &str = "tokenizer.ggml.token_type";
pub const SCORES: &str = "tokenizer.ggml.scores";
pub const MERGES: &str = "tokenizer.ggml.merges";
pub const BOS: &str = "tokenizer.ggml.bos_token_id";
pub const EOS: &str = "tokenizer.ggml.eos_token_id";
/// Every id that ends generation. It is written when there are several.
pub const END_IDS: &str = "tokenizer.ggml.eos_token_ids";
pub const END_OF_TURN: &str = "tokenizer.ggml.eot_token_id";
pub const END_OF_MESSAGE: &str = "tokenizer.ggml.eom_token_id";
pub const UNKNOWN: &str = "tokenizer.ggml.unknown_token_id";
/// The format spells it so.
pub const SEPARATOR: &str = "tokenizer.ggml.seperator_token_id";
/// And its specification spells it so.
pub const SEPARATOR_AS_SPECIFIED: &str = "tokenizer.ggml.separator_token_id";
pub const PADDING: &str = "tokenizer.ggml.padding_token_id";
/// Older files of BERT name its first token so.
pub const CLASS: &str = "tokenizer.ggml.cls_token_id";
pub const MASK: &str = "tokenizer.ggml.mask_token_id";
/// What comes before the prefix, the suffix and the middle of a text to fill in: each key, and its older name.
pub const INFILL: [[&str; 2]; 3] = [
    ["tokenizer.ggml.fim_pre_token_id", "tokenizer.ggml.prefix_token_id"],
    ["tokenizer.ggml.fim_suf_token_id", "tokenizer.ggml.suffix_token_id"],
    ["tokenizer.ggml.fim_mid_token_id", "tokenizer.ggml.middle_token_id"],
];
/// Padding, and the starts of another repository and another file. Each ends the text that was filled in.
pub const INFILL_ENDS: [&str; 3] =
    ["tokenizer.ggml.fim_pad_token_id", "tokenizer.ggml.fim_rep_token_id", "tokenizer.ggml.fim_sep_token_id"];
pub const SUPPRESSED: &str = "tokenizer.ggml.suppress_tokens";
pub const ADD_BOS: &str = "tokenizer.ggml.add_bos_token";
pub const ADD_EOS: &str = "tokenizer.ggml.add_eos_token";
pub const ADD_SEPARATOR: &str = "tokenizer.ggml.add_sep_token";
/// Only Ollama writes this.
pub const ADD_CLASS: &str = "tokenizer.ggml.add_cls_token";
pub const ADD_SPACE: &str = "tokenizer.ggml.add_space_prefix";
pub const CLEAN_SPACES: &str = "tokenizer.ggml.clean_spaces";
pub const NFC: &str = "tokenizer.ggml.normalizer.nfc";
pub const LOWERCASE: &str = "tokenizer.ggml.normalizer.lowercase";
pub const STRIP_ACCENTS: &str = "tokenizer.ggml.normalizer.strip_accents";
pub const PREPEND_SCHEME: &str = "tokenizer.ggml.metaspace.prepend_scheme";
pub const COLLAPSE_SPACES: &str = "tokenizer.ggml.remove_extra_whitespaces";
pub const CHARACTER_MAP: &str = "tokenizer.ggml.precompiled_charsmap";
pub const DNA_TAGS: &str = "tokenizer.ggml.dna_auto_tags";

// GGUF has no keys for these settings, so other readers do not know them.
pub const IGNORE_MERGES: &str = "tokenizer.hf2q.ignore_merges";
pub const SPLIT_IDEOGRAPHS: &str = "tokenizer.hf2q.tokenize_chinese_chars";
pub const TRUNCATE_LEFT: &str = "tokenizer.hf2q.truncate_left";
pub const LSTRIP_IDS: &str = "tokenizer.hf2q.lstrip_token_ids";
pub const RSTRIP_IDS: &str = "tokenizer.hf2q.rstrip_token_ids";
pub const SINGLE_WORD_IDS: &str = "tokenizer.hf2q.single_word_token_ids";

pub const TEMPLATE: &str = "tokenizer.chat_template";
pub const TEMPLATE_NAMES: &str = "tokenizer.chat_templates";

pub fn text<'m>(metadata: &'m Metadata, key: &str) -> Option<&'m str> {
    metadata.get(key)?.as_str()
}

pub fn id(metadata: &Metadata, key: &str) -> Option<u32> {
    metadata.get(key)?.as_u64()?.try_into().ok()
}

pub fn set_ids(metadata: &mut Metadata, key: &str, ids: impl IntoIterator<Item = u32>) {
    metadata.set(key, ids.into_iter().map(|id| id as i32).collect::<Vec<_>>());
}
