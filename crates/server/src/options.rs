//! The fields and forms that all the generating routes share.
//! Invariant: a known field that would change the answer is obeyed or refused, never ignored.

use hf2q_engine::{Constraint, Effort, Prompt, Request, Sampling};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::body::{JsonBody, parse_at};
use crate::error::ApiError;
use crate::format::{ResponseFormat, any_object};
use crate::unsupported::{self, Unsupported, is_empty, is_false, is_zero, never};
use crate::{cost, exchange};

const LLAMA_PENALTY_WINDOW: Limit = Limit::new(64);
const SAMPLER: &str = "another way of sampling";
/// llama.cpp's and vLLM's.
const UNSUPPORTED: &[Unsupported] = &[
    ("allowed_token_ids", "a list of the only tokens allowed", is_empty),
    ("bad_words", "words that may not be written", is_empty),
    ("dry_multiplier", SAMPLER, is_zero),
    ("dynatemp_range", SAMPLER, is_zero),
    ("lora", "an adapter that is not merged", is_empty),
    ("mirostat", SAMPLER, is_zero),
    ("prompt_logprobs", "the prompt's log probabilities without `echo`", never),
    ("top_n_sigma", SAMPLER, |sigmas| sigmas.as_f64().is_some_and(|sigmas| sigmas <= 0.0)),
    ("truncate_prompt_tokens", "a prompt that is cut", never),
    ("typical_p", SAMPLER, |share| share.as_f64().is_some_and(|share| share >= 1.0)),
    ("use_beam_search", "beam search", is_false),
    ("xtc_probability", SAMPLER, is_zero),
];

#[derive(Deserialize, JsonSchema)]
pub(crate) struct GenerationOptions {
    /// With one chat model, any name reaches it.
    pub model: Option<String>,
    #[serde(default)]
    pub stream: bool,
    #[serde(alias = "stop_sequences")]
    stop: Option<Stop>,
    /// -1 for a random one.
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
    /// As in llama.cpp, all three penalties count this many of the latest tokens, the prompt's among them.
    repeat_last_n: Option<Limit>,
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
    thinking_budget: Option<Limit>,
    /// Requests share cached prefixes only with those of the same salt.
    cache_salt: Option<String>,
    /// False spells control tokens in the answer.
    skip_special_tokens: Option<bool>,
    #[serde(default)]
    include_stop_str_in_output: bool,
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

/// A number of tokens, or -1 for no limit.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(try_from = "i64")]
pub(crate) struct Limit(usize);

impl TryFrom<i64> for Limit {
    type Error = &'static str;

    fn try_from(number: i64) -> Result<Self, Self::Error> {
        match number {
            -1 => Ok(Self(usize::MAX)),
            _ => usize::try_from(number)
                .map(Self)
                .map_err(|_| "expected an integer from 0 up, or -1 for no limit"),
        }
    }
}

impl Limit {
    pub const fn new(tokens: usize) -> Self {
        Self(tokens)
    }

    pub fn tokens(self) -> usize {
        self.0
    }
}

impl GenerationOptions {
    pub fn read(body: &JsonBody) -> Result<Self, ApiError> {
        body.refuse(UNSUPPORTED)?;
        body.parse()
    }

    /// From an object at `path` in a request.
    pub fn read_at(object: &Value, path: &str) -> Result<Self, ApiError> {
        unsupported::refuse(object, path, UNSUPPORTED)?;
        parse_at(object, path)
    }

    /// In llama.cpp's protocol and Ollama's, a request's penalties are meant for a short window.
    pub fn use_llama_penalty_window(&mut self) {
        let Sampling { repetition_penalty, presence_penalty, frequency_penalty, .. } = self.sampling();
        if repetition_penalty.or(presence_penalty).or(frequency_penalty).is_some() {
            self.repeat_last_n.get_or_insert(LLAMA_PENALTY_WINDOW);
        }
    }

