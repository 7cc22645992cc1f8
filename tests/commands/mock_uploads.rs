//! A stand-in for the Hub's side of an upload, on loopback. It takes the requests that huggingface_hub 2.9 sends
//! without Xet, and refuses what lacks their fields. Large files go to a store at another address.

use std::collections::BTreeMap;
use std::io::{BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex, MutexGuard};

use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value as Json, json};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::mock_hub::{COMMIT, hex, listen, read_request};

pub const TOKEN: &str = "hf_zzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzzz";
/// A larger file goes in parts of this size.
pub const PART_BYTES: usize = 1000;
const API: &str = "/api/models/me/set";

#[derive(Default)]
pub struct Uploads {
    /// `None` until the repository is made.
    pub is_private: Option<bool>,
    /// Makes every new repository public.
    pub ignores_visibility: bool,
    pub wants_xet: bool,
    pub files: BTreeMap<String, Vec<u8>>,
    pub commits: usize,
    /// The statuses with which the store answers the next requests for a part, by its number. 0 hangs up.
    pub faults: BTreeMap<usize, Vec<u16>>,
    /// Addresses that were signed in another epoch have expired.
    pub epoch: usize,
    /// How many bytes the store has accepted.
    pub received: usize,
    /// How many requests to the store carried a token.
    pub leaked_tokens: usize,
    pub parts: BTreeMap<(String, usize), Vec<u8>>,
    pub store: String,
    objects: BTreeMap<String, Vec<u8>>,
}

#[derive(Clone)]
pub struct MockUploads {
    pub url: String,
    state: Arc<Mutex<Uploads>>,
}

pub fn sha256(bytes: &[u8]) -> String {
    hex(&Sha256::digest(bytes))
}

fn is_large(name: &str) -> bool {
    name.ends_with(".gguf")
}

