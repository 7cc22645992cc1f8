//! The page at `/`: one document, with its script and its style inside.
//! Invariant: its policy lets the browser run only that script, and call only this server.

use std::sync::LazyLock;

use axum::extract::Request;
use axum::http::{HeaderValue, Method, header};
use axum::response::{Html, IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

use crate::error::ApiError;

pub(crate) const PATH: &str = "/";

const SCRIPT: &str =
    concat!(include_str!("markdown.js"), include_str!("figures.js"), include_str!("chat.js"));
const STYLE: &str = include_str!("style.css");

struct Page {
    html: String,
    policy: HeaderValue,
}

static PAGE: LazyLock<Page> = LazyLock::new(|| {
    // A browser hashes the text after it has turned CRLF, which a checkout may have, into LF.
    let [script, style] = [SCRIPT, STYLE].map(|text| text.replace("\r\n", "\n"));
    let [script_hash, style_hash] =
        [&script, &style].map(|text| BASE64_STANDARD.encode(Sha256::digest(text)));
    let policy = format!(
        "default-src 'none'; script-src 'sha256-{script_hash}'; style-src 'sha256-{style_hash}'; img-src data:; \
         connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
         require-trusted-types-for 'script'"
    );
    let html = include_str!("index.html").replace("/* style */", &style).replace("/* script */", &script);
    Page { html, policy: policy.parse().expect("the policy is ASCII") }
});

pub(crate) fn response() -> Response {
    let headers = [
        (header::CONTENT_SECURITY_POLICY, PAGE.policy.clone()),
        (header::CACHE_CONTROL, HeaderValue::from_static("no-cache")),
        // With no referrer at all, a browser would also hide the `Origin` of the page's own requests.
        (header::REFERRER_POLICY, HeaderValue::from_static("same-origin")),
    ];
    (headers, Html(PAGE.html.as_str())).into_response()
}

/// Whether a browser is opening the page.
pub(crate) fn is_wanted(request: &Request) -> bool {
    let accepts = request.headers().get(header::ACCEPT).and_then(|value| value.to_str().ok());
    request.method() == Method::GET
        && request.uri().path() == PATH
        && accepts.is_some_and(|kinds| kinds.contains("text/html"))
}

/// A browser cannot send the key before it has the page. So the page, which holds nothing of this server's, is the
/// body of the refusal.
pub(crate) fn asking_for_key(refusal: ApiError) -> Response {
    let refusal = refusal.into_response();
    let mut page = response();
    *page.status_mut() = refusal.status();
    if let Some(way) = refusal.headers().get(header::WWW_AUTHENTICATE) {
        page.headers_mut().insert(header::WWW_AUTHENTICATE, way.clone());
    }
    page
}
