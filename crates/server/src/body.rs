//! A request's JSON object, read within the budget and limits of size and time, whatever its `Content-Type`.

use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::{Map, Value};
use tokio::time::{Instant, timeout_at};

use crate::budget::Hold;
use crate::cost::{self, JsonCounts};
use crate::error::ApiError;
use crate::exchange;
use crate::unsupported::{self, Unsupported};

pub(crate) const MAX_BYTES: usize = 64 << 20;
/// What is not an image: about four million tokens.
const MAX_TEXT_BYTES: usize = 16 << 20;
/// Many clients read no answer until they have sent everything, so this much is read and dropped.
const MAX_DISCARDED: usize = 4 * MAX_BYTES;
/// A parsed value takes dozens of times the two bytes that can spell it.
const MAX_VALUES: usize = 2_000_000;
const MAX_TIME: Duration = Duration::from_secs(60);
/// A body that has stopped arriving may hold room that others wait for.
const MAX_SILENCE: Duration = Duration::from_secs(15);
/// A body of this size is read before it has room, so a client that sends it slowly holds none.
const SMALL_BYTES: usize = 64 << 10;

/// Some languages write every number with a point.
const INTEGERS: [&str; 12] = [
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "n_predict",
    "num_predict",
    "num_ctx",
    "repeat_last_n",
    "n",
    "seed",
    "top_k",
    "top_logprobs",
    "dimensions",
];

pub(crate) struct JsonBody(Value);

impl<S: Sync> FromRequest<S> for JsonBody {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let exchange = exchange::current();
        let mut hold = exchange.new_hold();
        let body = parse(read(request.into_body(), &mut hold).await?, &mut hold).await?;
        if let Some(model) = body["model"].as_str() {
            exchange.note_model(model);
        }
        exchange.keep(hold);
        Ok(Self(body))
    }
}

/// A body that is refused is still read, and dropped.
async fn read(body: Body, hold: &mut Hold) -> Result<Vec<u8>, ApiError> {
    let declared = body.size_hint().lower() as usize;
    let mut kept = make_room(declared, hold).await.map(|()| Vec::with_capacity(declared));
    let deadline = Instant::now() + MAX_TIME;
    let mut parts = body.into_data_stream();
    let mut size = 0;
    while size <= MAX_DISCARDED {
        let next = timeout_at(deadline.min(Instant::now() + MAX_SILENCE), parts.next());
        let Some(part) = next.await.map_err(|_| too_slow())? else { break };
        let part = part.map_err(|error| {
            ApiError::new(StatusCode::BAD_REQUEST, "invalid_body", format!("cannot read the body: {error}"))
        })?;
        size += part.len();
        // One that comes in chunks declares no size.
        if size > declared
            && kept.is_ok()
            && let Err(refusal) = make_room(size, hold).await
        {
            kept = Err(refusal);
            hold.release(hold.bytes());
        }
        if let Ok(bytes) = &mut kept {
            bytes.extend_from_slice(&part);
        }
    }
    kept
}

/// Takes what a body of text would need, so that it seldom has to wait again while it holds some.
async fn make_room(size: usize, hold: &mut Hold) -> Result<(), ApiError> {
    if size > MAX_BYTES {
        return Err(too_large());
    } else if size <= SMALL_BYTES {
        return Ok(());
    }
    let as_text = cost::of_body(size, 0, JsonCounts::default());
    let as_images = cost::of_body(size, size, JsonCounts::default());
    let bytes = if size > MAX_TEXT_BYTES || as_text > hold.most() { as_images } else { as_text };
    hold.resize(bytes).await.map_err(ApiError::no_room_for_request)
}

async fn parse(mut bytes: Vec<u8>, hold: &mut Hold) -> Result<Value, ApiError> {
    let size = bytes.len();
    let counts = count_values(&bytes);
    let may_have_images = size > SMALL_BYTES && bytes.windows(5).any(|word| word == b"image");
    if counts.values > MAX_VALUES || size > MAX_TEXT_BYTES && !may_have_images {
        return Err(too_large());
    }
    let least = cost::of_body(size, if may_have_images { size } else { 0 }, counts);
    hold.resize(least.max(hold.bytes())).await.map_err(ApiError::no_room_for_request)?;

    let malformed = |message: String| ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", message);
    replace_lone_surrogates(&mut bytes);
    let mut body: Value = serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
        .map_err(|error| malformed(format!("the request's body is not valid JSON: {error}")))?;
    drop(bytes);
    let mut strings = StringSizes::default();
    strings.measure(&body);
    if size > MAX_TEXT_BYTES + strings.images {
        return Err(too_large());
    }
    let bytes = cost::of_body(size, strings.images, counts) + cost::of_word(strings.longest_word);
    hold.resize(bytes).await.map_err(ApiError::no_room_for_request)?;

    let Some(fields) = body.as_object_mut() else {
        return Err(malformed("the request's body must be a JSON object".to_owned()));
    };
    tidy(fields);
    Ok(body)
}

/// A field that is null counts as absent.
pub(crate) fn tidy(fields: &mut Map<String, Value>) {
    fields.retain(|_, value| !value.is_null());
    for name in INTEGERS {
        fields.entry(name).and_modify(make_whole);
    }
}

fn make_whole(value: &mut Value) {
    if let Some(number) =
        value.as_f64().filter(|number| value.is_f64() && number.fract() == 0.0 && number.abs() < 1e15)
    {
        *value = (number as i64).into();
    }
}

