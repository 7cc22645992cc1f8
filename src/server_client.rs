//! Requests to a running server.

use std::time::Duration;

use hf2q_hub::http::Agents;
use serde_json::Value;
use ureq::http::{self, Response, Uri};
use ureq::{Agent, Body};

use crate::failure::CommandError;
use crate::output::printable;

/// A long prompt can take an hour on a CPU, but a list of models comes at once.
pub const PATIENCE: Duration = Duration::from_secs(3600);
pub const LISTING_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct ServerClient {
    agent: Agent,
    /// With no path.
    pub url: String,
    key: Option<String>,
}

pub struct ServerRefusal {
    pub message: String,
    pub is_too_long: bool,
}

impl ServerRefusal {
    fn new(message: String) -> Self {
        Self { message, is_too_long: false }
    }

    /// Reads OpenAI's `error`, or Ollama's, which is a string.
    pub fn of(error: &Value) -> Self {
        let message =
            error["message"].as_str().or(error.as_str()).map_or_else(|| error.to_string(), str::to_owned);
        Self { message, is_too_long: error["code"] == "context_length_exceeded" }
    }

    fn into_error(self) -> CommandError {
        CommandError::new(printable(&self.message))
    }
}

/// Takes a bare host, or the URL of the page, of the API or of its chat route.
fn root_of(url: &str) -> String {
    let url = url.trim().trim_end_matches('/').trim_end_matches("/chat/completions").trim_end_matches("/v1");
    format!("{}{url}", if url.contains("://") { "" } else { "http://" })
}

impl ServerClient {
    pub fn new(url: &str, key: Option<&str>, patience: Duration) -> Result<Self, CommandError> {
        let root = root_of(url);
        let address: Uri = root
            .parse()
            .map_err(|_| CommandError::usage(format!("--url {url} is not like http://HOST:PORT")))?;
        let agent = Agents::for_any_host(patience).to(&address).cloned().map_err(CommandError::new)?;
        Ok(Self { agent, url: root, key: key.map(|key| key.trim().to_owned()) })
    }

    /// A GET, or with a body a POST. `path` starts with a slash.
    pub fn send(&self, path: &str, body: Option<&Value>) -> Result<Response<Body>, ServerRefusal> {
        let mut request = http::Request::builder().uri(format!("{}{path}", self.url));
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
            ServerRefusal::new(format!(
                "cannot reach {}: {error}. Start `hf2q serve`, or check --url",
                self.url
            ))
        })?;
        match response.status() {
            status if status.is_success() => Ok(response),
            status if status == 401 => {
                Err(ServerRefusal::new("the server wants its key: pass --auth-token".to_owned()))
            }
            status => Err(match json_of(response).get("error") {
                Some(error) => ServerRefusal::of(error),
                None => ServerRefusal::new(format!("{}{path} answered {status}", self.url)),
            }),
        }
    }

    /// As [`ServerClient::send`]. An answer that is not JSON is null.
    pub fn json(&self, path: &str, body: Option<&Value>) -> Result<Value, CommandError> {
        self.send(path, body).map(json_of).map_err(ServerRefusal::into_error)
    }

    /// What the server lists under an id, or else says of a shorter name.
    pub fn model_entry(&self, name: &str) -> Result<Value, CommandError> {
        let client = Self::new(&self.url, self.key.as_deref(), LISTING_PATIENCE)?;
        let listing = client.json("/v1/models", None)?;
        let listed = listing["data"].as_array().into_iter().flatten().find(|model| model["id"] == name);
        listed
            .cloned()
            .map_or_else(|| client.json(&format!("/v1/models/{}", name.replace(' ', "%20")), None), Ok)
    }

    /// The name that is given, or else the id of the server's first chat model. It fails if there is no server.
    pub fn chat_model(&self, name: Option<&str>) -> Result<String, CommandError> {
        let listing =
            Self::new(&self.url, self.key.as_deref(), LISTING_PATIENCE)?.json("/v1/models", None)?;
        let mut listed = listing["data"].as_array().into_iter().flatten();
        let first = listed.find(|model| model["task"].as_str().is_none_or(|task| task == "generate"));
        let id = name.or(first.and_then(|first| first["id"].as_str())).map(str::to_owned);
        id.ok_or_else(|| CommandError::new(format!("{} lists no chat model: check --url", self.url)))
    }
}

fn json_of(response: Response<Body>) -> Value {
    let text = response.into_body().read_to_string().unwrap_or_default();
    serde_json::from_str(&text).unwrap_or_default()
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
            assert_eq!(super::root_of(url), "http://localhost:8080");
        }
    }
}
