//! `/api/pull`, the only route that starts a download. It stops when its client leaves.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use hf2q_library::Activity;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::sync::mpsc::Receiver;
use tokio::time::timeout;

use super::fields::ModelFields;
use crate::body::JsonBody;
use crate::error::ApiError;
use crate::exchange;
use crate::models::PullEvent;
use crate::reply::{Frames, JSON_LINES, Outbox, PULSE};
use crate::service::Service;
use crate::unsupported::{Unsupported, is_empty, is_false};

const LOGIN: &str = "a login in place of the server's `HF_TOKEN`";
const UNSUPPORTED: &[Unsupported] = &[
    ("insecure", "a download that is not verified", is_false),
    ("username", LOGIN, is_empty),
    ("password", LOGIN, is_empty),
];

#[derive(Deserialize, JsonSchema)]
pub(super) struct PullFields {
    /// True by default.
    stream: Option<bool>,
}

/// A pull, and the line that says how far it is.
struct PullProgress {
    events: Receiver<PullEvent>,
    line: Value,
    is_done: bool,
}

pub(super) async fn answer(
    State(service): State<Arc<Service>>,
    body: JsonBody,
) -> Result<Response, ApiError> {
    body.refuse(UNSUPPORTED)?;
    let PullFields { stream } = body.parse()?;
    let events = service.models.pull(body.parse::<ModelFields>()?.name()?);
    let mut pull = PullProgress { events, line: json!({"status": "pulling manifest"}), is_done: false };
    // A name that the Hub does not know fails before the headers, and so has its status.
    pull.advance().await?;
    if stream == Some(false) {
        while !pull.is_done {
            pull.advance().await?;
        }
        return Ok(Json(pull.line).into_response());
    }
    let (outbox, response) = Outbox::open(JSON_LINES);
    let exchange = exchange::current();
    tokio::spawn(async move {
        let Some(pulled) = outbox.unless_cut_short(&exchange, pull.report(&outbox)).await else { return };
        outbox.send(framed(&pulled.map_or_else(|error| error.ollama_body(), |()| pull.line)));
    });
    Ok(response)
}

fn framed(line: &Value) -> Frames {
    let mut frames = Frames::streamed();
    frames.line(line);
    frames
}

impl PullProgress {
    /// Sends every line but the last.
    async fn report(&mut self, outbox: &Outbox) -> Result<(), ApiError> {
        while !self.is_done {
            outbox.try_send(framed(&self.line))?;
            self.advance().await?;
        }
        Ok(())
    }

    /// Returns at the next event, or after a silence, with the same line.
    async fn advance(&mut self) -> Result<(), ApiError> {
        let Ok(event) = timeout(PULSE, self.events.recv()).await else { return Ok(()) };
        match event.ok_or_else(|| ApiError::internal("the pull ended without a result"))? {
            PullEvent::Failed(error) => return Err(error),
            PullEvent::Done => {
                self.line = json!({"status": "success"});
                self.is_done = true;
            }
            PullEvent::Progress { activity, name, done, total } => {
                let verb = if matches!(activity, Activity::Download) { "pulling" } else { "converting" };
                let status = format!("{verb} {name}");
                // Clients draw a bar for each digest.
                let digest = format!("sha256:{}", hex::encode(Sha256::digest(&status)));
                self.line = json!({"status": status, "digest": digest, "total": total, "completed": done});
            }
        }
        Ok(())
    }
}