impl MockUploads {
    pub fn start() -> MockUploads {
        let mut hub = MockUploads { url: String::new(), state: Arc::default() };
        let [url, store] = [false, true].map(|is_store| {
            let hub = hub.clone();
            format!("http://{}", listen(move |stream| hub.serve(stream, is_store)))
        });
        hub.state().store = store;
        hub.url = url;
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, Uploads> {
        self.state.lock().unwrap()
    }

    fn serve(&self, mut stream: TcpStream, is_store: bool) {
        let mut reader = BufReader::new(&stream);
        let lines = read_request(&mut reader);
        let header = |name: &str| {
            lines
                .iter()
                .filter_map(|line| line.split_once(": "))
                .find(|(key, _)| key.eq_ignore_ascii_case(name))
        };
        let header = |name| header(name).map_or("", |(_, value)| value);
        let mut body = vec![0; header("content-length").parse().unwrap_or(0)];
        reader.read_exact(&mut body).unwrap();
        let [method, target, _] = lines[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{lines:?}") };

        let mut state = self.state();
        let etag = sha256(&body);
        let (status, answer) = if is_store {
            state.leaked_tokens += usize::from(lines.iter().any(|line| line.contains(TOKEN)));
            (state.store(method, target, body), Json::Null)
        } else if header("authorization") != format!("Bearer {TOKEN}") {
            (401, json!({ "error": format!("Invalid credentials in {}", header("authorization")) }))
        } else {
            state.hub(method, target, header("content-type"), &String::from_utf8(body).unwrap())
        };
        drop(state);
        if status != 0 {
            let answer = answer.to_string();
            let head = format!("HTTP/1.1 {status} -\r\nconnection: close\r\netag: \"{etag}\"\r\n");
            let _ = write!(stream, "{head}content-length: {}\r\n\r\n{answer}", answer.len());
        }
    }
}

impl Uploads {
    fn hub(&mut self, method: &str, target: &str, content_type: &str, body: &str) -> (u16, Json) {
        let request: Json = serde_json::from_str(body).unwrap_or_default();
        match (method, target.strip_prefix(API).unwrap_or(target), content_type, self.is_private) {
            ("POST", "/api/repos/create", "application/json", None) => {
                assert_eq!([&request["organization"], &request["name"]], ["me", "set"]);
                self.is_private = Some(request["visibility"] == "private" && !self.ignores_visibility);
                (200, json!({ "url": "me/set" }))
            }
            ("GET", "", _, Some(private)) => (200, json!({ "id": "me/set", "private": private })),
            ("POST", "/preupload/main", "application/json", Some(_)) => {
                let files = request["files"].as_array().unwrap().iter().map(|file| self.advice(file));
                (200, json!({ "files": files.collect::<Vec<_>>() }))
            }
            ("POST", "/me/set.git/info/lfs/objects/batch", "application/vnd.git-lfs+json", Some(_)) => {
                assert_eq!([&request["operation"], &request["hash_algo"]], ["upload", "sha256"]);
                let objects =
                    request["objects"].as_array().unwrap().iter().map(|object| self.actions(object));
                (200, json!({ "objects": objects.collect::<Vec<_>>() }))
            }
            ("POST", "/commit/main", "application/x-ndjson", Some(_)) => self.commit(body),
            _ => (404, json!({ "error": "Not found" })),
        }
    }

    fn advice(&self, file: &Json) -> Json {
        let name = file["path"].as_str().unwrap();
        let sample = BASE64_STANDARD.decode(file["sample"].as_str().unwrap()).unwrap();
        assert_eq!(sample.len() as u64, file["size"].as_u64().unwrap().min(512));
        let git_hash =
            |bytes: &[u8]| hex(&Sha1::digest([format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat()));
        let oid =
            self.files.get(name).map(|bytes| if is_large(name) { sha256(bytes) } else { git_hash(bytes) });
        let mode = match (is_large(name), self.wants_xet) {
            (false, _) => "regular",
            (true, false) => "lfs",
            (true, true) => "xet",
        };
        json!({ "path": name, "uploadMode": mode, "shouldIgnore": false, "oid": oid })
    }

    fn actions(&self, object: &Json) -> Json {
        let oid = object["oid"].as_str().unwrap();
        let size = object["size"].as_u64().unwrap() as usize;
        if self.objects.contains_key(oid) {
            return object.clone();
        }
        let signed = |step: &str| format!("{}/{oid}/{step}?signature={}", self.store, self.epoch);
        let mut upload = json!({ "href": signed("whole") });
        if size > PART_BYTES {
            upload =
                json!({ "href": signed("complete"), "header": { "chunk_size": PART_BYTES.to_string() } });
            for number in 1..=size.div_ceil(PART_BYTES) {
                upload["header"][number.to_string()] = signed(&number.to_string()).into();
            }
        }
        json!({ "oid": oid, "size": size, "actions": { "upload": upload, "verify": { "href": signed("verify") } } })
    }

    fn store(&mut self, method: &str, target: &str, body: Vec<u8>) -> u16 {
        let [_, oid, step, signature] = target.split(['/', '?']).collect::<Vec<_>>()[..] else { return 404 };
        if signature != format!("signature={}", self.epoch) {
            return 403;
        }
        let whole = match (method, step) {
            ("POST", "verify") => return if self.objects.contains_key(oid) { 200 } else { 404 },
            ("POST", "complete") => {
                let request: Json = serde_json::from_slice(&body).unwrap();
                let mut whole = Vec::new();
                for part in request["parts"].as_array().unwrap() {
                    match self.parts.get(&(oid.into(), part["partNumber"].as_u64().unwrap() as usize)) {
                        Some(bytes) if part["etag"] == format!("\"{}\"", sha256(bytes)) => {
                            whole.extend(bytes)
                        }
                        _ => return 400,
                    }
                }
                whole
            }
            ("PUT", "whole") => {
                self.received += body.len();
                body
            }
            ("PUT", number) => {
                let number = number.parse().unwrap();
                if let Some(status) = self.faults.get_mut(&number).and_then(Vec::pop) {
                    return status;
                }
                self.received += body.len();
                self.parts.insert((oid.into(), number), body);
                return 200;
            }
            _ => return 405,
        };
        if sha256(&whole) != oid {
            return 400;
        }
        self.objects.insert(oid.into(), whole);
        200
    }

    fn commit(&mut self, body: &str) -> (u16, Json) {
        let lines: Vec<Json> = body.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert!(lines[0]["key"] == "header" && lines[0]["value"]["summary"].is_string());
        for line in &lines[1..] {
            let value = &line["value"];
            let bytes = if line["key"] == "file" && value["encoding"] == "base64" {
                BASE64_STANDARD.decode(value["content"].as_str().unwrap()).unwrap()
            } else {
                assert_eq!([&line["key"], &value["algo"]], ["lfsFile", "sha256"]);
                self.objects[value["oid"].as_str().unwrap()].clone()
            };
            self.files.insert(value["path"].as_str().unwrap().into(), bytes);
        }
        self.commits += 1;
        (200, json!({ "commitUrl": "", "commitOid": COMMIT }))
    }
}
