//! A server of a tiny seeded model on a free loopback port, and a client for it.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use hf2q_convert::tiny::Tiny;
use serde_json::Value;
use tempfile::TempDir;
use ureq::http::{HeaderMap, Request};

pub struct Server {
    pub process: Child,
    /// Such as `127.0.0.1:4321`.
    pub address: String,
    _folder: TempDir,
}

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

pub fn serve() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hf2q"));
    command
        .args(["serve", "--device", "cpu", "--threads", "1"])
        .env_remove("HF2Q_AUTH_TOKEN")
        .env("RUST_LOG", "error");
    command
}

impl Server {
    pub fn start(flags: &str) -> Self {
        Self::from(serve().args(flags.split_whitespace()))
    }

    pub fn from(command: &mut Command) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let model = folder.path().join("tiny.gguf");
        Tiny::default().write_gguf(&model, "q8_0".parse().unwrap()).unwrap();
        Self::serving(command.arg(model), "tiny", folder)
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
    pub fn call(&self, route: &str, headers: &[(&str, &str)], body: &str) -> Reply {
        let (method, path) = route.split_once(' ').unwrap();
        let request = Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = config.timeout_global(Some(Duration::from_secs(120))).build().new_agent();
        let response = if method == "POST" {
            agent.run(request.body(body).unwrap())
        } else {
            agent.run(request.body(()).unwrap())
        };
        let (head, mut body) = response.unwrap().into_parts();
        Reply { status: head.status.as_u16(), headers: head.headers, body: body.read_to_string().unwrap() }
    }

    pub fn post(&self, route: &str, body: &Value) -> Reply {
        self.call(route, &[("content-type", "application/json")], &body.to_string())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        drop(self.process.kill().and_then(|()| self.process.wait()));
    }
}

impl Reply {
    pub fn json(&self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        serde_json::from_str(&self.body).expect(&self.body)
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
