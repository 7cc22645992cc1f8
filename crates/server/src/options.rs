//! The fields and forms that all the generating routes share.
//! Invariant: a known field that would change the answer is obeyed or refused, never ignored.

use hf2q_engine::{Constraint, Conversation, Effort, Prompt, Request, Sampling, Tool};
use hf2q_text::join_text;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::body::JsonBody;
use crate::error::ApiError;
use crate::images::{Gallery, Source};

const MAX_TOOLS: usize = 1024;
const MAX_NAME_BYTES: usize = 256;

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Options {
    /// With one chat model, any name reaches it.
    pub model: Option<String>,
    #[serde(default)]
    pub stream: bool,
    #[serde(alias = "stop_sequences")]
    stop: Option<Stop>,
    seed: Option<Seed>,
    temperature: Option<f32>,
    /// 0 or -1 for no limit.
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    /// llama.cpp's name for `repetition_penalty`.
    repeat_penalty: Option<f32>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    /// From -100 to 100, by token id.
    #[serde(default)]
    logit_bias: Map<String, Value>,
    #[serde(default)]
    min_tokens: usize,
    /// The model may not end its turn.
    #[serde(default)]
    ignore_eos: bool,
    #[serde(default)]
    stop_token_ids: Vec<u32>,
    /// Reasoning is closed after this many tokens.
    #[serde(alias = "thinking_token_budget", alias = "reasoning_budget")]
    thinking_budget: Option<usize>,
    /// Further variables for the chat template, such as `enable_thinking`.
    #[serde(default)]
    chat_template_kwargs: Map<String, Value>,
    structured_outputs: Option<Structured>,
    /// The answer is JSON that fits this schema.
    #[serde(alias = "guided_json")]
    json_schema: Option<Value>,
    #[serde(alias = "guided_regex")]
    regex: Option<String>,
    /// In Lark's syntax.
    #[serde(alias = "guided_grammar")]
    grammar: Option<String>,
    guided_choice: Option<Vec<String>>,
}

/// vLLM's form of a constraint.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(expecting = "an object")]
struct Structured {
    json: Option<Value>,
    json_object: Option<bool>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    grammar: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a string or an array of strings")]
enum Stop {
    One(String),
    Several(Vec<String>),
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a 64-bit integer")]
enum Seed {
    Unsigned(u64),
    Signed(i64),
}

/// A field, what it asks for, and whether a value of it asks for nothing.
pub(crate) type Unsupported = (&'static str, &'static str, fn(&Value) -> bool);

pub(crate) fn refuse(body: &JsonBody, fields: &[Unsupported]) -> Result<(), ApiError> {
    let asked = fields
        .iter()
        .find(|(name, _, asks_nothing)| body.get(name).is_some_and(|value| !asks_nothing(value)));
    asked.map_or(Ok(()), |(name, what, _)| Err(ApiError::unsupported(name, what)))
}

pub(crate) fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        Value::Bool(_) | Value::Number(_) => false,
    }
}

impl Options {
    /// `format` is what the protocol's own field asks for.
    pub fn request(
        &mut self,
        mut prompt: Prompt,
        max_tokens: Option<usize>,
        format: Option<Constraint>,
    ) -> Result<Request, ApiError> {
        if self.top_k.is_some_and(|k| k < -1) {
            return Err(ApiError::invalid("top_k", "expected an integer from 1 up, or 0 or -1 for no limit"));
        }
        if let Prompt::Chat(Conversation { variables, .. }) = &mut prompt {
            variables.append(&mut self.chat_template_kwargs);
        }
        let bias = |(id, bias): (&String, &Value)| Some((id.parse().ok()?, bias.as_f64()? as f32));
        let logit_bias = self.logit_bias.iter().map(bias).collect::<Option<_>>();
        Ok(Request {
            prompt,
            max_tokens,
            min_tokens: if self.ignore_eos { usize::MAX } else { self.min_tokens },
            sampling: self.sampling(),
            logit_bias: logit_bias
                .ok_or_else(|| ApiError::invalid("logit_bias", "expected numbers by token id"))?,
            stop: match self.stop.take() {
                None => Vec::new(),
                Some(Stop::One(stop)) => vec![stop],
                Some(Stop::Several(stops)) => stops,
            },
            stop_ids: std::mem::take(&mut self.stop_token_ids),
            constraint: self.constraint(format)?,
            reasoning_budget: self.thinking_budget,
            ..Request::default()
        })
    }

    fn sampling(&self) -> Sampling {
        Sampling {
            temperature: self.temperature,
            top_k: self.top_k.map(|k| k.max(0) as usize),
            top_p: self.top_p,
            min_p: self.min_p,
            repetition_penalty: self.repetition_penalty.or(self.repeat_penalty),
            presence_penalty: self.presence_penalty,
            frequency_penalty: self.frequency_penalty,
            seed: self.seed.as_ref().map(|seed| match *seed {
                Seed::Unsigned(seed) => seed,
                Seed::Signed(seed) => seed as u64,
            }),
        }
    }

