//! One file on the Hub: its size and hash, and any range of its bytes.

use std::io::Read;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use sha1::Sha1;
use sha2::{Digest, Sha256};
use ureq::Body;
use ureq::http::{HeaderMap, Method, Response};

use super::locked;
use crate::http::{CONNECTIONS, HubClient, Setback, header};
use crate::name::is_hex;
use crate::{Error, RepoName, Result};

const BUFFER_BYTES: usize = 256 << 10;
const LEAST_CHUNK_BYTES: u64 = 256 << 10;
/// From a server that ignores ranges, this much is read and dropped to reach one.
const MOST_SKIPPED_BYTES: u64 = 16 << 20;
/// The largest files on the Hub have about 500 GB.
const MAX_FILE_BYTES: u64 = 1 << 42;

pub struct RemoteFile {
    client: Arc<HubClient>,
    repo: RepoName,
    /// Within the folder of the repository that is being read.
    pub name: String,
    /// How many folders it lies below the top of the repository.
    pub depth: usize,
    url: String,
    pub size: u64,
    /// Git's SHA-1 of a small file, or the SHA-256 of a large one. A mirror may give anything.
    etag: String,
    /// Where the Hub last redirected to. It limits the requests that it gets, and its store does not.
    store: Mutex<Option<String>>,
}

/// Some bytes, as they arrive. There are none at the start of each try.
pub struct Arrival<'a> {
    pub offset: u64,
    pub bytes: &'a [u8],
    /// Whether the server kept to the range. If not, the rest of the file follows it.
    pub is_ranged: bool,
}

/// The hash of a file, as the Hub takes it.
pub enum Checksum {
    Git(Sha1),
    Large(Sha256),
    Unknown,
}

impl Checksum {
    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Checksum::Git(hash) => hash.update(bytes),
            Checksum::Large(hash) => hash.update(bytes),
            Checksum::Unknown => {}
        }
    }
}

impl RemoteFile {
    /// `prefix` is the folder in the repository, with its last slash, or nothing.
    pub fn identify(
        client: &Arc<HubClient>,
        repo: &RepoName,
        commit: &str,
        prefix: &str,
        name: &str,
    ) -> Result<RemoteFile> {
        let path = format!("{prefix}{name}");
        let mut remote = RemoteFile {
            client: Arc::clone(client),
            repo: repo.clone(),
            name: name.into(),
            depth: path.matches('/').count(),
            url: client.url(repo, commit, &path),
            size: 0,
            etag: String::new(),
            store: Mutex::new(None),
        };
        (remote.etag, remote.size) = client.retries().run(&remote.url, |_| remote.ask_identity())?;
        Ok(remote)
    }

    fn ask_identity(&self) -> Result<(String, u64), Setback> {
        // The Hub names a large file's hash as it redirects. The store behind it has tags of its own.
        let mut linked = [None, None];
        let is_enough = |headers: &HeaderMap| {
            for (field, name) in linked.iter_mut().zip(["x-linked-etag", "x-linked-size"]) {
                *field = field.take().or_else(|| header(headers, name).map(str::to_owned));
            }
            linked.iter().all(Option::is_some)
        };
        let (last, _) = self.client.follow(Method::HEAD, &self.url, None, is_enough)?;
        self.check(&last)?;
        let field = |index: usize, plain| linked[index].as_deref().or_else(|| header(last.headers(), plain));
        let etag = field(0, "etag").map(|etag| etag.trim_start_matches("W/").trim_matches('"').to_owned());
        let size = field(1, "content-length").and_then(|size| size.parse().ok());
        match (etag, size) {
            (Some(etag), Some(size @ ..=MAX_FILE_BYTES)) => Ok((etag, size)),
            _ => Err(Error::network(&self.url, "the answer gives no ETag, or no size below 4 TiB").into()),
        }
    }

    /// Its name in the cache's `blobs`.
    pub fn blob_name(&self) -> String {
        match self.checksum() {
            // A tag that is no hash may mean nothing beyond its own address.
            Checksum::Unknown => hex::encode(&Sha256::digest(format!("{} {}", self.url, self.etag))[..16]),
            _ => self.etag.clone(),
        }
    }

    /// How much one request asks for, so that even a smallish file is spread over the connections.
    pub fn chunk_bytes(&self, most: u64) -> u64 {
        (self.size / CONNECTIONS as u64).next_power_of_two().clamp(LEAST_CHUNK_BYTES, most)
    }

    pub fn checksum(&self) -> Checksum {
        match &self.etag {
            etag if is_hex(etag, 64) => Checksum::Large(Sha256::new()),
            etag if is_hex(etag, 40) => Checksum::Git(Sha1::new_with_prefix(format!("blob {}\0", self.size))),
            _ => Checksum::Unknown,
        }
    }

