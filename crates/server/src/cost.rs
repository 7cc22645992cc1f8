//! What the parts of a request take in memory, estimated before they take it. Sizes are in bytes.

use hf2q_engine::embed::{MAX_INPUTS, Task};
use hf2q_engine::{Constraint, Event, Piece, Prompt, Request, Scores, ToolChoice};

/// Its tasks, its buffers, and its job in the engine.
const REQUEST: usize = 32 << 10;
/// A text is copied as it is parsed, given to the template, rendered and tokenized.
const TEXT_BYTE: usize = 10;
/// An image is parsed, and decoded from base64.
const IMAGE_BYTE: usize = 3;
/// Merging one word, which a tokenizer does in parts of up to [`MERGED_BYTES`].
const WORD_BYTE: usize = 110;
const MERGED_BYTES: usize = 1 << 20;
const JSON_VALUE: usize = 128;
/// A hash table, and for a message the copies that a template gets.
const JSON_OBJECT: usize = 1536;
const GRAMMAR: usize = 256 << 10;
const GRAMMAR_BYTE: usize = 64;
/// A reply's text is kept, and then spelled as JSON.
const REPLY_BYTE: usize = 4;
const SCORED_TOKEN: usize = 176;
const EMBEDDING_NUMBER: usize = 20;

/// The values inside a JSON text, and those of them that are objects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct JsonCounts {
    pub values: usize,
    pub objects: usize,
}

/// `image_bytes` are among the `bytes`.
pub(crate) fn of_body(bytes: usize, image_bytes: usize, counts: JsonCounts) -> usize {
    let text = bytes.saturating_sub(image_bytes) * TEXT_BYTE;
    REQUEST + text + image_bytes * IMAGE_BYTE + counts.values * JSON_VALUE + counts.objects * JSON_OBJECT
}

pub(crate) fn of_word(bytes: usize) -> usize {
    bytes.min(MERGED_BYTES) * WORD_BYTE
}

/// What the engine keeps of a request beside its tokens.
pub(crate) fn of_constraints(request: &Request) -> usize {
    let mut source = match &request.constraint {
        None => 0,
        Some(Constraint::Schema(schema)) => schema.to_string().len(),
        Some(Constraint::Regex(text) | Constraint::Lark(text) | Constraint::Gbnf(text)) => text.len(),
    };
    if let Prompt::Chat(conversation) = &request.prompt {
        let must_call = matches!(conversation.tool_choice, ToolChoice::Required | ToolChoice::Named(_));
        let tools = &conversation.tools;
        if source > 0 || must_call || tools.iter().any(|tool| tool.strict) {
            source += tools.iter().map(|tool| tool.parameters().to_string().len()).sum::<usize>();
        }
    }
    let grammar = if source > 0 { GRAMMAR + source * GRAMMAR_BYTE } else { 0 };
    grammar + size_of_val(&request.logit_bias[..])
}

pub(crate) fn of_reply_text(bytes: usize) -> usize {
    bytes * REPLY_BYTE
}

/// What a reply keeps of an event. A stream sends each generated token's scores on.
pub(crate) fn of_event(event: &Event, is_streamed: bool) -> usize {
    let of_scores = |scores: &Scores| (1 + scores.top.len()) * SCORED_TOKEN;
    match event {
        Event::PromptToken(scores) => of_scores(scores),
        Event::Token { scores: Some(scores), .. } if !is_streamed => of_scores(scores),
        Event::Piece(Piece::Text(text) | Piece::Reasoning(text) | Piece::Arguments(text)) => {
            of_reply_text(text.len())
        }
        Event::Piece(Piece::Call(_)) => JSON_OBJECT,
        _ => 0,
    }
}

/// The vectors that a task will give, from a model of this `width`, and their JSON.
pub(crate) fn of_embeddings(task: &Task, width: usize) -> usize {
    let numbers = match task {
        Task::Embed { inputs, dimensions } => {
            inputs.len().min(MAX_INPUTS) * dimensions.map_or(width, |asked| asked.get().min(width))
        }
        Task::Rerank { documents, .. } => documents.len(),
    };
    numbers * EMBEDDING_NUMBER
}

/// A list of ids, or of objects with an id and a piece.
pub(crate) fn of_tokens(count: usize, with_pieces: bool) -> usize {
    count * if with_pieces { JSON_OBJECT / 2 } else { JSON_VALUE }
}
