//! The header of one safetensors file.

use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::raw::Raw;
use super::{Bytes, Element, ShardContents, unreadable};
use crate::Error;

/// The limit of the format's own library.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The tensors are in the order of their names.
pub(super) fn read(file: &Arc<dyn Bytes>) -> Result<ShardContents, Error> {
    let damaged = |cause: &str| {
        Error::wrong_format(file.path(), "a whole safetensors file", format!("{cause}. Download it again"))
    };
    let size = file.size();
    let cut = || damaged(&format!("its {size} bytes are not what its header counts, so it may be cut short"));
    let length = u64::from_le_bytes(file.read(0..size.min(8))?[..].try_into().map_err(|_| cut())?);
    if length > MAX_HEADER_BYTES {
        return Err(damaged("it does not start with the length of a header"));
    }
    let start = 8 + length;
    let data_bytes = size.checked_sub(start).ok_or_else(cut)?;
    let header: Metadata = serde_json::from_slice(&file.read(8..start)?)
        .map_err(|error| damaged(&format!("its header is damaged: {error}")))?;
    file.release(0..start);
    if header.data_len() as u64 != data_bytes {
        return Err(cut());
    }

    let mut tensors = Vec::new();
    for (name, info) in header.tensors() {
        let mut shape = info.shape.clone();
        let element = match (info.dtype, shape.last_mut()) {
            // Pairs of four-bit floats, which most files declare as bytes.
            (Dtype::F4, Some(width)) if width.is_multiple_of(2) => {
                *width /= 2;
                Element::U8
            }
            (dtype, _) => element(dtype).ok_or_else(|| {
                let reason = format!("`{name}` has type {dtype}. Save the model again in bf16");
                unreadable(file.path(), reason)
            })?,
        };
        let start = start + info.data_offsets.0 as u64;
        tensors.push((name, Raw { file: file.clone(), start, element, shape, strides: None }));
    }
    tensors.sort_by(|a, b| a.0.cmp(&b.0));
    let format = header.metadata().as_ref().and_then(|metadata| metadata.get("format"));
    Ok(ShardContents { tensors, is_mlx: format.is_some_and(|format| format == "mlx") })
}

fn element(dtype: Dtype) -> Option<Element> {
    Some(match dtype {
        Dtype::F64 => Element::F64,
        Dtype::F32 => Element::F32,
        Dtype::F16 => Element::F16,
        Dtype::BF16 => Element::BF16,
        Dtype::F8_E4M3 => Element::E4M3,
        Dtype::F8_E5M2 => Element::E5M2,
        Dtype::F8_E8M0 => Element::E8M0,
        Dtype::I64 => Element::I64,
        Dtype::I32 => Element::I32,
        Dtype::I16 => Element::I16,
        Dtype::I8 => Element::I8,
        Dtype::U64 => Element::U64,
        Dtype::U32 => Element::U32,
        Dtype::U16 => Element::U16,
        Dtype::U8 => Element::U8,
        Dtype::BOOL => Element::Bool,
        _ => return None,
    })
}
