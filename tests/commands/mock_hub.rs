//! A stand-in for the Hub on loopback, with faults on demand.
//!
//! Like the real one, it names small files by Git's hash, and redirects large ones to a store at another address.

use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use serde_json::json;
use sha1::Sha1;
use sha2::{Digest, Sha256};

pub const REPO: &str = "org/tiny";
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// Spares one download.
    None,
    /// Closes the connection halfway through the body.
    Cut,
    /// Falls silent halfway through the body.
    Stall,
    /// Changes this byte of the file. Requests for other bytes pass it by.
    Flip(usize),
    FlipAndCut(usize),
    /// Answers with this status and these headers.
    Refuse(u16, &'static str),
}

#[derive(Default)]
pub struct State {
    /// The files of [`REPO`]. Those of another repository are named `OWNER/NAME:FILE`.
    pub files: BTreeMap<String, Vec<u8>>,
    /// The faults of a file's next downloads, one each.
    pub faults: BTreeMap<&'static str, Vec<Fault>>,
    /// Falls silent on reaching this byte of a file.
    pub silent_from: BTreeMap<&'static str, usize>,
    /// Answers 200 with the whole file, whatever range was asked for.
    pub ignores_ranges: bool,
    /// Makes the repository gated.
    pub token: Option<&'static str>,
    /// Answers 401 to any request with this token.
    pub expired_token: Option<&'static str>,
    /// The current commit, if it is not [`COMMIT`].
    pub commit: Option<&'static str>,
    /// Hangs up on every request.
    pub down: bool,
    pub requests: usize,
    /// How many requests to the store carried a token.
    pub leaked_tokens: usize,
    /// The bytes that each download has sent.
    pub sent: Vec<(String, Range<usize>)>,
    connections: usize,
    store: String,
    /// Hashing is slow in a test build.
    hashes: HashMap<Vec<u8>, String>,
}

#[derive(Clone)]
pub struct MockHub {
    pub url: String,
    state: Arc<Mutex<State>>,
}

/// Calls `serve` on a thread for each connection to a new port of loopback, and gives `HOST:PORT`.
pub fn listen(serve: impl Fn(TcpStream) + Clone + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for (stream, serve) in listener.incoming().flatten().zip(std::iter::repeat(serve)) {
            std::thread::spawn(move || serve(stream));
        }
    });
    address
}

/// The lines of a request, up to its body.
pub fn read_request(stream: impl BufRead) -> Vec<String> {
    stream.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect()
}

impl MockHub {
    /// Serves the files of `folder`.
    pub fn start(folder: &Path) -> MockHub {
        let mut hub = MockHub { url: String::new(), state: Arc::default() };
        hub.add_folder("", folder);
        let [url, store] = [hub.clone(), hub.clone()].map(|hub| listen(move |stream| hub.serve(stream)));
        hub.state().store = format!("http://{store}");
        hub.url = format!("http://{url}");
        hub
    }

