//! A server that speaks Chat Completions.

use std::io::{BufRead, BufReader, Read};
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use hf2q_engine::Request;
use hf2q_engine::images::Image;
use hf2q_hub::http::Agents;
use serde_json::{Value, json};
use ureq::http::{self, Response, Uri};
use ureq::{Agent, Body};

use super::partner::{ChatTurn, Ending, Figures, Partner, ReplyPart, ReplyStream};
use crate::failure::CommandError;

/// A long prompt can take an hour on a CPU, but a list of models comes at once.
const PATIENCE: Duration = Duration::from_secs(3600);
const LISTING_PATIENCE: Duration = Duration::from_secs(10);
const MAX_STREAM_BYTES: u64 = 1 << 30;

#[derive(Clone)]
pub struct ServerPartner {
    agent: Agent,
    /// It ends in `/v1`.
    base: String,
    key: Option<String>,
    model: String,
}

/// Takes a bare host, or the URL of the page, of the API or of its chat route.
fn base_of(url: &str) -> String {
    let url = url.trim().trim_end_matches('/').trim_end_matches("/chat/completions").trim_end_matches("/v1");
    format!("{}{url}/v1", if url.contains("://") { "" } else { "http://" })
}

fn message(turn: &ChatTurn) -> Value {
    let image = |image: &Image| {
        let kind = match image.bytes() {
            [0x89, ..] => "png",
            [b'G', ..] => "gif",
            [b'R', ..] => "webp",
            _ => "jpeg",
        };
        let url = format!("data:image/{kind};base64,{}", BASE64_STANDARD.encode(image.bytes()));
        json!({"type": "image_url", "image_url": {"url": url}})
    };
    let parts = turn.images.iter().map(image).chain([json!({"type": "text", "text": turn.text})]);
    let content = if turn.images.is_empty() { json!(turn.text) } else { parts.collect() };
    without_nulls(json!({
        "role": turn.role, "content": content, "reasoning_content": Some(&turn.reasoning).filter(|text| !text.is_empty()),
    }))
}

fn without_nulls(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}

fn ending_of(error: &Value) -> Ending {
    let message = error["message"].as_str().map_or_else(|| error.to_string(), str::to_owned);
    if error["code"] == "context_length_exceeded" {
        Ending::TooLong(message)
    } else {
        Ending::Failed(message)
    }
}

impl ServerPartner {
    pub fn connect(url: &str, key: Option<&str>, model: Option<&str>) -> Result<Self, CommandError> {
        let base = base_of(url);
        let address: Uri = base
            .parse()
            .map_err(|_| CommandError::usage(format!("--url {url} is not like http://HOST:PORT")))?;
        let agent =
            |patience| Agents::for_any_host(patience).to(&address).cloned().map_err(CommandError::new);
        let key = key.map(|key| key.trim().to_owned());
        let remote = Self { agent: agent(LISTING_PATIENCE)?, base, key, model: String::new() };
        let listing = remote.send("models", None).map_err(|ending| match ending {
            Ending::TooLong(message) | Ending::Failed(message) => {
                CommandError::new(super::screen::printable(&message))
            }
            _ => unreachable!("a request fails with a message"),
        });
        let listing: Value = serde_json::from_reader(listing?.into_body().into_reader()).unwrap_or_default();
        let mut listed = listing["data"].as_array().into_iter().flatten();
        let first = listed.find(|model| model["task"].as_str().is_none_or(|task| task == "generate"));
        let model = model.or(first.and_then(|first| first["id"].as_str()));
        let model = model
            .ok_or_else(|| CommandError::new(format!("{} lists no chat model: check --url", remote.base)))?;
        Ok(Self { agent: agent(PATIENCE)?, model: model.to_owned(), ..remote })
    }

