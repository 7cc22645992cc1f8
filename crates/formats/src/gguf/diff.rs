//! Compares two GGUF files, tensor by tensor and key by key. Their order in a file does not count.

use std::collections::BTreeMap;
use std::iter::zip;

use serde::Serialize;

use super::{File, Metadata, TensorInfo, Value};

/// Compared bytes leave memory in steps of this size.
const STEP_BYTES: usize = 16 << 20;

#[derive(Debug, PartialEq, Serialize)]
pub struct TensorDiff<'a> {
    pub by_type: BTreeMap<&'static str, TypeSummary>,
    pub differences: Vec<TensorDifference<'a>>,
}

/// The tensors of one type. A tensor counts under its type in the first file that has it.
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct TypeSummary {
    pub tensors: usize,
    pub differing_tensors: usize,
    pub bytes: usize,
    /// Counted only where both files have the tensor, in the same type and shape.
    pub differing_bytes: usize,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct TensorDifference<'a> {
    pub name: &'a str,
    #[serde(flatten)]
    pub how: How<'a>,
}

#[derive(Debug, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum How<'a> {
    /// Only the first file has it.
    Missing,
    /// Only the second file has it.
    Extra,
    Shape {
        a: &'a [usize],
        b: &'a [usize],
    },
    Type {
        a: &'static str,
        b: &'static str,
    },
    /// `first_offset` counts from the tensor's start.
    Bytes {
        differing_bytes: usize,
        bytes: usize,
        share: f64,
        first_offset: usize,
    },
}

#[derive(Debug, PartialEq, Serialize)]
pub struct KeyDifference<'a> {
    pub key: &'a str,
    pub a: Option<&'a Value>,
    pub b: Option<&'a Value>,
}

pub fn tensors<'a>(a: &'a File, b: &'a File) -> TensorDiff<'a> {
    let in_a = a.tensors().iter().map(|ours| {
        (ours, b.tensor(&ours.name).map_or(Some(How::Missing), |theirs| compare((a, ours), (b, theirs))))
    });
    let extra = b.tensors().iter().filter(|theirs| a.tensor(&theirs.name).is_none());
    let mut diff = TensorDiff { by_type: BTreeMap::new(), differences: Vec::new() };
    for (tensor, how) in in_a.chain(extra.map(|theirs| (theirs, Some(How::Extra)))) {
        let summary = diff.by_type.entry(tensor.ty.name()).or_default();
        summary.tensors += 1;
        summary.bytes += tensor.bytes();
        summary.differing_tensors += usize::from(how.is_some());
        if let Some(How::Bytes { differing_bytes, .. }) = how {
            summary.differing_bytes += differing_bytes;
        }
        diff.differences.extend(how.map(|how| TensorDifference { name: &tensor.name, how }));
    }
    diff
}

fn compare<'a>((a, ours): (&File, &'a TensorInfo), (b, theirs): (&File, &'a TensorInfo)) -> Option<How<'a>> {
    if !super::same_shape(&ours.shape, &theirs.shape) {
        return Some(How::Shape { a: &ours.shape, b: &theirs.shape });
    }
    if ours.ty != theirs.ty {
        return Some(How::Type { a: ours.ty.name(), b: theirs.ty.name() });
    }
    let mut differing_bytes = 0;
    let mut first_offset = None;
    for (step, (x, y)) in zip(a.data(ours).chunks(STEP_BYTES), b.data(theirs).chunks(STEP_BYTES)).enumerate()
    {
        let start = step * STEP_BYTES;
        if x != y {
            differing_bytes += zip(x, y).filter(|(x, y)| x != y).count();
            first_offset = first_offset.or_else(|| zip(x, y).position(|(x, y)| x != y).map(|at| start + at));
        }
        a.release(ours, start..start + x.len());
        b.release(theirs, start..start + y.len());
    }
    let bytes = ours.bytes();
    let share = differing_bytes as f64 / ours.bytes() as f64;
    Some(How::Bytes { differing_bytes, bytes, share, first_offset: first_offset? })
}

/// The keys that only one file has, or that have another type or value.
pub fn keys<'a>(a: &'a Metadata, b: &'a Metadata) -> Vec<KeyDifference<'a>> {
    let all = a.iter().chain(b.iter().filter(|(key, _)| a.get(key).is_none()));
    let pairs = all.map(|(key, _)| KeyDifference { key, a: a.get(key), b: b.get(key) });
    pairs.filter(|pair| !matches!((pair.a, pair.b), (Some(a), Some(b)) if a.is_identical(b))).collect()
}
