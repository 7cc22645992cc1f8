//! Ollama's API. A name here must be a model's, since its clients pull a model when they get a 404.

mod chat;
mod embed;
mod fields;
mod generate;
mod keep_alive;
mod library;
mod pull;
mod reply;
mod window;

use crate::reply::JSON_LINES;
use crate::route::{ApiRoute, ReplyShape};

pub(crate) const PREFIX: &str = "/api/";

/// What to do in place of a route that only Ollama has.
pub(crate) fn in_place_of(path: &str) -> Option<&'static str> {
    match path.strip_prefix(PREFIX)?.split('/').next()? {
        "create" | "copy" | "blobs" => {
            Some("Give a model a name and settings under `[models.NAME]` in hf2q's config file")
        }
        "push" => Some("Upload a model's files to the Hugging Face Hub"),
        _ => None,
    }
}

pub(crate) fn routes() -> Vec<ApiRoute> {
    use ReplyShape::{Json, JsonOrStream};
    let message = JsonOrStream(&[("message", "object"), ("done", "boolean")], JSON_LINES);
    let text = JsonOrStream(&[("response", "string"), ("done", "boolean")], JSON_LINES);
    let progress = JsonOrStream(&[("status", "string")], JSON_LINES);
    let models = Json(&[("models", "array")]);
    let version = Json(&[("version", "string")]);
    let vectors = Json(&[("embeddings", "array")]);
    let vector = Json(&[("embedding", "array")]);
    let details = Json(&[("details", "object"), ("model_info", "object"), ("capabilities", "array")]);
    let naming = [
        ApiRoute::post("/api/chat", "Ollama's chat", chat::answer, message)
            .reading::<chat::OllamaChatFields>()
            .reading::<fields::AnswerFields>(),
        ApiRoute::post("/api/generate", "Ollama's completion", generate::answer, text)
            .reading::<generate::GenerateFields>()
            .reading::<fields::AnswerFields>(),
        ApiRoute::post("/api/embed", "Ollama's embeddings", embed::batch, vectors)
            .reading::<embed::EmbedFields>(),
        ApiRoute::post("/api/embeddings", "Its older form, for one text", embed::single, vector)
            .reading::<embed::SingleEmbedFields>(),
        ApiRoute::post("/api/show", "A model's details", library::show, details)
            .reading::<library::ShowFields>(),
        ApiRoute::post("/api/pull", "Downloads and converts a model from the Hub", pull::answer, progress)
            .reading::<pull::PullFields>(),
        ApiRoute::delete("/api/delete", "Removes a model that was pulled", library::delete, Json(&[])),
    ];
    let listing = [
        ApiRoute::get("/api/version", "The release of Ollama whose API this is", library::version, version),
        ApiRoute::get("/api/tags", "The models in the library", library::tags, models),
        ApiRoute::get("/api/ps", "The models in memory", library::loaded, models),
    ];
    naming.into_iter().map(ApiRoute::reading::<fields::ModelFields>).chain(listing).collect()
}
