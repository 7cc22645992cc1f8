//! Requests to the Hub: their token, their redirects, and what their answers mean.
//!
//! Invariant: the token goes to the endpoint's scheme, host and port, and to no other.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use hf2q_formats::safetensors::stays_inside;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::request::Builder;
use ureq::http::{HeaderMap, Method, Request, Response, Uri};
use ureq::{AsSendBody, Body};

use super::agents::Agents;
use super::header;
use super::redirect::redirect_target;
use super::retry::{Retries, Setback, asked_wait};
use crate::name::is_commit;
use crate::{Error, RepoName, Result};

/// The listing is the first request, so a dead end fails this quickly.
const LISTING_PATIENCE: Duration = Duration::from_secs(2);
/// A listing of 100,000 files is about 10 MB.
const MAX_LISTING_BYTES: u64 = 64 << 20;
const MAX_REDIRECTS: usize = 10;

pub enum HubToken {
    Absent,
    Given(String),
    /// The environment says to send none.
    Withheld,
}

pub struct HubClient {
    agents: Agents,
    endpoint: String,
    token: HubToken,
    token_is_refused: AtomicBool,
    patience: Duration,
}

#[derive(serde::Deserialize)]
struct RepoInfo {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(serde::Deserialize)]
struct Sibling {
    rfilename: String,
}

/// Percent-encodes all but the characters that are safe in one segment of a path.
fn segment(text: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
    utf8_percent_encode(text, ESCAPED).to_string()
}

/// The scheme and the authority of an address.
fn origin(url: &str) -> &str {
    let start = url.find("://").map_or(0, |place| place + "://".len());
    &url[..url[start..].find(['/', '?', '#']).map_or(url.len(), |length| start + length)]
}

fn parse_address(url: &str) -> Result<Uri> {
    url.parse().map_err(|error| Error::network(url, error))
}

fn setback(url: &str, error: ureq::Error) -> Setback {
    use ureq::Error::{ConnectProxyFailed, ConnectionFailed, HostNotFound, Io, Protocol, Rustls, Timeout};
    let tls = match &error {
        Rustls(cause) => Some(cause),
        Io(cause) => cause.get_ref().and_then(|cause| cause.downcast_ref()),
        _ => None,
    };
    match (tls, &error) {
        (Some(cause @ rustls::Error::InvalidCertificate(_)), _) => {
            let remedy = "If your network has an authority of its own, name its certificate in SSL_CERT_FILE";
            Error::network(url, format!("{cause}. {remedy}")).into()
        }
        (_, ConnectProxyFailed(cause)) if cause.contains(" 40") => Error::network(url, error).into(),
        (
            None,
            Io(_) | Timeout(_) | HostNotFound | ConnectionFailed | ConnectProxyFailed(_) | Protocol(_),
        ) => Setback::passing(error),
        _ => Error::network(url, error).into(),
    }
}

impl HubClient {
    /// `patience` is how long the Hub may stay silent, or keep failing.
    pub fn new(endpoint: &str, token: HubToken, patience: Duration) -> HubClient {
        let scheme = if endpoint.contains("://") { "" } else { "https://" };
        let endpoint = format!("{scheme}{}", endpoint.trim_end_matches('/'));
        let token_is_refused = AtomicBool::new(false);
        HubClient { agents: Agents::from_env(patience), endpoint, token, token_is_refused, patience }
    }

    pub fn has_token(&self) -> bool {
        self.usable_token().is_some()
    }

    pub fn endpoint(&self) -> &str {
        &self.endpoint
    }

    /// For a server's words, which may quote the request.
    pub fn without_token(&self, text: &str) -> String {
        if let HubToken::Given(token) = &self.token {
            text.replace(token, "[token]")
        } else {
            text.to_owned()
        }
    }

    fn token_for(&self, url: &str) -> Option<&str> {
        if origin(url).eq_ignore_ascii_case(origin(&self.endpoint)) { self.usable_token() } else { None }
    }

    fn usable_token(&self) -> Option<&str> {
        match &self.token {
            HubToken::Given(token) if !self.token_is_refused.load(Ordering::Relaxed) => Some(token),
            _ => None,
        }
    }