    fn constraint(&mut self, format: Option<Constraint>) -> Result<Option<Constraint>, ApiError> {
        let Structured { json, json_object, regex, choice, grammar } =
            self.structured_outputs.take().unwrap_or_default();
        let decoded = |schema: Value| {
            schema.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or(schema)
        };
        let one_of = |texts: Vec<String>| {
            let literals: Vec<_> = texts.into_iter().map(|text| Value::from(text).to_string()).collect();
            Constraint::Lark(format!("start: {}", literals.join(" | ")))
        };
        let asked = [
            format,
            json.or(self.json_schema.take()).map(decoded).map(Constraint::Schema),
            (json_object == Some(true)).then(any_object),
            regex.or(self.regex.take()).filter(|text| !text.is_empty()).map(Constraint::Regex),
            grammar.or(self.grammar.take()).filter(|text| !text.is_empty()).map(Constraint::Lark),
            choice.or(self.guided_choice.take()).filter(|texts| !texts.is_empty()).map(one_of),
        ];
        let mut asked = asked.into_iter().flatten();
        match (asked.next(), asked.next()) {
            (first, None) => Ok(first),
            _ => Err(ApiError::invalid("response_format", "the request has two constraints. Give one")),
        }
    }
}

fn any_object() -> Constraint {
    Constraint::Schema(json!({"type": "object"}))
}

/// The form of the answer. Chat Completions nests the schema, and the other protocols do not.
#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `type`")]
pub(crate) struct Format {
    #[serde(rename = "type")]
    kind: FormatKind,
    schema: Option<Value>,
    json_schema: Option<NamedSchema>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum FormatKind {
    Text,
    JsonObject,
    JsonSchema,
}

#[derive(Deserialize, JsonSchema)]
#[serde(expecting = "an object with a `schema`")]
struct NamedSchema {
    schema: Option<Value>,
}

impl Format {
    pub fn constraint(self) -> Option<Constraint> {
        match (self.kind, self.schema.or(self.json_schema.and_then(|named| named.schema))) {
            (FormatKind::Text, _) => None,
            (_, schema) => Some(schema.map_or_else(any_object, Constraint::Schema)),
        }
    }
}

pub(crate) fn effort(name: Option<&str>, param: &str) -> Result<Option<Effort>, ApiError> {
    name.map(str::parse).transpose().map_err(|problem: String| ApiError::invalid(param, problem))
}

/// Refuses tools that a model could not call by name, in any syntax.
pub(crate) fn check_tools(tools: &[Tool]) -> Result<(), ApiError> {
    if tools.len() > MAX_TOOLS {
        return Err(ApiError::invalid("tools", format!("it has more than {MAX_TOOLS}. Offer fewer")));
    }
    tools.iter().try_for_each(|tool| {
        let (name, is_odd) = (tool.name(), |c: char| c.is_control() || "\"\\<>{}".contains(c));
        let problem =
            if name.is_empty() || name.len() > MAX_NAME_BYTES || name.contains(is_odd) || name != name.trim()
            {
                format!(
                    "needs a `name` of up to {MAX_NAME_BYTES} bytes, with no quotes, angle brackets or braces"
                )
            } else if !tool.parameters().is_object() {
                "needs a JSON Schema object for its parameters".to_owned()
            } else {
                return Ok(());
            };
        Err(ApiError::invalid("tools", format!("the tool `{name}` {problem}")))
    })
}

/// A message's content in OpenAI's protocols.
#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "expected a string, or an array of parts such as {\"type\": \"text\", \"text\": \"Hello\"}"
)]
pub(crate) enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize, JsonSchema)]
pub(crate) struct Part {
    #[serde(rename = "type")]
    kind: String,
    #[serde(alias = "refusal")]
    text: Option<String>,
    image_url: Option<ImageUrl>,
}

/// A data URL, or one on a host that the server may fetch from. Chat Completions nests it, and Responses does not.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
enum ImageUrl {
    Plain(String),
    Nested { url: String },
}

impl Content {
    /// Its parts, with a line break between two texts. `path` names it in errors. Without a gallery it may have no image.
    pub fn text(self, path: &str, mut gallery: Option<&mut Gallery>) -> Result<String, ApiError> {
        let parts = match self {
            Self::Text(text) => return Ok(text),
            Self::Parts(parts) => parts,
        };
        let mut whole = String::new();
        for (index, Part { kind, text, image_url }) in parts.into_iter().enumerate() {
            let path = format!("{path}[{index}]");
            let text = match (kind.as_str(), gallery.as_deref_mut(), image_url) {
                (
                    "image_url" | "input_image",
                    Some(gallery),
                    Some(ImageUrl::Plain(url) | ImageUrl::Nested { url }),
                ) => gallery.add(path, Source::Url(url))?,
                ("image_url" | "input_image", Some(_), None) => {
                    return Err(ApiError::missing(&format!("{path}.image_url")));
                }
                _ if kind.ends_with("text") || kind == "refusal" => {
                    text.ok_or_else(|| ApiError::missing(&format!("{path}.text")))?
                }
                _ => return Err(ApiError::unsupported(&path, &format!("`{kind}` input"))),
            };
            join_text(&mut whole, if index > 0 { "\n" } else { "" }, &text);
        }
        Ok(whole)
    }
}
