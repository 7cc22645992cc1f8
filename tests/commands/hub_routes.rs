//! Reaching the Hub through proxies, and over TLS.

use std::io::{BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, Mutex};

use rustls::crypto::CryptoProvider;
use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, SignatureScheme, StreamOwned};

use crate::hub::{assert_converts_as_the_folder_does, user_and_hub};
use crate::mock_hub::{listen, read_request};

/// Joins the client to a port of loopback.
fn tunnel(client: &TcpStream, port: u16) {
    let server = &TcpStream::connect(("127.0.0.1", port)).unwrap();
    std::thread::scope(|scope| {
        for (mut from, mut to) in [(client, server), (server, client)] {
            scope.spawn(move || drop((std::io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both))));
        }
    });
}

/// An HTTP proxy that wants the password `me:pass`. Gives its address, and the targets that it was asked for.
fn proxy() -> (String, Arc<Mutex<Vec<String>>>) {
    let targets = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&targets);
    let address = listen(move |mut client| {
        let lines = read_request(BufReader::new(&client));
        if !lines.iter().any(|line| line.ends_with("Basic bWU6cGFzcw==")) {
            return drop(client.write_all(b"HTTP/1.1 407 -\r\ncontent-length: 0\r\n\r\n"));
        }
        let target = lines[0].split(' ').nth(1).unwrap();
        log.lock().unwrap().push(target.to_owned());
        client.write_all(b"HTTP/1.1 200 -\r\n\r\n").unwrap();
        tunnel(&client, target.rsplit_once(':').unwrap().1.parse().unwrap());
    });
    (address, targets)
}

#[test]
fn each_request_takes_the_proxy_of_its_scheme_unless_it_is_exempt() {
    let (mut user, hub) = user_and_hub();
    let (proxy, targets) = proxy();
    user.variables.push(("HTTP_PROXY", "not an address".into()));
    user.is_refused(1, "convert org/tiny", "HTTP_PROXY is not an address");
    user.variables.push(("HTTP_PROXY", format!("http://me:wrong@{proxy}")));
    user.is_refused(1, "convert org/tiny", "407");
    assert_eq!(hub.state().requests, 0);

    let own_address = hub.url.trim_start_matches("http://");
    user.variables.extend([
        ("http_proxy", format!("me:pass@{proxy}")),
        ("HTTPS_PROXY", format!("http://me:wrong@{proxy}")),
        ("ALL_PROXY", format!("http://me:wrong@{proxy}")),
        ("NO_PROXY", format!("other.test, {own_address}")),
    ]);
    assert_converts_as_the_folder_does(&user, "");
    let targets = targets.lock().unwrap();
    assert!(!targets.is_empty() && targets.iter().all(|target| target != own_address), "{targets:?}");
}

#[test]
fn a_socks_proxy_will_do() {
    let (mut user, _hub) = user_and_hub();
    let used = Arc::new(Mutex::new(false));
    let mark = Arc::clone(&used);
    let proxy = listen(move |mut client| {
        let mut greeting = [0; 3];
        let mut request = [0; 10];
        client.read_exact(&mut greeting).and_then(|()| client.write_all(&[5, 0])).unwrap();
        client
            .read_exact(&mut request)
            .and_then(|()| client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]))
            .unwrap();
        *mark.lock().unwrap() = true;
        tunnel(&client, u16::from_be_bytes([request[8], request[9]]));
    });
    user.variables.push(("ALL_PROXY", format!("socks5://{proxy}")));
    assert_converts_as_the_folder_does(&user, "");
    assert!(*used.lock().unwrap());
}

fn der(tag: u8, parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    let length = u8::try_from(body.len()).unwrap();
    [&[tag][..], &[0x81][..usize::from(length > 127)], &[length], &body].concat()
}

