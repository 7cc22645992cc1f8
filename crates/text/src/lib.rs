//! Text for a model: its vocabulary, its tokenizer and its chat template.
//!
//! `vocab::export` copies a checkpoint's tokenizer into GGUF metadata. Everything else is built
//! from that metadata alone, so that the files of other converters work too.

mod check;
mod error;
mod split;
mod template;
mod tokenizer;
pub mod vocab;

pub use check::self_check;
pub use error::{Error, Result};
pub use template::{Chat, ChatTemplate, Message, Role};
pub use tokenizer::{Detokenizer, Tokenizer};
