//! NumPy's `.npy` files, for comparing activations with a reference.

use std::path::Path;

use hf2q_quant::BlockType;

use crate::mapped::Mapped;
use crate::{Error, atomic};

const MAGIC: &[u8] = b"\x93NUMPY";

/// Writes `values` as an f32 array in row-major order.
///
/// # Panics
/// If `shape` does not count the values.
pub fn write(path: &Path, shape: &[usize], values: &[f32]) -> Result<(), Error> {
    assert_eq!(shape.iter().product::<usize>(), values.len(), "shape {shape:?}");
    let axes: String = shape.iter().map(|axis| format!("{axis},")).collect();
    let header = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({axes}), }}");
    let before = MAGIC.len() + 4;
    let start = (before + header.len() + 1).next_multiple_of(64);

    let mut bytes = [MAGIC, &[1, 0], &((start - before) as u16).to_le_bytes(), header.as_bytes()].concat();
    bytes.resize(start - 1, b' ');
    bytes.push(b'\n');
    bytes.resize(start + size_of_val(values), 0);
    BlockType::F32.encode(values, &mut bytes[start..]);
    atomic::write(path, &bytes)
}

/// The shape and the values of an array of f16, f32 or f64.
pub fn read(path: &Path) -> Result<(Vec<usize>, Vec<f32>), Error> {
    parse(&Mapped::open(path)?).map_err(|reason| Error::wrong_format(path, "an .npy array of floats", reason))
}

fn parse(bytes: &[u8]) -> Result<(Vec<usize>, Vec<f32>), String> {
    let (header, data) = split(bytes).ok_or("it has no .npy header")?;
    let field = |name: &str, open: char, close: char| {
        let value = header.split_once(name).and_then(|(_, rest)| rest.split_once(open)?.1.split_once(close));
        value.map(|(value, _)| value.trim()).ok_or(format!("its header has no {name}"))
    };
    if field("'fortran_order'", ':', ',')? != "False" {
        return Err("it is in column-major order; save `numpy.ascontiguousarray(x)`".into());
    }
    let axes = field("'shape'", '(', ')')?.split(',').map(str::trim).filter(|axis| !axis.is_empty());
    let shape: Vec<usize> =
        axes.map(str::parse).collect::<Result<_, _>>().map_err(|_| "its shape is damaged")?;
    let width = match field("'descr'", '\'', '\'')? {
        "<f2" => 2,
        "<f4" => 4,
        "<f8" => 8,
        other => return Err(format!("its type is `{other}`; save `x.astype(numpy.float32)`")),
    };
    if shape.iter().try_fold(width, |bytes: usize, axis| bytes.checked_mul(*axis)) != Some(data.len()) {
        return Err(format!("its {} bytes of data do not match its shape, {shape:?}", data.len()));
    }
    let mut values = vec![0.0; data.len() / width];
    match width {
        2 => BlockType::F16.decode(data, &mut values),
        4 => BlockType::F32.decode(data, &mut values),
        _ => std::iter::zip(&mut values, data.as_chunks().0)
            .for_each(|(x, b)| *x = f64::from_le_bytes(*b) as f32),
    }
    Ok((shape, values))
}

fn split(bytes: &[u8]) -> Option<(&str, &[u8])> {
    let ([major, _], rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
    let (length, rest) = rest.split_at_checked(if *major == 1 { 2 } else { 4 })?;
    let (header, data) = rest.split_at_checked(crate::little_endian(length) as usize)?;
    Some((str::from_utf8(header).ok()?, data))
}