    /// `format` is the protocol's own field.
    pub fn request(
        &mut self,
        mut prompt: Prompt,
        max_tokens: Option<Limit>,
        format: Option<ResponseFormat>,
    ) -> Result<Request, ApiError> {
        if self.top_k.is_some_and(|k| k < -1) {
            return Err(ApiError::invalid("top_k", "expected an integer from 1 up, or 0 or -1 for no limit"));
        }
        let (format, instruction) = format.and_then(ResponseFormat::read).unzip();
        if let Prompt::Chat(conversation) = &mut prompt {
            conversation.variables.append(&mut self.chat_template_kwargs);
            if let Some(instruction) = instruction.flatten() {
                conversation.instruct(&instruction);
            }
        }
        let bias = |(id, bias): (&String, &Value)| Some((id.parse().ok()?, bias.as_f64()? as f32));
        let logit_bias = self.logit_bias.iter().map(bias).collect::<Option<_>>();
        let request = Request {
            prompt,
            max_tokens: max_tokens.map(Limit::tokens),
            min_tokens: if self.ignore_eos { usize::MAX } else { self.min_tokens },
            sampling: self.sampling(),
            penalty_window: self.repeat_last_n.map(Limit::tokens),
            logit_bias: logit_bias
                .ok_or_else(|| ApiError::invalid("logit_bias", "expected numbers by token id"))?,
            stop: match self.stop.take() {
                None => Vec::new(),
                Some(Stop::One(stop)) => vec![stop],
                Some(Stop::Several(stops)) => stops,
            },
            stop_ids: std::mem::take(&mut self.stop_token_ids),
            constraint: self.constraint(format)?,
            reasoning_budget: self.thinking_budget.map(Limit::tokens),
            cache_salt: self.cache_salt.take(),
            shows_controls: self.skip_special_tokens == Some(false),
            shows_stop: self.include_stop_str_in_output,
            ..Request::default()
        };
        let exchange = exchange::current();
        let mut hold = exchange.new_hold();
        hold.try_add(cost::of_constraints(&request)).map_err(ApiError::no_room_for_request)?;
        exchange.keep(hold);
        Ok(request)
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
            seed: match self.seed {
                None | Some(Seed::Signed(-1)) => None,
                Some(Seed::Signed(seed)) => Some(seed as u64),
                Some(Seed::Unsigned(seed)) => Some(seed),
            },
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
            (json_object == Some(true)).then(|| Constraint::Schema(any_object())),
            regex.or(self.regex.take()).filter(|text| !text.is_empty()).map(Constraint::Regex),
            grammar.or(self.grammar.take()).filter(|text| !text.is_empty()).map(Constraint::grammar),
            choice.or(self.guided_choice.take()).filter(|texts| !texts.is_empty()).map(one_of),
        ];
        let mut asked = asked.into_iter().flatten();
        match (asked.next(), asked.next()) {
            (first, None) => Ok(first),
            _ => Err(ApiError::invalid("response_format", "the request has two constraints. Give one")),
        }
    }
}

/// The values that are set, under llama.cpp's names.
pub(crate) fn spell_sampling(sampling: &Sampling) -> Map<String, Value> {
    // By way of its digits, so that 0.3 does not become 0.30000001192092896.
    let number = |value: Option<f32>| value.and_then(|value| value.to_string().parse::<Value>().ok());
    let values = [
        ("temperature", number(sampling.temperature)),
        ("top_k", sampling.top_k.map(Value::from)),
        ("top_p", number(sampling.top_p)),
        ("min_p", number(sampling.min_p)),
        ("repeat_penalty", number(sampling.repetition_penalty)),
        ("presence_penalty", number(sampling.presence_penalty)),
        ("frequency_penalty", number(sampling.frequency_penalty)),
        ("seed", sampling.seed.map(Value::from)),
    ];
    values.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}

pub(crate) fn effort(name: Option<&str>, param: &str) -> Result<Option<Effort>, ApiError> {
    name.map(str::parse).transpose().map_err(|problem: String| ApiError::invalid(param, problem))
}
