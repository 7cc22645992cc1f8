//! Decodes images, and cuts them into the patches that a tower reads.
//!
//! Invariant: an image's size is checked from its header, before any pixel is decoded.

mod file;
mod patches;
mod pixels;
mod resize;
mod sizing;

pub use file::{Error, Image, MAX_BYTES, MAX_PIXELS};
pub use patches::Patching;
pub use pixels::{ImageSize, Pixels};
pub use resize::Interpolation;
pub use sizing::{CellGrid, ResizeRule};
