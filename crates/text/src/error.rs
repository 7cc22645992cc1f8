//! What can go wrong with a vocabulary or a chat template.

use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Format(#[from] hf2q_formats::Error),
    #[error("cannot read {path}: {source}")]
    Read { path: PathBuf, source: std::io::Error },
    #[error("{path} is damaged: {reason}. Download it again")]
    Damaged { path: PathBuf, reason: String },
    #[error(
        "{folder} has no tokenizer.json, tokenizer.model, tekken.json or vocab.txt, nor vocab.json with merges.txt. Copy \
         the tokenizer's files there from the model that this one was made from"
    )]
    NoTokenizerFile { folder: PathBuf },
    #[error(
        "{folder} has {file} and no tokenizer.json, and its `tokenizer_class` is {class}, so hf2q cannot tell \
         how it cuts text. Load the tokenizer in transformers and call `save_pretrained`, which writes \
         tokenizer.json"
    )]
    Class { folder: PathBuf, file: &'static str, class: String },
    #[error(
        "hf2q cannot obey `{setting}` in {path}, so the converted model would not read or write text as the \
         checkpoint does. If the model does not need that setting, turn it off there"
    )]
    Setting { path: PathBuf, setting: String },
    #[error(
        "GGUF cannot express the {part} of {path}, so the converted model would read text wrongly. \
         Use a checkpoint with a tokenizer of a supported family. The rules are: {rules}"
    )]
    UnknownRules { path: PathBuf, part: &'static str, rules: String },
    #[error(
        "the tokenizer gives `{token}` the id {id}, but the model has embeddings for only {rows} \
         tokens. Use the tokenizer that the model was trained with"
    )]
    TokenBeyondEmbedding { token: String, id: usize, rows: usize },
    #[error("a vocabulary of {size} tokens is outside the range 1 to {limit}. Check `vocab_size`")]
    VocabularySize { size: usize, limit: usize },
    #[error("the model has no tokenizer, so it cannot read text. Convert a checkpoint that has one")]
    NoTokenizer,
    #[error("the model's `{key}` {problem}. Remake the file with `hf2q convert`")]
    Metadata { key: &'static str, problem: String },
    #[error(
        "the model's tokenizer has the setting `{0}`, which hf2q cannot obey, so it might read or write text \
         wrongly. Update hf2q, or if the model does not need it, run `hf2q gguf-patch FILE --remove {0}`"
    )]
    Key(String),
    #[error(
        "the model's `tokenizer.ggml.pre` is `{0}`, and hf2q does not know how those rules cut text. Update \
         hf2q, or use a model with another tokenizer"
    )]
    Rules(String),
    #[error(
        "the model's `tokenizer.ggml.pre` is missing or `default`, so the file does not say how to cut text, \
         and a guess would make its answers worse. Remake the file with `hf2q convert`, or name its rules \
         with `hf2q gguf-patch FILE --set tokenizer.ggml.pre:string=NAME`"
    )]
    NoRules,
    #[error(
        "the tokenizer does not give its text back: {text:?} returns as {returned:?}. Copy the tokenizer's \
         files again from the model that this one was made from"
    )]
    RoundTrip { text: String, returned: String },
    #[error(
        "the checkpoint's chat template does not render: {0}. Put one that does in the checkpoint's \
         chat_template.jinja"
    )]
    CheckpointTemplate(String),
    #[error("cannot tokenize the text: {0}")]
    Tokenize(String),
    #[error("the chat template is not valid Jinja: {0}. Pass another with `--chat-template FILE`")]
    TemplateSyntax(String),
    /// The template called `raise_exception`: the fault is in the conversation.
    #[error("the model's chat template refuses these messages: {0}")]
    TemplateRefused(String),
    #[error("the chat template failed on these messages: {0}")]
    TemplateFailed(String),
    #[error("`tool_choice` asks for {0}, which is not among the tools. Offer it, or use `auto`")]
    ToolChoice(String),
    #[error(
        "{owner} has `{keyword}` at `{path}`, which constrained decoding cannot enforce. Leave that keyword out"
    )]
    Keyword { owner: String, path: String, keyword: String },
    #[error("{owner} cannot be enforced: {reason}")]
    Grammar { owner: String, reason: String },
    #[error("the model has no tokens for filling in the middle. Leave `suffix` out")]
    NoInfill,
    #[error("the work was cancelled")]
    Cancelled,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
