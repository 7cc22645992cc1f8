//! Decides who may call the server, before any route runs.
//! Invariant: a web page can reach the model only if it is the server's own, or its origin was listed.

use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use crate::error::ApiError;
use crate::{ImageHost, page};

/// The health checks, which need no key.
pub(crate) const OPEN_PATHS: [&str; 2] = ["/health", "/readyz"];

/// llama.cpp's server has its health check under /v1 too.
pub(crate) fn is_open(path: &str) -> bool {
    OPEN_PATHS.contains(&path) || path == "/v1/health"
}

#[derive(Default)]
pub struct AccessPolicy {
    pub auth_token: Option<String>,
    pub cors_origins: Vec<AllowedOrigin>,
    /// Lets a server with no key listen beyond loopback.
    pub allows_unauthenticated: bool,
    /// The hosts from which it fetches the images that requests name.
    pub image_hosts: Vec<ImageHost>,
}

/// An origin as browsers send it, or `*` for all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AllowedOrigin(String);

impl FromStr for AllowedOrigin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let origin = text.trim().trim_end_matches('/').to_ascii_lowercase();
        let well_formed = origin
            .split_once("://")
            .is_some_and(|(_, host)| !host.contains('*') && host.parse::<Authority>().is_ok());
        if well_formed || origin == "*" {
            Ok(Self(origin))
        } else {
            Err("an origin is a scheme and a host with no path, such as http://localhost:3000, or * for all"
                .to_owned())
        }
    }
}

pub(crate) struct RequestGuard {
    access: AccessPolicy,
    /// A site can point its own name at 127.0.0.1, and then only `Host` gives its pages away. A
    /// key stops them too, and a server on another address is meant to be called by other names.
    local_names_only: bool,
}

impl RequestGuard {
    pub fn new(access: AccessPolicy, loopback: bool) -> Self {
        Self { local_names_only: loopback && access.auth_token.is_none(), access }
    }

    fn check_site(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let texts =
            |name| headers.get_all(name).into_iter().map(|value| String::from_utf8_lossy(value.as_bytes()));
        if let Some(host) = texts(header::HOST).find(|host| self.local_names_only && !is_local_name(host)) {
            let message = format!(
                "`Host: {host}` is not a local name. Use localhost, or start the server with `--auth-token`"
            );
            return Err(ApiError::new(StatusCode::FORBIDDEN, "host_not_allowed", message));
        }
        let listed = |origin: &str| {
            self.access.cors_origins.iter().any(|o| o.0 == "*" || o.0.eq_ignore_ascii_case(origin))
        };
        // Without a key, a site that points its own name at this server would pass for the server's page.
        let is_own = |origin: &str| {
            let name = origin.split_once("://").map_or("", |(_, name)| name);
            texts(header::HOST).any(|host| host.eq_ignore_ascii_case(name))
                && (self.access.auth_token.is_some() || is_local_name(name))
        };
        if let Some(origin) = texts(header::ORIGIN).find(|origin| !listed(origin) && !is_own(origin)) {
            let message = format!(
                "`Origin: {origin}` may not call this server. To allow it, list it in `--cors-origins`"
            );
            return Err(ApiError::new(StatusCode::FORBIDDEN, "origin_not_allowed", message));
        }
        Ok(())
    }

    fn check_key(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        let Some(token) = &self.access.auth_token else { return Ok(()) };
        let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
            let (scheme, key) = value.as_bytes().split_at_checked("bearer ".len())?;
            scheme.eq_ignore_ascii_case(b"bearer ").then_some(key.trim_ascii())
        });
        let mut keys = bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes));
        if keys.any(|key| equal_in_constant_time(key, token.as_bytes())) {
            return Ok(());
        }
        let message =
            "the key is missing or wrong. Send the server's `--auth-token` as `Authorization: Bearer KEY`";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
    }
}

/// Whether no outsider's DNS can answer for this host: an address, or a name reserved for this machine.
fn is_local_name(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase();
        ["localhost", "host.docker.internal"].contains(&name.as_str())
            || name.ends_with(".localhost")
            || name.parse::<IpAddr>().is_ok()
    })
}

fn equal_in_constant_time(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len()
        && a.iter().zip(b).fold(0, |differs, (a, b)| std::hint::black_box(differs | a ^ b)) == 0
}

pub(crate) async fn check(State(guard): State<Arc<RequestGuard>>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    if let Err(error) = guard.check_site(headers) {
        return error.into_response();
    }
    let origin = headers.get(header::ORIGIN).cloned();
    // A browser sends its preflight without the key.
    let mut response = if origin.is_some() && request.method() == Method::OPTIONS {
        preflight(headers)
    } else {
        match guard.check_key(headers) {
            Err(_) if page::is_asset(request.uri().path()) => next.run(request).await,
            Err(error) if page::is_wanted(&request) => page::asking_for_key(error),
            Err(error) if !is_open(request.uri().path()) => error.into_response(),
            _ => next.run(request).await,
        }
    };
    if let Some(origin) = origin {
        response.headers_mut().extend([
            (header::ACCESS_CONTROL_ALLOW_ORIGIN, origin),
            (header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("retry-after")),
            (header::VARY, HeaderValue::from_static("origin")),
        ]);
    }
    response
}

fn preflight(request: &HeaderMap) -> Response {
    let mut response =
        (StatusCode::NO_CONTENT, [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE")])
            .into_response();
    if let Some(names) = request.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_that_cannot_be_rebound_are_local() {
        for host in ["localhost", "LocalHost:8080", "app.localhost", "127.0.0.1:1", "[::1]:8080"] {
            assert!(is_local_name(host), "{host}");
        }
        for host in
            ["site.example", "localhost.site.example", "127.0.0.1.site.example:80", "notlocalhost", ""]
        {
            assert!(!is_local_name(host), "{host}");
        }
    }

    #[test]
    fn origins_are_read_as_people_write_them() {
        assert_eq!(" HTTP://App.example:3000/".parse(), Ok(AllowedOrigin("http://app.example:3000".into())));
        for text in ["app.example", "http://app.example/chat", "https://*.example", ""] {
            assert!(text.parse::<AllowedOrigin>().is_err(), "{text}");
        }
    }
}
