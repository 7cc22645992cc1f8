//! The routes that only llama.cpp's server has, on which editors' plugins rely.

mod completion;
mod props;
mod reply;

use crate::options::GenerationOptions;
use crate::reply::EVENT_STREAM;
use crate::route::{ApiRoute, ReplyShape};

pub(crate) fn routes() -> Vec<ApiRoute> {
    // `response_fields` can leave out any field.
    let text = ReplyShape::JsonOrStream(&[], EVENT_STREAM);
    let settings = ReplyShape::Json(&[("default_generation_settings", "object"), ("total_slots", "integer")]);
    vec![
        ApiRoute::post("/completion", "llama.cpp's completion", completion::complete, text)
            .reading::<completion::LlamaPromptFields>()
            .reading::<completion::LlamaFields>()
            .reading::<GenerationOptions>(),
        ApiRoute::post("/infill", "The text between a prefix and a suffix", completion::infill, text)
            .reading::<completion::InfillFields>()
            .reading::<completion::LlamaFields>()
            .reading::<GenerationOptions>(),
        ApiRoute::get(
            "/props",
            "The settings of the model in `?model=`, or of the default",
            props::answer,
            settings,
        ),
    ]
}
