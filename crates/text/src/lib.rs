//! Text for a model: its vocabulary and tokenizer, its chat template, and the forms of its replies.
//!
//! `vocab::export` copies a checkpoint's tokenizer into GGUF metadata. Everything else is built
//! from that metadata alone, so that the files of other converters work too.

mod alphabet;
mod cancel;
mod check;
mod conversation;
mod dialect;
mod error;
mod grammar;
mod images;
pub mod reply;
mod schema;
mod split;
mod template;
mod tokenizer;
pub mod vocab;

pub use cancel::Cancellation;
pub use check::self_check;
pub use conversation::{Conversation, Effort, Message, Role, Tool, ToolCall, ToolChoice};
pub use dialect::{Dialect, Prompted};
pub use error::{Error, Result};
pub use grammar::{Constraint, GRAMMAR_TIME_LIMIT, Grammars, Guide, GuideCanceller, TokenSet};
pub use images::{ImageSpelling, image_mark, join_text, marked_images, spell_images};
pub use template::{Chat, ChatTemplate};
pub use tokenizer::{Detokenizer, Tokenizer};
