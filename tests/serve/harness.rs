//! A server of a tiny seeded model on a free loopback port, and a client for it.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use hf2q_fixtures::Tiny;
use serde_json::Value;
use tempfile::TempDir;
use ureq::http::{HeaderMap, Request};

use crate::scripted;

pub const CHAT: &str = "POST /v1/chat/completions";
pub const COMPLETIONS: &str = "POST /v1/completions";
pub const RESPONSES: &str = "POST /v1/responses";
pub const MESSAGES: &str = "POST /v1/messages?beta=true";

pub struct TestServer {
    pub process: Child,
    /// Such as `127.0.0.1:4321`.
    pub address: String,
    _folder: TempDir,
}

pub struct HttpReply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

pub fn serve() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hf2q"));
    command
        .args(["serve", "--no-config", "--device", "cpu", "--threads", "1"])
        .env_remove("HF2Q_AUTH_TOKEN")
        .env("RUST_LOG", "error");
    command
}

impl TestServer {
    pub fn start(flags: &str) -> Self {
        Self::from(serve().args(flags.split_whitespace()))
    }

    pub fn from(command: &mut Command) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let model = folder.path().join("tiny.gguf");
        Tiny::default().write_gguf(&model, "q8_0".parse().unwrap()).unwrap();
        Self::serving(command.arg(model), "tiny", folder)
    }

    /// A model that says `pieces`, and after a tool's result `Done.`
    pub fn saying(pieces: &[&str], flags: &str) -> Self {
        Self::scripted(scripted::TEMPLATE, pieces, flags)
    }

    pub fn scripted(template: &str, pieces: &[&str], flags: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let model = folder.path().join("scripted.gguf");
        scripted::write(&model, template, pieces, &["Done."]).unwrap();
        Self::serving(serve().arg(model).args(flags.split_whitespace()), "scripted", folder)
    }

    /// `command` names the models, which are in `folder` and have these `ids`.
    pub fn serving(command: &mut Command, ids: &str, folder: TempDir) -> Self {
        let process = command.args(["--port", "0"]).stdout(Stdio::piped()).spawn().unwrap();
        let mut server = Self { process, address: String::new(), _folder: folder };
        let mut line = String::new();
        BufReader::new(server.process.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        server.address =
            line.trim().strip_prefix(&format!("serving {ids} at http://")).expect(&line).to_owned();
        server
    }

    /// `route` is a method and a path, such as `GET /health`.
    pub fn call(&self, route: &str, headers: &[(&str, &str)], body: &str) -> HttpReply {
        let (method, path) = route.split_once(' ').unwrap();
        let request = Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = config.timeout_global(Some(Duration::from_secs(120))).build().new_agent();
        let response = if ["POST", "DELETE"].contains(&method) {
            agent.run(request.body(body).unwrap())
        } else {
            agent.run(request.body(()).unwrap())
        };
        let (head, mut body) = response.unwrap().into_parts();
        HttpReply {
            status: head.status.as_u16(),
            headers: head.headers,
            body: body.read_to_string().unwrap(),
        }
    }

    pub fn post(&self, route: &str, body: &Value) -> HttpReply {
        self.call(route, &[("content-type", "application/json")], &body.to_string())
    }

    /// Sends a request, and leaves its answer to be read.
    pub fn open(&self, route: &str, body: &Value) -> BufReader<TcpStream> {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        let body = body.to_string();
        write!(socket, "{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n{body}", body.len())
            .unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        BufReader::new(socket)
    }

    /// A figure of `/metrics`, summed over the models whose ids begin with `model`.
    pub fn metric(&self, name: &str, model: &str) -> f64 {
        let text = self.call("GET /metrics", &[], "").body;
        let start = format!("hf2q_{name}{{model=\"{model}");
        let lines: Vec<_> = text.lines().filter(|line| line.starts_with(&start)).collect();
        assert!(!lines.is_empty(), "{text}");
        lines.iter().map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    #[cfg(unix)]
    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }
}

/// The bytes that leave a model as much as these megabytes do in a release build, which has less code.
pub fn ceiling(megabytes: u32) -> f64 {
    1e6 * f64::from(megabytes + if cfg!(debug_assertions) { 34 } else { 0 })
}

/// Waits for what another process will bring about.
pub fn eventually(holds: impl Fn() -> bool) {
    assert!((0..12_000).any(|_| {
        std::thread::sleep(Duration::from_millis(10));
        holds()
    }));
}

pub fn merged(mut base: Value, changes: Value) -> Value {
    base.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    base
}

impl Drop for TestServer {
    fn drop(&mut self) {
        drop(self.process.kill().and_then(|()| self.process.wait()));
    }
}

impl HttpReply {
    pub fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        serde_json::from_str(&self.body).expect(&self.body)
    }

    /// The events of a stream, each of which must be named by its type.
    pub fn events(&self) -> Vec<Value> {
        assert_eq!(self.status, 200, "{}", self.body);
        let event = |frame: &str| {
            let (name, data) =
                frame.strip_prefix("event: ").and_then(|rest| rest.split_once("\ndata: ")).expect(frame);
            let event: Value = serde_json::from_str(data).unwrap();
            assert_eq!(event["type"], name);
            event
        };
        self.body.split_terminator("\n\n").map(event).collect()
    }

    /// The chunks of a stream, which must end with `[DONE]`.
    pub fn chunks(&self) -> Vec<Value> {
        assert_eq!(self.headers["content-type"], "text/event-stream", "{}", self.body);
        let events = self.body.strip_suffix("data: [DONE]\n\n").expect(&self.body).split_terminator("\n\n");
        events
            .filter_map(|event| event.strip_prefix("data: "))
            .map(|data| serde_json::from_str(data).unwrap())
            .collect()
    }
}
