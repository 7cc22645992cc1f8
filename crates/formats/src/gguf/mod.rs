//! GGUF: ordered metadata, a table of tensors, and their aligned data.

mod assignment;
mod cursor;
pub mod diff;
mod header;
mod layout;
mod metadata;
mod names;
mod output;
pub mod patch;
mod reader;
mod remote;
mod tensor;
mod text;
mod value;
mod writer;

pub use assignment::{Assignment, BadAssignment};
pub use layout::{GgufLayout, SplitPart};
pub use metadata::Metadata;
pub use names::{model_stem, part_name, part_paths, split_name};
pub use output::Output;
pub use reader::File;
pub use remote::RemoteHeader;
pub use tensor::{TensorInfo, TensorType, same_shape};
pub use value::{Array, Value};
pub use writer::{TensorSpec, Writer};

const MAGIC: &[u8; 4] = b"GGUF";
const VERSION: u32 = 3;
const ALIGNMENT: &str = "general.alignment";
const SPLIT_NO: &str = "split.no";
const SPLIT_COUNT: &str = "split.count";
const SPLIT_TENSORS: &str = "split.tensors.count";

/// The multiple of bytes at which tensors start. `None` if the metadata asks for an impossible one.
fn alignment(metadata: &Metadata) -> Option<usize> {
    let asked = metadata.get(ALIGNMENT).map_or(Some(32), Value::as_u64)?;
    (asked.is_power_of_two() && asked <= 1 << 30).then_some(asked as usize)
}
