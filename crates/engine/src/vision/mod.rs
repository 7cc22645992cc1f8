//! Turns images into rows.
//!
//! A [`Projector`] is a tower that has been checked against its text model. On a request's thread, a `ImagePreprocessor`
//! decodes the images and gives each its place in the prompt. On the worker's, an `Encoder` runs the tower in
//! slices between the model's steps, for the images that the prefix cache does not have.

mod at_once;
mod encoder;
mod picture_rows;
mod preprocessor;
mod projector;
mod prompt_images;
mod recent;

use std::path::PathBuf;

pub use hf2q_text::image_mark;
pub use hf2q_vision::{Error as ImageError, Image, MAX_BYTES, MAX_PIXELS};

pub(crate) use self::encoder::{Encoder, decoding_reserve};
pub(crate) use self::preprocessor::{ImagePreprocessor, PlacedImage};
pub use self::projector::{Projector, STAMP_KEY, STAMPED_TENSOR, beside, stamp};
pub(crate) use self::prompt_images::{Picture, PromptImages};

use crate::Size;

/// The most images in one prompt.
pub const MAX_IMAGES: usize = 256;
/// What they may have together: as many screens of 4K.
pub const MAX_PROMPT_PIXELS: usize = MAX_IMAGES * 3840 * 2160;

/// Why a prompt's images were refused.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PromptImageError {
    #[error("this model reads only text. Leave the image out, or use a model that sees")]
    TextModel,
    #[error(
        "this model was started without its projector, and reads only text. `hf2q convert` writes one \
         beside the model, and `--mmproj FILE` names one"
    )]
    NoProjector,
    #[error("a prompt takes at most {MAX_IMAGES} images, of {MAX_PROMPT_PIXELS} pixels together. Send fewer")]
    TooMany,
    #[error("image {} is not usable: {source}", nth + 1)]
    Unreadable { nth: usize, source: ImageError },
    #[error(
        "image {} has {width} by {height} pixels and takes {needed} to decode, but --memory leaves {available} for \
         that. Scale it down, or raise --memory", nth + 1
    )]
    OutOfMemory { nth: usize, width: usize, height: usize, needed: Size, available: Size },
    #[error("the prompt has places for {places} images, but {images} were given. Give one for each place")]
    Places { places: usize, images: usize },
    #[error("the prompt has {found} placeholders for image {}, which takes {wanted}. Give that many, or one", nth + 1)]
    Placeholders { nth: usize, found: usize, wanted: usize },
    #[error("the tokens of a prompt with images cannot be scored. Score only the answer")]
    Scored,
}

/// Why a projector cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ProjectorError {
    #[error(
        "{path} is not this model's projector: {reason}. Convert the model's checkpoint again, name the right \
         file with --mmproj, or pass --text-only"
    )]
    Foreign { path: PathBuf, reason: String },
    #[error("cannot use the projector {path}: {source}")]
    Unreadable { path: PathBuf, source: Box<hf2q_models::Error> },
}
