//! A request's JSON object, read within limits of size and time, whatever its `Content-Type`.

use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::Value;

use crate::error::ApiError;

pub(crate) const MAX_BYTES: usize = 64 << 20;
/// What is not an image: about four million tokens.
const MAX_TEXT_BYTES: usize = 16 << 20;
/// Many clients read no answer until they have sent everything, so this much is read and dropped.
const MAX_DISCARDED: usize = 4 * MAX_BYTES;
/// A parsed value takes dozens of times the two bytes that can spell it.
const MAX_VALUES: usize = 2_000_000;
const MAX_TIME: Duration = Duration::from_secs(60);

pub(crate) struct JsonBody(Value);

impl<S: Sync> FromRequest<S> for JsonBody {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        let bytes = tokio::time::timeout(MAX_TIME, read(request.into_body())).await.map_err(|_| {
            let message = format!("the request's body took over {} seconds to arrive", MAX_TIME.as_secs());
            ApiError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message)
        })??;
        let malformed = |message: String| ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", message);
        match serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes)) {
            Ok(body) if bytes.len() > MAX_TEXT_BYTES && bytes.len() > MAX_TEXT_BYTES + image_bytes(&body) => {
                Err(too_large())
            }
            Ok(Value::Object(mut fields)) => {
                fields.retain(|_, value| !value.is_null());
                Ok(Self(fields.into()))
            }
            Ok(_) => Err(malformed("the request's body must be a JSON object".to_owned())),
            Err(error) => Err(malformed(format!("the request's body is not valid JSON: {error}"))),
        }
    }
}

async fn read(body: Body) -> Result<Vec<u8>, ApiError> {
    let (mut parts, mut bytes, mut size) = (body.into_data_stream(), Vec::new(), 0);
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
    let (mut count, mut in_string, mut bytes) = (0, false, json.iter());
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

    /// The fields that `T` knows. An error names the path to the value at fault.
    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> Result<T, ApiError> {
        serde_path_to_error::deserialize(&self.0).map_err(|error| {
            // Serde names Rust's types, which mean nothing to a client.
            let plain = [
                ("expected f32", "expected a number"),
                ("expected i64", "expected an integer"),
                ("expected u64", "expected an integer from 0 up"),
                ("expected a nonzero usize", "expected an integer from 1 up"),
                ("expected usize", "expected an integer from 0 up"),
                ("expected u32", "expected a token id"),
                ("expected a map", "expected an object"),
                ("expected a sequence", "expected an array"),
            ];
            let problem =
                plain.iter().fold(error.inner().to_string(), |text, (rust, plain)| text.replace(rust, plain));
            let path = error.path().to_string();
            match problem.strip_prefix("missing field `").filter(|_| path == ".") {
                Some(field) => ApiError::missing(field.trim_end_matches('`')),
                None => ApiError::invalid(&path, problem),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn punctuation_in_a_string_is_not_a_value() {
        assert_eq!(super::count_values(br#"{"a,": ["[,\",{\\", 2]}"#), 3);
    }
}
