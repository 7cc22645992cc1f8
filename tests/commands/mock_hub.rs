//! A stand-in for the Hub on loopback, with one repository, and faults on demand.
//!
//! Like the real one, it names small files by Git's hash, and redirects large ones to another address.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};

use serde_json::json;
use sha1::Sha1;
use sha2::{Digest, Sha256};

pub const REPO: &str = "org/tiny";
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Closes the connection halfway through the body.
    Cut,
    /// Answers 200 with the whole file, whatever range was asked for.
    IgnoreRange,
    FlipByte,
    Busy,
}

#[derive(Default)]
pub struct State {
    pub files: BTreeMap<String, Vec<u8>>,
    /// The faults of a file's next downloads, one each.
    pub faults: BTreeMap<&'static str, Vec<Fault>>,
    /// Makes the repository gated.
    pub token: Option<&'static str>,
    /// Hangs up on every request.
    pub down: bool,
    pub requests: usize,
    /// Each download's file, and the byte that it asked to start at.
    pub downloads: Vec<(String, usize)>,
}

pub struct MockHub {
    pub url: String,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    /// Serves the files of `folder`.
    pub fn start(folder: &Path) -> MockHub {
        let name = |path: &Path| path.file_name().unwrap().to_string_lossy().into_owned();
        let files =
            crate::files(folder).iter().map(|path| (name(path), std::fs::read(path).unwrap())).collect();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let shared = Arc::clone(&state);
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| serve(&stream, &shared)));
        MockHub { url, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Where each download of this file started.
    pub fn starts(&self, file: &str) -> Vec<usize> {
        self.state().downloads.iter().filter(|(name, _)| name == file).map(|(_, start)| *start).collect()
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) {
    let lines: Vec<_> =
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let mut state = state.lock().unwrap();
    state.requests += 1;
    if let (Some(first), false) = (lines.first(), state.down) {
        let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name));
        let start = header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());
        let (method, path) = (first.split(' ').next().unwrap(), first.split(' ').nth(1).unwrap());
        let _ = stream.write_all(&state.answer(method, path, start, header("authorization: Bearer ")));
    }
}

fn response(status: u16, headers: &str, length: usize, body: &[u8]) -> Vec<u8> {
    [
        format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {length}\r\n{headers}\r\n")
            .as_bytes(),
        body,
    ]
    .concat()
}

fn refusal(status: u16, code: &str) -> Vec<u8> {
    response(status, &format!("x-error-code: {code}\r\n"), 0, &[])
}

pub fn hex(hash: &[u8]) -> String {
    hash.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl State {
    fn answer(&mut self, method: &str, path: &str, start: usize, token: Option<&str>) -> Vec<u8> {
        if let Some(revision) = path.strip_prefix(&format!("/api/models/{REPO}/revision/")) {
            if !["main", "refs%2Fpr%2F1"].contains(&revision) {
                return refusal(404, "RevisionNotFound");
            }
            let siblings: Vec<_> = self.files.keys().map(|name| json!({ "rfilename": name })).collect();
            let listing = json!({ "sha": COMMIT, "siblings": siblings }).to_string();
            return response(200, "", listing.len(), listing.as_bytes());
        }
        if let Some(name) = path.strip_prefix("/store/") {
            return self.download(name, start);
        }
        let Some(name) = path.strip_prefix(&format!("/{REPO}/resolve/{COMMIT}/")) else {
            return refusal(401, "");
        };
        let Some(bytes) = self.files.get(name) else { return refusal(404, "EntryNotFound") };
        let size = bytes.len();
        if self.token.is_some_and(|wanted| token != Some(wanted)) {
            refusal(401, "GatedRepo")
        } else if name.ends_with(".safetensors") || name.ends_with(".gguf") {
            let hash = hex(&Sha256::digest(bytes));
            response(
                302,
                &format!("location: /store/{name}\r\nx-linked-etag: \"{hash}\"\r\nx-linked-size: {size}\r\n"),
                0,
                &[],
            )
        } else if method == "HEAD" {
            let hash = hex(&Sha1::digest([format!("blob {size}\0").as_bytes(), bytes].concat()));
            response(200, &format!("etag: W/\"{hash}\"\r\n"), size, &[])
        } else {
            self.download(name, start)
        }
    }

    fn download(&mut self, name: &str, start: usize) -> Vec<u8> {
        self.downloads.push((name.into(), start));
        let fault =
            self.faults.get_mut(name).filter(|faults| !faults.is_empty()).map(|faults| faults.remove(0));
        let start = if fault == Some(Fault::IgnoreRange) { 0 } else { start };
        let (size, mut body) = (self.files[name].len(), self.files[name][start..].to_vec());
        match fault {
            Some(Fault::Busy) => return refusal(503, ""),
            Some(Fault::Cut) => body.truncate(body.len() / 2),
            Some(Fault::FlipByte) => body[10] ^= 1,
            Some(Fault::IgnoreRange) | None => {}
        }
        match start {
            0 => response(200, "", size, &body),
            _ => response(
                206,
                &format!("content-range: bytes {start}-{}/{size}\r\n", size - 1),
                size - start,
                &body,
            ),
        }
    }
}
