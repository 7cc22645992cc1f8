//! A user's server on a free loopback port, and a client for it.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use serde_json::json;

use crate::{Json, User};

pub struct RunningServer {
    pub process: Child,
    pub url: String,
}

impl User {
    /// `flags` is empty, or starts with a space.
    pub fn serves(&self, flags: &str) -> RunningServer {
        let mut command = self.command(&format!("serve --port 0 --device cpu --threads 1{flags}"));
        let process = command.env("RUST_LOG", "error").stdout(Stdio::piped()).spawn().unwrap();
        let mut server = RunningServer { process, url: String::new() };
        let mut line = String::new();
        BufReader::new(server.process.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        server.url = line.trim().rsplit_once(" at ").expect(&line).1.to_owned();
        server
    }
}

impl RunningServer {
    /// A GET, or with a body a POST.
    fn send(&self, path: &str, body: Option<&Json>) -> (u16, String) {
        let agent = ureq::Agent::config_builder().http_status_as_error(false).proxy(None).build().new_agent();
        let url = format!("{}{path}", self.url);
        let response = match body {
            Some(body) => agent.post(url).send(body.to_string()),
            None => agent.get(url).call(),
        };
        let (head, mut body) = response.unwrap().into_parts();
        (head.status.as_u16(), body.read_to_string().unwrap())
    }

    pub fn get(&self, path: &str) -> Json {
        let (status, text) = self.send(path, None);
        assert_eq!(status, 200, "{text}");
        serde_json::from_str(&text).unwrap()
    }

    pub fn post(&self, status: u16, path: &str, body: &Json) -> Json {
        let (found, text) = self.send(path, Some(body));
        assert_eq!(found, status, "{body}: {text}");
        serde_json::from_str(&text).unwrap()
    }

    pub fn ids(&self) -> Vec<String> {
        let listing = self.get("/v1/models");
        listing["data"]
            .as_array()
            .unwrap()
            .iter()
            .map(|model| model["id"].as_str().unwrap().to_owned())
            .collect()
    }

    pub fn loaded(&self) -> Vec<String> {
        let (_, metrics) = self.send("/metrics", None);
        let id = |line: &str| {
            Some(line.strip_prefix("hf2q_model_loaded{model=\"")?.strip_suffix("\"} 1")?.to_owned())
        };
        let mut ids: Vec<_> = metrics.lines().filter_map(id).collect();
        ids.sort();
        ids
    }

    /// The id of the model that answered, and its greedy text.
    pub fn completes(&self, model: &str) -> (String, String) {
        let reply = self.post(200, "/v1/completions", &completion(model));
        let [id, text] =
            [&reply["model"], &reply["choices"][0]["text"]].map(|text| text.as_str().unwrap().to_owned());
        (id, text)
    }

    pub fn refuses(&self, status: u16, model: &str, words: &str) {
        let reply = self.post(status, "/v1/completions", &completion(model));
        assert!(
            reply["error"]["message"].as_str().unwrap().contains(words),
            "{model}: {reply} lacks {words:?}"
        );
    }
}

fn completion(model: &str) -> Json {
    json!({"model": model, "prompt": "The tide", "max_tokens": 8, "temperature": 0, "ignore_eos": true})
}

impl Drop for RunningServer {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