    /// Turns a refusal into its error. `absent` is what a 404 means.
    pub fn check(
        &self,
        response: &Response<Body>,
        url: &str,
        repo: &RepoName,
        absent: impl FnOnce() -> Error,
    ) -> Result<(), Setback> {
        let gated = header(response.headers(), "x-error-code") == Some("GatedRepo");
        let cause = || format!("the server answered {}", response.status());
        let repo = repo.to_string();
        Err(match response.status().as_u16() {
            200..=399 => return Ok(()),
            401 | 403 if self.token_is_refused.load(Ordering::Relaxed) => Error::TokenRefused { repo }.into(),
            401 | 403 if matches!(self.token, HubToken::Withheld) => Error::TokenWithheld { repo }.into(),
            // The Hub answers 401 for a name that does not exist, so as not to reveal private ones.
            401 if !gated => Error::RepoNotFound { repo }.into(),
            401 | 403 => Error::Denied { page: format!("https://huggingface.co/{repo}"), repo }.into(),
            404 => absent().into(),
            408 | 429 | 500.. => Setback::Passing { cause: cause(), asked: asked_wait(response.headers()) },
            _ => Error::network(url, cause()).into(),
        })
    }

    /// For a request about a file. One that stalls uses up the patience at once, and deserves more tries.
    pub fn retries(&self) -> Retries {
        Retries::new(self.patience, 3)
    }

    /// The commit that a revision names, and those of its files whose names are safe to use.
    pub fn list(&self, repo: &RepoName, revision: &str) -> Result<(String, Vec<String>)> {
        let url = format!("{}/api/models/{repo}/revision/{}", self.endpoint, segment(revision));
        let body = Retries::new(LISTING_PATIENCE, 0).run(&url, |_| {
            let (mut response, _) = self.follow(Method::GET, &url, None, |_| false)?;
            if header(response.headers(), "x-error-code") == Some("RevisionNotFound") {
                return Err(
                    Error::RevisionNotFound { repo: repo.to_string(), revision: revision.into() }.into()
                );
            }
            self.check(&response, &url, repo, || Error::RepoNotFound { repo: repo.to_string() })?;
            let body = response.body_mut().with_config().limit(MAX_LISTING_BYTES).read_to_vec();
            body.map_err(|error| setback(&url, error))
        })?;
        let listing =
            serde_json::from_slice::<RepoInfo>(&body).ok().filter(|listing| is_commit(&listing.sha));
        let RepoInfo { sha, siblings } =
            listing.ok_or_else(|| Error::network(&url, "the answer is not a listing of files"))?;
        Ok((sha, siblings.into_iter().map(|file| file.rfilename).filter(|name| stays_inside(name)).collect()))
    }

    pub fn url(&self, repo: &RepoName, commit: &str, name: &str) -> String {
        let path: Vec<_> = name.split('/').map(segment).collect();
        format!("{}/{repo}/resolve/{commit}/{}", self.endpoint, path.join("/"))
    }

    /// Follows redirects, unless one `is_enough`. Gives the last answer and its address.
    pub fn follow(
        &self,
        method: Method,
        url: &str,
        range: Option<&str>,
        mut is_enough: impl FnMut(&HeaderMap) -> bool,
    ) -> Result<(Response<Body>, String), Setback> {
        let mut at = url.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let mut response = self.send(method.clone(), &at, range)?;
            if is_enough(response.headers()) || !response.status().is_redirection() {
                return Ok((response, at));
            }
            let location = header(response.headers(), "location");
            let location = location.ok_or_else(|| Error::network(&at, "its redirect names no address"))?;
            at = redirect_target(&parse_address(&at)?, location);
            // Only a connection whose answer was read to its end can be used again.
            let _ = response.body_mut().read_to_vec();
        }
        Err(Error::network(url, "it redirects in a circle").into())
    }

    /// A token that has expired is refused even where none is needed, so the request is then made without it.
    fn send(&self, method: Method, url: &str, range: Option<&str>) -> Result<Response<Body>, Setback> {
        static WARNING: Once = Once::new();
        let request = || {
            let request = Request::builder().method(method.clone());
            if let Some(range) = range { request.header("range", range) } else { request }
        };
        let token = self.token_for(url);
        let response = self.send_once(request(), url, true, ())?;
        if token.is_none() || response.status() != 401 {
            return Ok(response);
        }
        self.token_is_refused.store(true, Ordering::Relaxed);
        WARNING.call_once(|| tracing::warn!("the Hub refuses your token, so hf2q goes on without it"));
        self.send_once(request(), url, false, ())
    }

    /// Follows no redirect. Even `with_token`, only the endpoint gets it.
    pub fn send_once(
        &self,
        request: Builder,
        url: &str,
        with_token: bool,
        body: impl AsSendBody,
    ) -> Result<Response<Body>, Setback> {
        let address = parse_address(url)?;
        let agent = self.agents.to(&address).map_err(|fault| Error::network(url, fault))?;
        let mut request = request.uri(address);
        if with_token && let Some(token) = self.token_for(url) {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let request = request
            .body(body)
            .map_err(|_| Error::network(url, "the token holds a line break or the like"))?;
        agent.run(request).map_err(|error| setback(url, error))
    }
}