/// A certificate for 127.0.0.1 that signs itself, and its Ed25519 key.
fn certificate(provider: &CryptoProvider, seed: u8) -> (Vec<u8>, PrivateKeyDer<'static>) {
    let sequence = |parts: &[&[u8]]| der(0x30, parts);
    let ed25519 = sequence(&[&der(6, &[&[43, 101, 112]])]);
    let key = sequence(&[&der(2, &[&[0]]), &ed25519, &der(4, &[&der(4, &[&[seed; 32]])])]);
    let key = PrivateKeyDer::Pkcs8(key.into());
    let signer = provider.key_provider.load_private_key(key.clone_key()).unwrap();

    let name = sequence(&[&der(0x31, &[&sequence(&[&der(6, &[&[85, 4, 3]]), &der(12, &[b"hub"])])])]);
    let validity = sequence(&[&der(0x17, &[b"200101000000Z"]), &der(0x18, &[b"99990101000000Z"])]);
    let address =
        sequence(&[&der(6, &[&[85, 29, 17]]), &der(4, &[&sequence(&[&der(0x87, &[&[127, 0, 0, 1]])])])]);
    let version = der(0xa0, &[&der(2, &[&[2]])]);
    let serial = der(2, &[&[1]]);
    let public = signer.public_key().unwrap();
    let extensions = der(0xa3, &[&sequence(&[&address])]);
    let body = sequence(&[&version, &serial, &ed25519, &name, &validity, &name, &public, &extensions]);
    let signature = signer.choose_scheme(&[SignatureScheme::ED25519]).unwrap().sign(&body).unwrap();
    (sequence(&[&body, &ed25519, &der(3, &[&[0], &signature])]), key)
}

fn pem(certificate: &[u8]) -> String {
    let digits: Vec<_> = ('A'..='Z').chain('a'..='z').chain('0'..='9').chain(['+', '/']).collect();
    let quad = |bytes: &[u8]| {
        let bits =
            bytes.iter().fold(0, |bits, byte| bits << 8 | usize::from(*byte)) << (24 - 8 * bytes.len());
        [0, 1, 2, 3]
            .map(|place| if place > bytes.len() { '=' } else { digits[bits >> (18 - 6 * place) & 63] })
    };
    let text: String = certificate.chunks(3).flat_map(quad).collect();
    format!("\u{feff}-----BEGIN CERTIFICATE-----\r\n{text}\r\n-----END CERTIFICATE-----\r\n")
}

#[test]
fn a_mirror_is_trusted_only_with_its_certificate() {
    #[expect(deprecated, reason = "it is the provider that hf2q is built with")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let (mut user, hub) = user_and_hub();
    let (proxy, targets) = proxy();
    let (own, key) = certificate(&provider, 1);
    let (other, _) = certificate(&provider, 2);
    for (name, text) in [("own.pem", pem(&own)), ("other.pem", pem(&other)), ("empty.pem", String::new())] {
        std::fs::write(user.path(name), text).unwrap();
    }
    let config = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let config = Arc::new(config.with_no_client_auth().with_single_cert(vec![own.into()], key).unwrap());
    let secure = hub.clone();
    let mirror = listen(move |stream| {
        secure.serve(StreamOwned::new(ServerConnection::new(Arc::clone(&config)).unwrap(), stream))
    });

    user.variables = vec![("HF_ENDPOINT", format!("https://{mirror}"))];
    user.is_refused(1, "convert org/tiny", "cannot fetch https://");
    for (file, words) in
        [("absent.pem", "cannot be read"), ("empty.pem", "no certificate"), ("other.pem", "in SSL_CERT_FILE")]
    {
        user.variables.push(("SSL_CERT_FILE", file.into()));
        user.is_refused(1, "convert org/tiny", words);
    }
    assert_eq!(hub.state().requests, 0);
    user.variables.extend([("SSL_CERT_FILE", "own.pem".into()), ("HTTPS_PROXY", format!("me:pass@{proxy}"))]);
    assert_converts_as_the_folder_does(&user, "");
    assert!(targets.lock().unwrap().contains(&mirror));
}