    fn send(&self, route: &str, body: Option<&Value>) -> Result<Response<Body>, Ending> {
        let mut request = http::Request::builder().uri(format!("{}/{route}", self.base));
        if let Some(key) = &self.key {
            request = request.header("authorization", format!("Bearer {key}"));
        }
        let sent = match body {
            Some(body) => request
                .method("POST")
                .header("content-type", "application/json")
                .body(body.to_string())
                .map(|request| self.agent.run(request)),
            None => request.body(()).map(|request| self.agent.run(request)),
        };
        let response = sent.map_err(ureq::Error::from).flatten().map_err(|error| {
            Ending::Failed(format!("cannot reach {}: {error}. Start `hf2q serve`, or check --url", self.base))
        })?;
        match response.status() {
            status if status.is_success() => Ok(response),
            status if status == 401 => {
                Err(Ending::Failed("the server wants its key: pass --auth-token".to_owned()))
            }
            status => {
                let body = response
                    .into_body()
                    .read_to_string()
                    .ok()
                    .and_then(|text| serde_json::from_str::<Value>(&text).ok());
                let error = body.and_then(|mut body| body.get_mut("error").map(Value::take));
                Err(error.map_or_else(
                    || Ending::Failed(format!("{} answered {status}", self.base)),
                    |error| ending_of(&error),
                ))
            }
        }
    }

    /// Returns, and so closes the connection, once nobody is listening.
    fn stream(&self, body: &Value, parts: &Sender<ReplyPart>) -> Result<Figures, Ending> {
        let start = Instant::now();
        let mut first = None;
        let mut figures = Figures::default();
        let mut has_ended = false;
        let response = self.send("chat/completions", Some(body))?;
        for line in BufReader::new(response.into_body().into_reader().take(MAX_STREAM_BYTES))
            .lines()
            .map_while(Result::ok)
        {
            let chunk: Value = line
                .strip_prefix("data:")
                .and_then(|data| serde_json::from_str(data).ok())
                .unwrap_or_default();
            if let Some(error) = chunk.get("error").filter(|error| !error.is_null()) {
                return Err(ending_of(error));
            }
            let choice = &chunk["choices"][0];
            let usage = &chunk["usage"];
            let delta = |name: &str| choice["delta"][name].as_str().unwrap_or_default().to_owned();
            let reasoning = delta("reasoning_content");
            let text = delta("content");
            if !reasoning.is_empty() || !text.is_empty() {
                first.get_or_insert_with(Instant::now);
            }
            // Empty parts go too, so that a line which only keeps the stream alive finds a listener gone.
            for part in [ReplyPart::Reasoning(reasoning), ReplyPart::Text(text)] {
                parts.send(part).map_err(|_| Ending::Stopped)?;
            }
            has_ended |= choice["finish_reason"].is_string();
            figures.was_cut |= choice["finish_reason"] == "length";
            let count = |pointer| usage.pointer(pointer).and_then(Value::as_u64).unwrap_or(0) as usize;
            if usage.is_object() {
                figures.prompt = count("/prompt_tokens");
                figures.cached = count("/prompt_tokens_details/cached_tokens");
                figures.tokens = count("/completion_tokens");
                figures.drafted = count("/completion_tokens_details/drafted_tokens");
                figures.accepted = count("/completion_tokens_details/accepted_tokens");
            }
        }
        let first = first.unwrap_or(start);
        figures.seconds_to_first = (first - start).as_secs_f64();
        figures.speed = figures.tokens.saturating_sub(1) as f64 / first.elapsed().as_secs_f64();
        if has_ended {
            Ok(figures)
        } else {
            Err(Ending::Failed("the server broke off its answer".to_owned()))
        }
    }
}

impl Partner for ServerPartner {
    fn name(&self) -> &str {
        &self.model
    }

    fn ask(&self, turns: &[&ChatTurn], Request { sampling, max_tokens, stop, .. }: &Request) -> ReplyStream {
        let body = without_nulls(json!({
            "model": self.model, "messages": turns.iter().map(|turn| message(turn)).collect::<Value>(),
            "stream": true, "stream_options": {"include_usage": true},
            "max_tokens": max_tokens, "stop": Some(stop).filter(|stop| !stop.is_empty()), "seed": sampling.seed,
            "temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p, "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty, "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
        }));
        let remote = self.clone();
        let (sender, parts) = mpsc::channel();
        std::thread::spawn(move || {
            let ending = remote.stream(&body, &sender).map_or_else(|ending| ending, Ending::Whole);
            drop(sender.send(ReplyPart::End(ending)));
        });
        Box::new(move || parts.try_recv().ok())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_url_is_read_as_people_copy_it() {
        for url in [
            "localhost:8080",
            "http://localhost:8080/",
            " http://localhost:8080/v1",
            "localhost:8080/v1/chat/completions",
        ] {
            assert_eq!(super::base_of(url), "http://localhost:8080/v1");
        }
    }
}