/// JavaScript writes half of a pair when it cuts a tool's output inside an emoji. Each half becomes U+FFFD.
fn replace_lone_surrogates(json: &mut [u8]) {
    const ESCAPE: usize = r"\ufffd".len();
    let unit = |json: &[u8], at: usize| {
        let digits = json.get(at..at + ESCAPE)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut at = 0;
    while let Some(offset) = json.get(at..).and_then(|rest| rest.iter().position(|&byte| byte == b'\\')) {
        at += offset;
        at += match (unit(json, at), unit(json, at + ESCAPE)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => 2 * ESCAPE,
            (Some(0xd800..=0xdfff), _) => {
                json[at..at + ESCAPE].copy_from_slice(br"\ufffd");
                ESCAPE
            }
            _ => 2,
        };
    }
}

fn too_slow() -> ApiError {
    let [all, silence] = [MAX_TIME, MAX_SILENCE].map(|time| time.as_secs());
    let message = format!("the request's body took over {all} seconds to arrive, or paused for {silence}");
    ApiError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message)
}

fn too_large() -> ApiError {
    let [text, all] = [MAX_TEXT_BYTES >> 20, MAX_BYTES >> 20];
    let message = format!(
        "the request's body is over {text} MiB, {all} MiB with images, or {MAX_VALUES} values. Send less"
    );
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
}

/// In bytes.
#[derive(Default)]
struct StringSizes {
    /// Of the strings that hold images, in any of the protocols.
    images: usize,
    /// A tokenizer may take for one word all that lies between two spaces, or a run of spaces.
    longest_word: usize,
}

impl StringSizes {
    fn measure(&mut self, value: &Value) {
        match (value, value["type"].as_str()) {
            (_, Some("image_url" | "input_image" | "image")) => {
                self.add_images([&value["image_url"], &value["image_url"]["url"], &value["source"]["data"]]);
            }
            (Value::String(text), _) => {
                let words = text.as_bytes().chunk_by(|a, b| (*a == b' ') == (*b == b' '));
                self.longest_word = words.map(<[u8]>::len).fold(self.longest_word, usize::max);
            }
            (Value::Array(items), _) => {
                for item in items {
                    self.measure(item);
                }
            }
            (Value::Object(fields), _) => {
                for (name, field) in fields {
                    match field.as_array() {
                        Some(images) if name == "images" => self.add_images(images),
                        _ => self.measure(field),
                    }
                }
            }
            _ => {}
        }
    }

    fn add_images<'a>(&mut self, places: impl IntoIterator<Item = &'a Value>) {
        self.images += places.into_iter().filter_map(Value::as_str).map(str::len).sum::<usize>();
    }
}

/// Every value inside another follows a comma or an opening bracket that is outside a string.
fn count_values(json: &[u8]) -> JsonCounts {
    let mut counts = JsonCounts::default();
    let mut in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            b',' | b'[' | b'{' if !in_string => {
                counts.values += 1;
                counts.objects += usize::from(*byte == b'{');
            }
            _ => {}
        }
    }
    counts
}

impl JsonBody {
    /// A field. One that is null counts as absent.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name)
    }

    /// The fields that `T` knows.
    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> Result<T, ApiError> {
        parse_at(&self.0, "")
    }

    pub fn refuse(&self, fields: &[Unsupported]) -> Result<(), ApiError> {
        unsupported::refuse(&self.0, "", fields)
    }
}

/// Reads the part of a request that is at `path`. An error names the path to the value at fault.
pub(crate) fn parse_at<'a, T: Deserialize<'a>>(value: &'a Value, path: &str) -> Result<T, ApiError> {
    // Serde names Rust's types, which mean nothing to a client.
    const PLAIN: [(&str, &str); 8] = [
        ("expected f32", "expected a number"),
        ("expected i64", "expected an integer"),
        ("expected u64", "expected an integer from 0 up"),
        ("expected a nonzero usize", "expected an integer from 1 up"),
        ("expected usize", "expected an integer from 0 up"),
        ("expected u32", "expected a token id"),
        ("expected a map", "expected an object"),
        ("expected a sequence", "expected an array"),
    ];
    serde_path_to_error::deserialize(value).map_err(|error| {
        let problem =
            PLAIN.iter().fold(error.inner().to_string(), |text, (rust, plain)| text.replace(rust, plain));
        let inner = error.path().to_string();
        match (path, inner.as_str(), problem.strip_prefix("missing field `")) {
            ("", ".", Some(field)) => ApiError::missing(field.trim_end_matches('`')),
            ("", inner, _) => ApiError::invalid(inner, problem),
            (_, ".", _) => ApiError::invalid(path, problem),
            (_, inner, _) => ApiError::invalid(&format!("{path}.{inner}"), problem),
        }
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn punctuation_in_a_string_is_not_a_value() {
        assert_eq!(
            super::count_values(br#"{"a,": ["[,\",{\\", 2]}"#),
            super::JsonCounts { values: 3, objects: 1 }
        );
    }

    #[test]
    fn half_of_a_surrogate_pair_becomes_the_replacement_character() {
        let cases = [
            (r#""a\ud83c""#, "a\u{fffd}"),
            (r#""\udf50\ud83c\udf50\ud83c\n""#, "\u{fffd}🍐\u{fffd}\n"),
            (r#""\uD83C\uD83C\uDF50""#, "\u{fffd}🍐"),
            (r#""\\ud83c\u00e9""#, r"\ud83cé"),
        ];
        for (json, text) in cases {
            let mut bytes = json.as_bytes().to_vec();
            super::replace_lone_surrogates(&mut bytes);
            assert_eq!(serde_json::from_slice::<String>(&bytes).unwrap(), text);
        }
    }
}
