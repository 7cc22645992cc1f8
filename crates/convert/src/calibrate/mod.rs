//! What a text adds to a conversion: an importance matrix, tuned rounding, and a measured mix of types.

mod collect;
mod corpus;
mod fit;
pub mod importance;
mod own_text;
mod recipe_file;
mod scratch;
mod tune;

pub use collect::Calibration;
pub use fit::MixSearch;
pub use importance::{Importance, Unreached};
pub use recipe_file::{FittedRecipe, recipe_path};
pub use scratch::{ScratchModel, widest_that_fits};
pub use tune::{TuneRequest, TuneResult, Tuned};