    pub fn matches(&self, whole: Checksum) -> bool {
        match whole {
            Checksum::Git(hash) => hex::encode(hash.finalize()).eq_ignore_ascii_case(&self.etag),
            Checksum::Large(hash) => hex::encode(hash.finalize()).eq_ignore_ascii_case(&self.etag),
            Checksum::Unknown => true,
        }
    }

    pub fn corrupt(&self) -> Error {
        Error::Corrupt { repo: self.repo.to_string(), file: self.name.clone() }
    }

    /// Exactly these bytes.
    pub fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let length = (range.end - range.start) as usize;
        let mut bytes = Vec::with_capacity(length);
        self.transfer(range.clone(), |arrival| {
            if !arrival.is_ranged && range.start > MOST_SKIPPED_BYTES {
                let cause = "the server does not serve ranges, so the file can only be downloaded whole";
                return Err(Error::network(&self.url, cause));
            }
            let next = range.start + bytes.len() as u64;
            let new = arrival.bytes.get((next - arrival.offset) as usize..).unwrap_or_default();
            bytes.extend(&new[..new.len().min(length - bytes.len())]);
            // A transfer that is left to reach its end can keep its connection.
            Ok(bytes.len() < length
                || !new.is_empty() && arrival.offset + arrival.bytes.len() as u64 == range.end)
        })?;
        Ok(bytes)
    }

    /// Hands the range to `receive` for as long as that says to go on. A broken transfer resumes. No
    /// byte is left out, but some may come again, and a server that ignores ranges sends them all.
    pub fn transfer(
        &self,
        mut range: Range<u64>,
        mut receive: impl FnMut(Arrival) -> Result<bool>,
    ) -> Result<()> {
        let mut buffer = vec![0; BUFFER_BYTES];
        self.client.retries().run(&self.url, |retries| {
            while !range.is_empty() && receive(Arrival { offset: range.start, bytes: &[], is_ranged: true })?
            {
                let (response, sent) = self.get(&range)?;
                let is_ranged = sent.start == range.start && sent.end <= range.end;
                range.end = range.end.max(sent.end);
                let mut body = response.into_body().into_reader();
                let mut offset = sent.start;
                while offset < sent.end {
                    let room = buffer.len().min(usize::try_from(sent.end - offset).unwrap_or(usize::MAX));
                    let count = match body.read(&mut buffer[..room]).map_err(Setback::passing)? {
                        0 => return Err(Setback::passing("the connection closed early")),
                        count => count,
                    };
                    if !receive(Arrival { offset, bytes: &buffer[..count], is_ranged })? {
                        return Ok(());
                    }
                    offset += count as u64;
                    if offset > range.start {
                        range.start = offset;
                        retries.gained();
                    }
                }
                // Seeing the end frees the connection for the next request.
                let _ = body.read(&mut buffer);
            }
            Ok(())
        })
    }

    /// The answer, and the range that it holds, which includes the first byte that was asked for.
    fn get(&self, range: &Range<u64>) -> Result<(Response<Body>, Range<u64>), Setback> {
        let asked = (*range != (0..self.size)).then(|| format!("bytes={}-{}", range.start, range.end - 1));
        let (response, at) =
            self.ask_store_or_hub(asked.as_deref()).inspect_err(|_| *locked(&self.store) = None)?;
        *locked(&self.store) = (response.status().is_success() && at != self.url).then_some(at);
        self.check(&response)?;

        let sent = match response.status().as_u16() {
            206 => header(response.headers(), "content-range").and_then(content_range),
            _ => Some(0..self.size),
        };
        let length = response.body().content_length();
        let sent = sent.filter(|sent| {
            sent.contains(&range.start)
                && sent.end <= self.size
                && length.is_none_or(|length| length == sent.end - sent.start)
        });
        let sent = sent.ok_or_else(|| Setback::passing("the server sent other bytes than were asked for"))?;
        Ok((response, sent))
    }

    /// Gives the answer, and the address that it came from.
    fn ask_store_or_hub(&self, range: Option<&str>) -> Result<(Response<Body>, String), Setback> {
        let ask = |url: &str| self.client.follow(Method::GET, url, range, |_| false);
        let known_store = locked(&self.store).clone();
        if let Some(store) = known_store {
            let (response, at) = ask(&store)?;
            // The store's addresses expire.
            if !matches!(response.status().as_u16(), 400..=410) {
                return Ok((response, at));
            }
        }
        ask(&self.url)
    }

    fn check(&self, response: &Response<Body>) -> Result<(), Setback> {
        let remedy = "It is listed, but the Hub does not serve it. Try again later";
        let absent = || Error::NotInRepo { repo: self.repo.to_string(), file: self.name.clone(), remedy };
        self.client.check(response, &self.url, &self.repo, absent)
    }
}

/// Reads `bytes FIRST-LAST/SIZE`.
fn content_range(text: &str) -> Option<Range<u64>> {
    let (first, last) = text.strip_prefix("bytes ")?.split('/').next()?.split_once('-')?;
    Some(first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?)
}
