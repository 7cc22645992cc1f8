//! How a connection is made: through which proxy, and trusting which certificates.
//!
//! Invariant: a setting that cannot be followed is an error. It never means a direct connection.

use std::sync::Arc;
use std::time::Duration;

use ureq::http::Uri;
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};
use ureq::{Agent, Proxy};

use super::CONNECTIONS;
use crate::environment::{path_variable, variable};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// An agent, or what is wrong with the settings that it would have.
type AgentOrFault = Result<Agent, String>;

/// An agent for each way to connect. None follows redirects, or takes a status for an error.
pub struct Agents {
    direct: ByScheme,
    proxied: ByScheme,
    no_proxy: String,
}

struct ByScheme {
    http: AgentOrFault,
    https: AgentOrFault,
}

/// The variable's value, and the spelling of its name that is set.
fn in_either_case(name: &str) -> Option<(String, String)> {
    [name.to_lowercase(), name.to_owned()].into_iter().find_map(|name| Some((variable(&name)?, name)))
}

fn proxy(own_variable: &str) -> Result<Option<Proxy>, String> {
    let Some((address, name)) = in_either_case(own_variable).or_else(|| in_either_case("ALL_PROXY")) else {
        return Ok(None);
    };
    // The address may hold a password, so it is not quoted.
    Proxy::new(&address).map(Some).map_err(|_| format!("{name} is not an address like http://HOST:PORT"))
}

/// On Linux the system's own list follows both variables. Elsewhere it follows neither.
fn roots() -> Result<RootCerts, String> {
    let adds_folder = cfg!(target_os = "linux") && variable("SSL_CERT_DIR").is_some();
    let path = match path_variable("SSL_CERT_FILE") {
        Some(path) if !adds_folder => path,
        _ => return Ok(RootCerts::PlatformVerifier),
    };
    let fault = |problem: String| format!("SSL_CERT_FILE names {}, {problem}", path.display());
    let pem = std::fs::read(&path).map_err(|error| fault(format!("which cannot be read ({error})")))?;
    let items = parse_pem(pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&pem)).map_while(Result::ok);
    let certificate = |item| if let PemItem::Certificate(found) = item { Some(found) } else { None };
    match &items.filter_map(certificate).collect::<Vec<_>>()[..] {
        [] => Err(fault("which holds no certificate in PEM form".into())),
        certificates => Ok(RootCerts::new_with_certs(certificates)),
    }
}

fn agent(proxy: Option<Proxy>, roots: RootCerts, patience: Duration) -> Agent {
    #[expect(deprecated, reason = "the provider with post-quantum algorithms needs a C and CMake toolchain")]
    let provider = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder().root_certs(roots).unversioned_rustls_crypto_provider(Arc::new(provider));
    let config = Agent::config_builder()
        .proxy(proxy)
        .tls_config(tls.build())
        .user_agent(concat!("hf2q/", env!("CARGO_PKG_VERSION")))
        .accept_encoding("identity")
        .http_status_as_error(false)
        .max_redirects(0)
        .max_idle_connections(2 * CONNECTIONS)
        .max_idle_connections_per_host(CONNECTIONS)
        .timeout_connect(Some(CONNECT_TIMEOUT))
        .timeout_per_read(Some(patience))
        .timeout_per_write(Some(patience));
    config.build().into()
}

impl Agents {
    /// `patience` is how long a server may stay silent.
    pub(crate) fn from_env(patience: Duration) -> Agents {
        let roots = roots();
        let plain = |proxy| agent(proxy, roots.clone().unwrap_or(RootCerts::PlatformVerifier), patience);
        let secure = |proxy| Ok(agent(proxy, roots.clone()?, patience));
        Agents {
            direct: ByScheme { http: Ok(plain(None)), https: secure(None) },
            proxied: ByScheme {
                http: proxy("HTTP_PROXY").map(plain),
                https: proxy("HTTPS_PROXY").and_then(secure),
            },
            no_proxy: in_either_case("NO_PROXY").unwrap_or_default().0,
        }
    }

    /// With the proxies and certificates that downloads use, but this machine is never proxied.
    pub fn for_any_host(patience: Duration) -> Agents {
        let mut agents = Agents::from_env(patience);
        agents.no_proxy += ",localhost,127.0.0.0/8,::1";
        agents
    }

    /// The agent for this address, or what is wrong with the settings that it would have.
    pub fn to(&self, address: &Uri) -> Result<&Agent, &str> {
        let agents = if is_exempt(&self.no_proxy, address) { &self.direct } else { &self.proxied };
        let agent = if address.scheme_str() == Some("https") { &agents.https } else { &agents.http };
        agent.as_ref().map_err(String::as_str)
    }
}

/// A name in the list covers the names below it, as it does for curl and Python.
fn is_exempt(list: &str, address: &Uri) -> bool {
    let host = address.host().unwrap_or_default().to_lowercase();
    let port = address.port_u16().unwrap_or(if address.scheme_str() == Some("https") { 443 } else { 80 });
    let names =
        [format!(".{}", host.trim_matches(['[', ']'])), format!(".{host}"), format!(".{host}:{port}")];
    list.split([',', ' ']).filter(|entry| !entry.is_empty()).any(|entry| {
        let ending = format!(".{}", entry.trim_start_matches(['*', '.']).to_lowercase());
        entry == "*" || names.iter().any(|name| name.ends_with(&ending)) || is_in_network(&host, entry)
    })
}

/// Whether `network`, such as `10.0.0.0/8`, holds the host.
fn is_in_network(host: &str, network: &str) -> bool {
    let bits = |text: &str| text.parse::<std::net::Ipv4Addr>().ok().map(u32::from);
    let shared = |(base, length): (&str, &str)| {
        Some((bits(host)? ^ bits(base)?).leading_zeros() >= length.parse().ok()?)
    };
    network.split_once('/').and_then(shared).unwrap_or(false)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_read_as_other_tools_read_it() {
        for (list, address, exempt) in [
            ("a.test, Hub.test", "https://hub.test", true),
            ("hub.test", "https://cdn.hub.test", true),
            (".hub.test", "https://hub.test", true),
            ("hub.test", "https://github.test", false),
            ("hub.test:443", "https://hub.test", true),
            ("hub.test:8080", "https://hub.test", false),
            ("10.0.0.0/8", "http://10.1.2.3:81", true),
            ("10.0.0.0/16", "http://10.1.2.3", false),
            ("::1", "http://[::1]:81", true),
            ("*", "http://hub.test", true),
            (",", "http://hub.test", false),
        ] {
            assert_eq!(is_exempt(list, &address.parse().unwrap()), exempt, "{list} {address}");
        }
    }
}
