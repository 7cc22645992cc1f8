//! One request of an upload, with its retries.
//!
//! Invariant: no redirect is followed, and no message holds the token or an address's signature.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use hf2q_formats::Error as FileError;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use ureq::http::{Method, Request, Response};
use ureq::{Body, SendBody};

use crate::http::{HubClient, Setback, asked_wait, header};
use crate::{Error, Result};

pub const JSON: &str = "application/json";
pub const LFS_JSON: &str = "application/vnd.git-lfs+json";
const MAX_ANSWER_BYTES: u64 = 64 << 20;
const MAX_MESSAGE_CHARACTERS: usize = 400;

pub struct Answer {
    url: String,
    pub status: u16,
    pub etag: Option<String>,
    body: Vec<u8>,
    /// What the server says is wrong.
    pub message: String,
}

impl Answer {
    pub fn accepted(self) -> Result<Answer> {
        if (200..300).contains(&self.status) {
            return Ok(self);
        }
        let Answer { url, status, message, .. } = self;
        Err(Error::UploadRefused { url: Error::shown_address(&url), status, message })
    }

    pub fn json<T: DeserializeOwned>(self) -> Result<T> {
        let Answer { url, body, .. } = self.accepted()?;
        // The parser's message could quote a signed address.
        serde_json::from_slice(&body).map_err(|_| Error::upload(&url, "the answer is not what the Hub gives"))
    }
}

#[derive(Clone, Copy)]
pub struct UploadClient<'a>(pub &'a HubClient);

impl UploadClient<'_> {
    pub fn get(self, url: &str) -> Result<Answer> {
        self.retried(url, || self.0.send_once(Request::builder().method(Method::GET), url, true, ()))
    }

    pub fn post(self, url: &str, content_type: &str, body: &str) -> Result<Answer> {
        let accepted = if content_type == LFS_JSON { LFS_JSON } else { JSON };
        let request = || {
            Request::builder()
                .method(Method::POST)
                .header("content-type", content_type)
                .header("accept", accepted)
        };
        self.retried(url, || self.0.send_once(request(), url, true, body))
    }

    /// Sends part of a file to a signed address, which needs no token. `count` is told of bytes as they go, and of
    /// those that must go again as a negative number.
    pub fn put(self, url: &str, path: &Path, range: Range<u64>, count: &dyn Fn(i64)) -> Result<Answer> {
        let length = range.end - range.start;
        let sent = std::cell::Cell::new(0);
        let answer = self.retried(url, || {
            count(-sent.take());
            let unreadable = |error| Error::from(FileError::reading(path)(error));
            let mut file = File::open(path).map_err(unreadable)?;
            file.seek(SeekFrom::Start(range.start)).map_err(unreadable)?;
            let tell = |bytes| {
                sent.set(sent.get() + bytes);
                count(bytes);
            };
            let mut reader = Counted { file: file.take(length), tell: &tell };
            let request = Request::builder().method(Method::PUT).header("content-length", length);
            self.0.send_once(request, url, false, SendBody::from_reader(&mut reader))
        });
        answer?.accepted()
    }

    fn retried(self, url: &str, send: impl Fn() -> Result<Response<Body>, Setback>) -> Result<Answer> {
        let answer = self.0.retries().run(url, |_| {
            let mut response = send()?;
            let status = response.status();
            if matches!(status.as_u16(), 408 | 429 | 500..) {
                let cause = format!("the server answered {status}");
                return Err(Setback::Passing { cause, asked: asked_wait(response.headers()) });
            }
            let body = response.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec();
            let body = body.map_err(Setback::passing)?;
            let said = serde_json::from_slice::<Json>(&body).unwrap_or_default();
            let said = said["error"].as_str().or(header(response.headers(), "x-error-message"));
            let message = self.printable(said.or(status.canonical_reason()).unwrap_or_default());
            let etag = header(response.headers(), "etag").map(str::to_owned);
            Ok(Answer { url: url.to_owned(), status: status.as_u16(), etag, body, message })
        });
        answer.map_err(|error| match error {
            Error::Network { url, cause } => Error::Upload { url, cause },
            other => other,
        })
    }

    /// A server's words, fit for a terminal and a log.
    pub fn printable(self, said: &str) -> String {
        let said = self.0.without_token(said).replace(char::is_control, " ");
        said.chars().take(MAX_MESSAGE_CHARACTERS).collect()
    }
}

struct Counted<'a> {
    file: io::Take<File>,
    tell: &'a dyn Fn(i64),
}

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        if count == 0 && self.file.limit() > 0 && !buffer.is_empty() {
            return Err(io::Error::other("the file has become shorter"));
        }
        (self.tell)(count as i64);
        Ok(count)
    }
}
