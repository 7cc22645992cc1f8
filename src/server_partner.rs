//! A server that speaks Chat Completions.

use std::io::{BufRead, BufReader, Read};
use std::sync::mpsc::{self, Sender};
use std::time::Instant;

use hf2q_engine::Request;
use serde_json::{Value, json};

use crate::failure::CommandError;
use crate::partner::{ChatTurn, Ending, Figures, Partner, ReplyPart, ReplyStream, data_url};
use crate::server_client::{PATIENCE, ServerClient, ServerRefusal};

const MAX_STREAM_BYTES: u64 = 1 << 30;

#[derive(Clone)]
pub struct ServerPartner {
    client: ServerClient,
    model: String,
    pub wants_ids: bool,
}

fn message(turn: &ChatTurn) -> Value {
    let image = |image| json!({"type": "image_url", "image_url": {"url": data_url(image)}});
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

fn ending_of(ServerRefusal { message, is_too_long }: ServerRefusal) -> Ending {
    if is_too_long { Ending::TooLong(message) } else { Ending::Failed(message) }
}

fn ids_in(list: &Value) -> impl Iterator<Item = u32> {
    list.as_array().into_iter().flatten().filter_map(|id| id.as_u64()?.try_into().ok())
}

impl ServerPartner {
    pub fn connect(url: &str, key: Option<&str>, model: Option<&str>) -> Result<Self, CommandError> {
        let client = ServerClient::new(url, key, PATIENCE)?;
        Ok(Self { model: client.chat_model(model)?, client, wants_ids: false })
    }

    /// Fails if the server has no such model. The name may be a short one.
    pub fn listed(self) -> Result<Self, CommandError> {
        let entry = self.client.model_entry(&self.model)?;
        if entry["task"].as_str().is_some_and(|task| task != "generate") {
            return Err(CommandError::new(format!("{} is not a chat model", self.model)));
        }
        Ok(Self { model: entry["id"].as_str().unwrap_or(&self.model).to_owned(), ..self })
    }

    /// Returns, and so closes the connection, once nobody is listening.
    fn stream(&self, body: &Value, parts: &Sender<ReplyPart>) -> Result<Figures, Ending> {
        let start = Instant::now();
        let mut first = None;
        let mut figures = Figures::default();
        let mut has_ended = false;
        let response = self.client.send("/v1/chat/completions", Some(body)).map_err(ending_of)?;
        for line in BufReader::new(response.into_body().into_reader().take(MAX_STREAM_BYTES))
            .lines()
            .map_while(Result::ok)
        {
            let chunk: Value = line
                .strip_prefix("data:")
                .and_then(|data| serde_json::from_str(data).ok())
                .unwrap_or_default();
            if let Some(error) = chunk.get("error").filter(|error| !error.is_null()) {
                return Err(ending_of(ServerRefusal::of(error)));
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
            figures.prompt_ids.extend(ids_in(&chunk["prompt_token_ids"]));
            figures.ids.extend(ids_in(&choice["token_ids"]));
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

    /// A server that does not say may refuse for itself.
    fn sees(&self) -> bool {
        let entry = self.client.model_entry(&self.model).unwrap_or_default();
        entry["input_modalities"].as_array().is_none_or(|kinds| kinds.iter().any(|kind| kind == "image"))
    }

    fn ask(&self, turns: &[&ChatTurn], Request { sampling, max_tokens, stop, .. }: &Request) -> ReplyStream {
        let body = without_nulls(json!({
            "model": self.model, "messages": turns.iter().map(|turn| message(turn)).collect::<Value>(),
            "stream": true, "stream_options": {"include_usage": true},
            "max_tokens": max_tokens, "stop": Some(stop).filter(|stop| !stop.is_empty()), "seed": sampling.seed,
            "temperature": sampling.temperature, "top_k": sampling.top_k, "top_p": sampling.top_p, "min_p": sampling.min_p,
            "repetition_penalty": sampling.repetition_penalty, "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty, "return_token_ids": self.wants_ids.then_some(true),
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
