//! A request's images, from data URLs or from the hosts that the server may fetch from.
//! Invariant: no request makes the server read a file.

mod fetch;

use axum::http::StatusCode;
use base64::Engine as _;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use hf2q_engine::images::{Image, ImageError, MAX_BYTES, MAX_IMAGES, PromptImageError, image_mark};

pub(crate) use self::fetch::Fetcher;
pub use self::fetch::ImageHost;
use crate::blocking::blocking;
use crate::budget::Shortage;
use crate::error::ApiError;
use crate::exchange;

/// As much as the request itself could have held.
const MAX_FETCHED: usize = crate::body::MAX_BYTES;
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

pub(crate) enum ImageSource {
    Base64(String),
    Url(String),
}

/// The images that a request names, each with the path to it.
#[derive(Default)]
pub(crate) struct RequestImages(Vec<(String, ImageSource)>);

impl RequestImages {
    /// Gives the mark that stands for the image in a message's text.
    pub fn add(&mut self, path: String, source: ImageSource) -> Result<String, ApiError> {
        if self.0.len() == MAX_IMAGES {
            return Err(ApiError::image(&path, PromptImageError::TooMany));
        }
        self.0.push((path, source));
        Ok(image_mark(self.0.len() - 1))
    }

    pub fn first_path(&self) -> Option<&str> {
        self.0.first().map(|(path, _)| path.as_str())
    }

    /// Fetches what must be fetched, and checks each header.
    pub async fn open(self, fetcher: &Fetcher) -> Result<Vec<Image>, ApiError> {
        let mut images = Vec::new();
        let mut fetched = 0;
        for (path, source) in self.0 {
            let bytes = match source.inlined().map_err(|problem| ApiError::image(&path, problem))? {
                ImageSource::Base64(text) => blocking(move || Ok(decode(text))).await?,
                ImageSource::Url(url) => {
                    let bytes = fetch(fetcher, url).await?;
                    fetched += bytes.as_ref().map_or(0, Vec::len);
                    bytes
                }
            };
            if fetched > MAX_FETCHED {
                let message = format!("the request's images have over {} MiB. Send fewer", MAX_FETCHED >> 20);
                return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message));
            }
            let check = move || bytes.and_then(|bytes| Image::new(bytes).map_err(|error| error.to_string()));
            images.push(blocking(move || check().map_err(|problem| ApiError::image(&path, problem))).await?);
        }
        Ok(images)
    }
}

/// The inner error says what is wrong with the image.
async fn fetch(fetcher: &Fetcher, url: String) -> Result<Result<Vec<u8>, String>, ApiError> {
    let exchange = exchange::current();
    let mut hold = exchange.new_hold();
    let most = MAX_BYTES.min(hold.most() / 2);
    hold.resize(most).await.map_err(ApiError::no_room_for_request)?;
    let fetched = fetcher.get(url, most).await;
    let size = fetched.as_ref().map_or(0, Vec::len);
    if size > most && most < MAX_BYTES {
        return Err(ApiError::no_room_for_request(Shortage::TooLarge { needed: size, most }));
    }
    hold.release(most.saturating_sub(size));
    exchange.keep(hold);
    Ok(fetched)
}

impl ImageSource {
    /// A data URL becomes its data. Any URL that is left can be fetched.
    fn inlined(self) -> Result<Self, &'static str> {
        let Self::Url(mut url) = self else { return Ok(self) };
        let (scheme, rest) = url.trim_start().split_once(':').unwrap_or_default();
        if ["http", "https"].iter().any(|known| scheme.eq_ignore_ascii_case(known)) {
            return Ok(Self::Url(url));
        } else if !scheme.eq_ignore_ascii_case("data") {
            return Err("the server reads no files. Send the image itself, as `data:image/png;base64,…`");
        }
        let data =
            rest.split_once(',').filter(|(kind, _)| kind.to_ascii_lowercase().trim_end().ends_with("base64"));
        let (_, data) = data.ok_or("its data URL is not in base64. Send it as `data:image/png;base64,…`")?;
        url.drain(..url.len() - data.len());
        Ok(Self::Base64(url))
    }
}

/// Takes either alphabet, with or without line breaks and padding.
fn decode(text: String) -> Result<Vec<u8>, String> {
    let mut digits = text.into_bytes();
    digits.retain_mut(|digit| {
        *digit = match *digit {
            b'-' => b'+',
            b'_' => b'/',
            other => other,
        };
        !digit.is_ascii_whitespace()
    });
    if digits.len() / 4 > MAX_BYTES.div_ceil(3) {
        return Err(ImageError::TooManyBytes.to_string());
    }
    BASE64
        .decode(digits)
        .map_err(|error| format!("its data is not base64 ({error}). Encode the file's bytes again"))
}
