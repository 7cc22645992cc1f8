//! The three requests that the Hub is asked: a repository's listing, a file's identity, and its bytes.
//!
//! Invariant: the token goes to the endpoint's host and to no other.

use std::sync::Arc;
use std::time::Duration;

use hf2q_formats::safetensors::stays_inside;
use ureq::config::RedirectAuthHeaders;
use ureq::http::{HeaderMap, Response};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::is_commit;
use crate::{Error, RepoName, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// The waits before each further try. They add up to under two seconds, so a dead end fails quickly.
pub const BACK_OFF: [Duration; 3] =
    [Duration::from_millis(100), Duration::from_millis(400), Duration::from_millis(1400)];
/// A listing of 100,000 files is about 10 MB.
const MAX_LISTING_BYTES: u64 = 64 << 20;

#[derive(Clone)]
pub struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

/// One file of one commit.
#[derive(Clone, Copy)]
pub struct Remote<'a> {
    pub repo: &'a RepoName,
    pub commit: &'a str,
    pub name: &'a str,
}

/// What the Hub says of a file before it is fetched.
pub struct Identity {
    /// Git's SHA-1 of a small file, or the SHA-256 of a large one. A mirror may give anything.
    pub etag: String,
    pub size: u64,
}

#[derive(serde::Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(serde::Deserialize)]
struct Sibling {
    rfilename: String,
}

/// Percent-encodes all but the characters that are safe in one segment of a path.
fn segment(text: &str) -> String {
    let safe = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte);
    text.bytes()
        .map(|byte| if safe(byte) { char::from(byte).to_string() } else { format!("%{byte:02X}") })
        .collect()
}

pub fn header<'h>(headers: &'h HeaderMap, name: &str) -> Option<&'h str> {
    headers.get(name)?.to_str().ok()
}

/// A failure to fetch `url`. A mirror's address may hold a password, which is left out.
pub fn network(url: &str, cause: impl ToString) -> Error {
    let url = match url.split_once("://") {
        Some((scheme, rest)) => {
            format!("{scheme}://{}", rest.rsplit_once('@').map_or(rest, |(_, host)| host))
        }
        None => url.to_owned(),
    };
    Error::Network { url, cause: cause.to_string() }
}

impl Client {
    /// `patience` is how long the Hub may stay silent.
    pub fn new(endpoint: &str, token: Option<String>, patience: Duration) -> Client {
        #[expect(
            deprecated,
            reason = "the provider with post-quantum algorithms needs a C and CMake toolchain"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("hf2q/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(patience));
        Client { agent: config.build().into(), endpoint: endpoint.trim_end_matches('/').to_owned(), token }
    }

    /// The commit that a revision names, and those of its files whose names are safe to use.
    pub fn list(&self, repo: &RepoName, revision: &str) -> Result<(String, Vec<String>)> {
        let url = format!("{}/api/models/{repo}/revision/{}", self.endpoint, segment(revision));
        let mut response = self.send(&url, || self.agent.get(&url))?;
        if header(response.headers(), "x-error-code") == Some("RevisionNotFound") {
            return Err(Error::RevisionNotFound { repo: repo.to_string(), revision: revision.into() });
        }
        self.check(&response, &url, repo, || Error::RepoNotFound { repo: repo.to_string() })?;
        let body = response.body_mut().with_config().limit(MAX_LISTING_BYTES).read_to_vec();
        let listing = serde_json::from_slice::<Listing>(&body.map_err(|error| network(&url, error))?).ok();
        let listing = listing.filter(|listing| is_commit(&listing.sha));
        let Listing { sha, siblings } =
            listing.ok_or_else(|| network(&url, "the answer is not a listing of files"))?;
        Ok((sha, siblings.into_iter().map(|file| file.rfilename).filter(|name| stays_inside(name)).collect()))
    }

    pub fn identify(&self, file: Remote) -> Result<Identity> {
        let url = self.url(file);
        // The Hub names a large file's hash as it redirects. The store behind it has tags of its own.
        let first = self.send(&url, || self.agent.head(&url).config().max_redirects(0).build())?;
        self.check_file(&first, &url, file)?;
        let followed = (first.status().is_redirection() && !first.headers().contains_key("x-linked-size"))
            .then(|| self.send(&url, || self.agent.head(&url)))
            .transpose()?;
        let last = followed.as_ref().unwrap_or(&first);
        self.check_file(last, &url, file)?;
        let field = |linked, plain| header(first.headers(), linked).or_else(|| header(last.headers(), plain));
        let etag =
            field("x-linked-etag", "etag").map(|etag| etag.trim_start_matches("W/").trim_matches('"').into());
        let size = field("x-linked-size", "content-length").and_then(|size| size.parse().ok());
        let identity = etag.zip(size).map(|(etag, size)| Identity { etag, size });
        identity.ok_or_else(|| network(&url, "the answer gives no ETag or no size"))
    }

    /// Asks for the file from byte `start`. The answer may hold the whole file all the same.
    pub fn get(&self, file: Remote, start: u64) -> Result<Response<Body>> {
        let url = self.url(file);
        let response = self.send(&url, || match start {
            0 => self.agent.get(&url),
            _ => self.agent.get(&url).header("range", format!("bytes={start}-")),
        })?;
        self.check_file(&response, &url, file).map(|()| response)
    }

    pub fn url(&self, Remote { repo, commit, name }: Remote) -> String {
        let path: Vec<_> = name.split('/').map(segment).collect();
        format!("{}/{repo}/resolve/{commit}/{}", self.endpoint, path.join("/"))
    }

    /// Sends a request, and again after a broken connection or a busy server.
    fn send(&self, url: &str, request: impl Fn() -> RequestBuilder<WithoutBody>) -> Result<Response<Body>> {
        let mut waits = BACK_OFF.iter();
        loop {
            let result = match &self.token {
                Some(token) => request().header("authorization", format!("Bearer {token}")).call(),
                None => request().call(),
            };
            let passing = match &result {
                Ok(response) => response.status().is_server_error() || response.status() == 429,
                Err(error) => matches!(error, ureq::Error::Io(_)),
            };
            match waits.next().filter(|_| passing) {
                Some(wait) => std::thread::sleep(*wait),
                None => return result.map_err(|error| network(url, error)),
            }
        }
    }

    fn check_file(&self, response: &Response<Body>, url: &str, file: Remote) -> Result<()> {
        let remedy = "It is listed, but the Hub does not serve it. Try again later";
        self.check(response, url, file.repo, || Error::NotInRepo {
            repo: file.repo.to_string(),
            file: file.name.into(),
            remedy,
        })
    }

    fn check(
        &self,
        response: &Response<Body>,
        url: &str,
        repo: &RepoName,
        absent: impl Fn() -> Error,
    ) -> Result<()> {
        let gated = header(response.headers(), "x-error-code") == Some("GatedRepo");
        match response.status().as_u16() {
            200..=399 => Ok(()),
            // The Hub answers 401 for a name that does not exist, so as not to reveal private ones.
            401 if !gated => Err(Error::RepoNotFound { repo: repo.to_string() }),
            401 | 403 => {
                Err(Error::Denied { repo: repo.to_string(), page: format!("https://huggingface.co/{repo}") })
            }
            404 => Err(absent()),
            _ => Err(network(url, format!("the server answered {}", response.status()))),
        }
    }
}
