//! Fetches images for clients.
//! Invariant: every request goes to a host that was listed, also after a redirect, and carries no credential.

use std::io::Read;
use std::str::FromStr;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use axum::http::uri::Authority;
use axum::http::{Uri, header};
use hf2q_hub::http::{Agents, redirect_target};
use tokio::sync::{Semaphore, oneshot};

/// For one image, with its redirects.
const MAX_TIME: Duration = Duration::from_secs(20);
const MAX_REDIRECTS: usize = 5;
const AT_ONCE: usize = 8;

/// `example.com` on any port, `example.com:8443` on that one, or `*.example.com` for the names below it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ImageHost {
    name: String,
    port: Option<u16>,
}

impl FromStr for ImageHost {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        let plain = text.strip_prefix("*.").unwrap_or(&text);
        let found = plain
            .parse::<Authority>()
            .ok()
            .filter(|found| !found.host().is_empty() && !plain.contains(['*', '@']));
        let found = found.filter(|found| found.port_u16().is_some() || found.host() == plain);
        let found = found.ok_or(
            "give a host with no scheme or path, such as example.com, localhost:9000 or *.example.com",
        )?;
        Ok(Self {
            name: text[..text.len() - plain.len() + found.host().len()].to_owned(),
            port: found.port_u16(),
        })
    }
}

impl ImageHost {
    fn covers(&self, host: &str, port: u16) -> bool {
        let is_named = self.name.strip_prefix('*').map_or(host == self.name, |ending| host.ends_with(ending));
        is_named && self.port.is_none_or(|own| own == port)
    }
}

/// Clones share their connections.
#[derive(Clone)]
pub(crate) struct Fetcher {
    hosts: Arc<[ImageHost]>,
    agents: Arc<OnceLock<Agents>>,
    turns: Arc<Semaphore>,
}

impl Fetcher {
    pub fn new(hosts: &[ImageHost]) -> Self {
        Self { hosts: hosts.into(), agents: Arc::default(), turns: Arc::new(Semaphore::new(AT_ONCE)) }
    }

    /// A slow host holds up a thread of its own, and none of those that tokenize. It stops one byte after `most`.
    pub async fn get(&self, url: String, most: usize) -> Result<Vec<u8>, String> {
        let address = self.check(url.trim())?;
        let turn = self.turns.clone().acquire_owned().await;
        let fetcher = self.clone();
        let (sender, answer) = oneshot::channel();
        let thread = std::thread::Builder::new().spawn(move || {
            _ = sender.send(fetcher.follow(address, most));
            drop(turn);
        });
        thread.map_err(|error| error.to_string())?;
        answer.await.map_err(|error| error.to_string())?
    }

    fn check(&self, url: &str) -> Result<Uri, String> {
        let address: Uri = url.replace(' ', "%20").parse().map_err(|_| "its URL is not valid")?;
        let (authority, usual_port) = match (address.authority(), address.scheme_str()) {
            (Some(authority), Some("http")) => (authority, 80),
            (Some(authority), Some("https")) => (authority, 443),
            _ => return Err("its URL is not http or https".to_owned()),
        };
        let host = authority.host().to_ascii_lowercase();
        let port = authority.port_u16().unwrap_or(usual_port);
        if authority.as_str().contains('@') {
            Err("its URL has a user's name. Send the image as a data URL".to_owned())
        } else if self.hosts.iter().any(|listed| listed.covers(&host, port)) {
            Ok(address)
        } else {
            Err(format!(
                "the server may not fetch from {host}:{port}. Send the image as a data URL, or list its host in `--image-hosts`"
            ))
        }
    }

    fn follow(&self, mut address: Uri, most: usize) -> Result<Vec<u8>, String> {
        let agents = self.agents.get_or_init(|| Agents::for_any_host(MAX_TIME));
        let start = Instant::now();
        let failed = |cause: &dyn std::fmt::Display| {
            format!("it could not be fetched ({cause}). Send it as a data URL")
        };
        for _ in 0..=MAX_REDIRECTS {
            let agent = agents.to(&address).map_err(|fault| failed(&fault))?;
            let request =
                agent.get(&address).config().timeout_global(Some(MAX_TIME.saturating_sub(start.elapsed())));
            let response = request.build().call().map_err(|error| failed(&error))?;
            match response.headers().get(header::LOCATION).and_then(|location| location.to_str().ok()) {
                Some(location) if response.status().is_redirection() => {
                    address = self.check(&redirect_target(&address, location))?
                }
                _ if response.status().is_success() => {
                    // One byte more is enough to be refused.
                    let mut body = response.into_body().into_reader().take(most as u64 + 1);
                    let mut bytes = Vec::new();
                    body.read_to_end(&mut bytes).map_err(|error| failed(&error))?;
                    return Ok(bytes);
                }
                _ => return Err(failed(&response.status())),
            }
        }
        Err(failed(&"too many redirects"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_hosts_pass() {
        let fetcher =
            Fetcher::new(&["A.test", "b.test:81", "*.c.test", "[::1]"].map(|host| host.parse().unwrap()));
        for url in [
            "http://a.test/x",
            "HTTPS://A.TEST:9/",
            "http://b.test:81/",
            "http://x.y.c.test/",
            "http://[::1]:5/",
        ] {
            assert!(fetcher.check(url).is_ok(), "{url}");
        }
        let others = [
            "a.test.d.test",
            "xa.test",
            "b.test",
            "xc.test",
            "c.test",
            "a.test@d.test",
            "d.test#@a.test",
            "u@a.test",
        ];
        for url in
            others.map(|host| format!("http://{host}/")).into_iter().chain(["ftp://a.test/".to_owned()])
        {
            assert!(fetcher.check(&url).is_err(), "{url}");
        }
        for text in ["", "*", "*.", "http://a.test", "a.test/x", "a.test:x", "u@a.test"] {
            assert!(text.parse::<ImageHost>().is_err(), "{text}");
        }
    }
}
