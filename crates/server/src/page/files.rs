//! The page's files, which are inside the binary.
//! Invariant: their policy lets the browser run only them, make no element from markup, and call only this server.

use axum::extract::Request;
use axum::http::{Method, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get};

use crate::error::ApiError;
use crate::exchange;

const PATH: &str = "/";
const DOCUMENT: &str = include_str!("web/index.html");
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

/// Each file's path and text.
macro_rules! assets {
    ($($name:literal),* $(,)?) => {
        &[$((concat!("/page/", $name), include_str!(concat!("web/", $name)))),*]
    };
}

const ASSETS: &[(&str, &str)] = assets![
    "chat/actions.js",
    "chat/answer-view.js",
    "chat/answer.js",
    "chat/attachment-list.js",
    "chat/captions.js",
    "chat/composer.js",
    "chat/follow.js",
    "chat/log.js",
    "chat/model-choice.js",
    "chat/question-view.js",
    "chat/request.js",
    "chat/settings.js",
    "chat/versions.js",
    "chat/view.js",
    "data/archive.js",
    "data/attachments.js",
    "data/conversation.js",
    "data/conversations.js",
    "data/database.js",
    "data/drafts.js",
    "data/records.js",
    "lib/clipboard.js",
    "lib/dom.js",
    "lib/icons.js",
    "lib/signal.js",
    "lib/words.js",
    "library/pull.js",
    "library/view.js",
    "main.js",
    "markdown/highlight.js",
    "markdown/trees.js",
    "markdown/view.js",
    "server/api.js",
    "server/faults.js",
    "server/status.js",
    "shell/chat-list.js",
    "shell/drawer.js",
    "shell/header.js",
    "shell/notices.js",
    "shell/route.js",
    "shell/transfer.js",
    "shell/unlock.js",
    "style/base.css",
    "style/chat.css",
    "style/library.css",
    "style/markdown.css",
    "style/shell.css",
];

pub(crate) fn routes<S: Clone + Send + Sync + 'static>()
-> impl Iterator<Item = (&'static str, MethodRouter<S>)> {
    let files = ASSETS.iter().copied().chain([(PATH, DOCUMENT)]);
    files.map(|(path, text)| (path, get(async move || response(path, text))))
}

fn response(path: &str, text: &'static str) -> Response {
    if path != PATH {
        exchange::current().note_routine();
    }
    let media_type = match path.rsplit_once('.') {
        Some((_, "js")) => "text/javascript; charset=utf-8",
        Some((_, "css")) => "text/css; charset=utf-8",
        _ => "text/html; charset=utf-8",
    };
    let headers = [
        (header::CONTENT_TYPE, media_type),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::CACHE_CONTROL, "no-cache"),
        // With no referrer at all, a browser would also hide the `Origin` of the page's own requests.
        (header::REFERRER_POLICY, "same-origin"),
    ];
    (headers, text).into_response()
}

/// A browser cannot send a key for a script or a style sheet. They hold nothing of this server's, and need none.
pub(crate) fn is_asset(path: &str) -> bool {
    ASSETS.iter().any(|(asset, _)| *asset == path)
}

/// Whether a browser is opening the page.
pub(crate) fn is_wanted(request: &Request) -> bool {
    let accepts = request.headers().get(header::ACCEPT).and_then(|value| value.to_str().ok());
    request.method() == Method::GET
        && request.uri().path() == PATH
        && accepts.is_some_and(|kinds| kinds.contains("text/html"))
}

/// A browser cannot send the key before it has the page. So the page is the body of the refusal.
pub(crate) fn asking_for_key(refusal: ApiError) -> Response {
    let refusal = refusal.into_response();
    let mut page = response(PATH, DOCUMENT);
    *page.status_mut() = refusal.status();
    if let Some(way) = refusal.headers().get(header::WWW_AUTHENTICATE) {
        page.headers_mut().insert(header::WWW_AUTHENTICATE, way.clone());
    }
    page
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_file_that_another_names_is_served() {
        let named_in_document = DOCUMENT.split('"').filter(|word| word.starts_with("page/"));
        let mut named: Vec<String> = named_in_document.map(|path| format!("/{path}")).collect();
        for (path, text) in ASSETS {
            let (folder, _) = path.rsplit_once('/').unwrap();
            for line in text.lines().filter(|line| line.starts_with("import ")) {
                let relative = line.split('"').nth(1).unwrap();
                named.push(match relative.strip_prefix("..") {
                    Some(rest) => format!("/page{rest}"),
                    None => format!("{folder}{}", &relative[1..]),
                });
            }
        }
        named.sort();
        named.dedup();
        assert_eq!(named, ASSETS.iter().map(|(path, _)| *path).collect::<Vec<_>>());
    }
}
