//! A request's JSON object, read within limits of size and time, whatever its `Content-Type`.

use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::Value;

use crate::error::ApiError;
use crate::unsupported::{self, Unsupported};

pub(crate) const MAX_BYTES: usize = 64 << 20;
/// What is not an image: about four million tokens.
const MAX_TEXT_BYTES: usize = 16 << 20;
/// Many clients read no answer until they have sent everything, so this much is read and dropped.
const MAX_DISCARDED: usize = 4 * MAX_BYTES;
/// A parsed value takes dozens of times the two bytes that can spell it.
const MAX_VALUES: usize = 2_000_000;
const MAX_TIME: Duration = Duration::from_secs(60);

/// Some languages write every number with a point.
const INTEGERS: [&str; 9] = [
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
    "n_predict",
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
        let mut bytes = tokio::time::timeout(MAX_TIME, read(request.into_body())).await.map_err(|_| {
            let message = format!("the request's body took over {} seconds to arrive", MAX_TIME.as_secs());
            ApiError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message)
        })??;
        let malformed = |message: String| ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", message);
        replace_lone_surrogates(&mut bytes);
        match serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes)) {
            Ok(body) if bytes.len() > MAX_TEXT_BYTES && bytes.len() > MAX_TEXT_BYTES + image_bytes(&body) => {
                Err(too_large())
            }
            Ok(Value::Object(mut fields)) => {
                fields.retain(|_, value| !value.is_null());
                for name in INTEGERS {
                    fields.entry(name).and_modify(make_whole);
                }
                Ok(Self(fields.into()))
            }
            Ok(_) => Err(malformed("the request's body must be a JSON object".to_owned())),
            Err(error) => Err(malformed(format!("the request's body is not valid JSON: {error}"))),
        }
    }
}

async fn read(body: Body) -> Result<Vec<u8>, ApiError> {
    let mut parts = body.into_data_stream();
    let mut bytes = Vec::new();
    let mut size = 0;
    while size <= MAX_DISCARDED
        && let Some(part) = parts.next().await
    {
        let broken = |error| {
            ApiError::new(StatusCode::BAD_REQUEST, "invalid_body", format!("cannot read the body: {error}"))
        };
        let part = part.map_err(broken)?;
        size += part.len();
        if size <= MAX_BYTES {
            bytes.extend_from_slice(&part);
        }
    }
    let may_have_images = || bytes.windows(5).any(|word| word == b"image");
    if size > MAX_BYTES || count_values(&bytes) > MAX_VALUES || size > MAX_TEXT_BYTES && !may_have_images() {
        return Err(too_large());
    }
    Ok(bytes)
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

fn too_large() -> ApiError {
    let [text, all] = [MAX_TEXT_BYTES >> 20, MAX_BYTES >> 20];
    let message = format!(
        "the request's body is over {text} MiB, {all} MiB with images, or {MAX_VALUES} values. Send less"
    );
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
}

/// The length of the strings that hold images, in any of the protocols.
fn image_bytes(value: &Value) -> usize {
    match (value, value["type"].as_str()) {
        (_, Some("image_url" | "input_image" | "image")) => {
            let places = [&value["image_url"], &value["image_url"]["url"], &value["source"]["data"]];
            places.into_iter().filter_map(Value::as_str).map(str::len).sum()
        }
        (Value::Array(items), _) => items.iter().map(image_bytes).sum(),
        (Value::Object(fields), _) => fields.values().map(image_bytes).sum(),
        _ => 0,
    }
}

/// Every value inside another follows a comma or an opening bracket that is outside a string.
fn count_values(json: &[u8]) -> usize {
    let mut count = 0;
    let mut in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => in_string = !in_string,
            b'\\' => _ = bytes.next(),
            b',' | b'[' | b'{' if !in_string => count += 1,
            _ => {}
        }
    }
    count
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
        assert_eq!(super::count_values(br#"{"a,": ["[,\",{\\", 2]}"#), 3);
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