    pub fn add_folder(&self, prefix: &str, folder: &Path) {
        for path in crate::files(folder) {
            let name = format!("{prefix}{}", path.strip_prefix(folder).unwrap().display());
            self.state().files.insert(name, std::fs::read(path).unwrap());
        }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn size(&self, file: &str) -> usize {
        self.state().files[file].len()
    }

    /// How many bytes of this file have been sent.
    pub fn sent(&self, file: &str) -> usize {
        self.state().sent.iter().filter(|(name, _)| name == file).map(|(_, range)| range.len()).sum()
    }

    pub fn wait_until_idle(&self) {
        eventually(|| self.state().connections == 0);
    }

    /// Answers the requests of one connection.
    pub fn serve(&self, stream: impl Read + Write) {
        self.state().connections += 1;
        self.answer_all(BufReader::new(stream));
        self.state().connections -= 1;
    }

    fn answer_all(&self, mut stream: BufReader<impl Read + Write>) {
        loop {
            let lines = read_request(&mut stream);
            let Some(first) = lines.first() else { return };
            let header = |name: &str| lines.iter().find_map(|line| line.strip_prefix(name));
            let method = first.split(' ').next().unwrap();
            let path = first.split(' ').nth(1).unwrap();
            let range = header("range: bytes=");
            let token = header("authorization: Bearer ");
            let (bytes, then) = self.state().answer(method, path, range, token);
            if stream.get_mut().write_all(&bytes).is_err() || then == Then::Close {
                return;
            }
        }
    }
}

/// Waits for something that another process is about to do.
pub fn eventually(mut has_happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !has_happened() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[derive(PartialEq)]
enum Then {
    /// After a body that is cut short, this is silence.
    Listen,
    Close,
}

type Answer = (Vec<u8>, Then);

fn response(status: u16, headers: &str, length: usize, body: &[u8]) -> Answer {
    let head = format!("HTTP/1.1 {status} -\r\ncontent-length: {length}\r\n{headers}\r\n");
    ([head.as_bytes(), body].concat(), Then::Listen)
}

fn refusal(status: u16, code: &str) -> Answer {
    response(status, &format!("x-error-code: {code}\r\n"), 0, &[])
}

pub fn hex(hash: &[u8]) -> String {
    hash.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl State {
    fn answer(&mut self, method: &str, path: &str, range: Option<&str>, token: Option<&str>) -> Answer {
        self.requests += 1;
        let prefix = |repo: &str| if repo == REPO { String::new() } else { format!("{repo}:") };
        if self.down {
            return (Vec::new(), Then::Close);
        } else if token.is_some() && token == self.expired_token {
            return refusal(401, "");
        } else if let Some(name) = path.strip_prefix("/store/") {
            self.leaked_tokens += usize::from(token.is_some());
            return self.download(name, range);
        } else if let Some((repo, revision)) =
            path.strip_prefix("/api/models/").and_then(|rest| rest.split_once("/revision/"))
        {
            return self.listing(&prefix(repo), revision);
        }
        let Some((repo, name)) =
            path[1..].split_once(&format!("/resolve/{}/", self.commit.unwrap_or(COMMIT)))
        else {
            return refusal(401, "");
        };
        let name = prefix(repo) + name;
        let Some(bytes) = self.files.get(&name) else { return refusal(404, "EntryNotFound") };
        let size = bytes.len();
        if self.token.is_some_and(|wanted| token != Some(wanted)) {
            refusal(401, "GatedRepo")
        } else if [".safetensors", ".gguf", ".bin"].iter().any(|ending| name.ends_with(ending)) {
            let hash = self.hashes.entry(bytes.clone()).or_insert_with(|| hex(&Sha256::digest(bytes)));
            let location = format!("location: {}/store/{name}", self.store);
            response(
                302,
                &format!("{location}\r\nx-linked-etag: \"{hash}\"\r\nx-linked-size: {size}\r\n"),
                0,
                &[],
            )
        } else if method == "HEAD" {
            let hash = hex(&Sha1::digest([format!("blob {size}\0").as_bytes(), bytes].concat()));
            response(200, &format!("etag: W/\"{hash}\"\r\n"), size, &[])
        } else {
            self.download(&name, range)
        }
    }

    fn listing(&self, prefix: &str, revision: &str) -> Answer {
        let names =
            self.files.keys().filter_map(|name| name.strip_prefix(prefix)).filter(|name| !name.contains(':'));
        let siblings: Vec<_> = names.map(|name| json!({ "rfilename": name })).collect();
        if siblings.is_empty() {
            return refusal(401, "");
        } else if !["main", "refs%2Fpr%2F1", COMMIT].contains(&revision) {
            return refusal(404, "RevisionNotFound");
        }
        let listing = json!({ "sha": self.commit.unwrap_or(COMMIT), "siblings": siblings }).to_string();
        response(200, "", listing.len(), listing.as_bytes())
    }

    fn download(&mut self, name: &str, asked: Option<&str>) -> Answer {
        let size = self.files[name].len();
        let asked = if self.ignores_ranges { None } else { asked };
        let asked = asked.map(|range| range.split_once('-').unwrap());
        let range =
            asked.map_or(0..size, |(first, last)| first.parse().unwrap()..last.parse::<usize>().unwrap() + 1);
        let applies = |fault: &Fault| if let Fault::Flip(byte) = fault { range.contains(byte) } else { true };
        let faults = self.faults.get_mut(name).filter(|faults| faults.first().is_some_and(applies));
        let fault = faults.map_or(Fault::None, |faults| faults.remove(0));

        let silence = self.silent_from.get(name).map_or(size, |byte| *byte).clamp(range.start, range.end);
        let mut body = self.files[name][range.start..silence].to_vec();
        if let Fault::Refuse(status, headers) = fault {
            return response(status, headers, 0, &[]);
        }
        if let Fault::Flip(byte) | Fault::FlipAndCut(byte) = fault {
            body[byte - range.start] ^= 0x40;
        }
        let closes = matches!(fault, Fault::Cut | Fault::FlipAndCut(_));
        if closes || fault == Fault::Stall {
            body.truncate(body.len() / 2);
        }
        self.sent.push((name.into(), range.start..range.start + body.len()));
        let (bytes, _) = match asked {
            Some((first, last)) => {
                response(206, &format!("content-range: bytes {first}-{last}/{size}\r\n"), range.len(), &body)
            }
            None => response(200, "", size, &body),
        };
        (bytes, if closes { Then::Close } else { Then::Listen })
    }
}
