//! The three places where a description's tensors can be: a checkpoint, a GGUF file, or nowhere yet.

use std::ops::Range;
use std::sync::Arc;

use hf2q_formats::gguf::{self, TensorInfo};
use hf2q_formats::safetensors::Checkpoint;
use hf2q_graph::{Weight, WeightBytes};

use crate::Error;
use crate::tensors::{Origin, Row, Store};

fn missing(name: &str) -> Error {
    Error::MissingTensor { name: name.to_owned() }
}

fn check_shape(name: &str, found: &[usize], row: &Row) -> Result<(), Error> {
    if !gguf::same_shape(found, &row.shape) {
        return Err(Error::WrongShape {
            name: name.to_owned(),
            found: found.to_vec(),
            expected: row.shape.clone(),
        });
    }
    Ok(())
}

/// No tensors at all: there is whatever the config calls for.
pub struct ConfigAlone;

impl Store for ConfigAlone {
    type Weight = ();

    fn name_of<'r>(&self, _row: &'r Row) -> Option<&'r str> {
        None
    }

    fn has(&self, _row: &Row, expected: bool) -> bool {
        expected
    }

    fn bind(&self, _row: &Row) -> Result<(), Error> {
        Ok(())
    }

    fn names(&self) -> Vec<&str> {
        Vec::new()
    }
}

impl Store for Checkpoint {
    type Weight = ();

    fn name_of<'r>(&self, row: &'r Row) -> Option<&'r str> {
        if let Origin::Checkpoint { name, .. } = &row.origin { Some(name) } else { None }
    }

    fn has(&self, row: &Row, _expected: bool) -> bool {
        self.name_of(row).is_some_and(|name| self.tensors().contains_key(name))
    }

    fn bind(&self, row: &Row) -> Result<(), Error> {
        let Some(name) = self.name_of(row) else { return Ok(()) };
        let tensor = self.tensors().get(name).ok_or_else(|| missing(name))?;
        if tensor.block_type().is_none() {
            return Err(Error::WrongType { name: name.to_owned(), found: tensor.type_name() });
        }
        check_shape(name, &tensor.shape, row)
    }

    fn names(&self) -> Vec<&str> {
        self.tensors().keys().map(String::as_str).collect()
    }
}

pub struct GgufStore<'a>(pub &'a Arc<gguf::File>);

impl Store for GgufStore<'_> {
    type Weight = Weight;

    fn name_of<'r>(&self, row: &'r Row) -> Option<&'r str> {
        Some(&row.name)
    }

    fn has(&self, row: &Row, _expected: bool) -> bool {
        self.0.tensor(&row.name).is_some()
    }

    fn bind(&self, row: &Row) -> Result<Weight, Error> {
        let tensor = self.0.tensor(&row.name).ok_or_else(|| missing(&row.name))?;
        check_shape(&row.name, &tensor.shape, row)?;
        let columns = row.shape.last().copied().unwrap_or(1);
        let ty = tensor.block_type()?;
        if !columns.is_multiple_of(ty.block_len()) {
            return Err(Error::unsupported(format!("rows of {columns} in {ty}, in `{}`", row.name)));
        }
        let bytes = MappedTensor { file: Arc::clone(self.0), tensor: tensor.clone() };
        Ok(Weight::new(&row.name, ty, [tensor.elements() / columns, columns], bytes))
    }

    fn values(&self, row: &Row) -> Result<Option<Vec<f32>>, Error> {
        self.has(row, false).then(|| self.bind(row).map(|weight| weight.decode())).transpose()
    }

    fn names(&self) -> Vec<&str> {
        self.0.tensors().iter().map(|tensor| tensor.name.as_str()).collect()
    }
}

struct MappedTensor {
    file: Arc<gguf::File>,
    tensor: TensorInfo,
}

impl WeightBytes for MappedTensor {
    fn bytes(&self) -> &[u8] {
        self.file.data(&self.tensor)
    }

    fn release(&self, range: Range<usize>) {
        self.file.release(&self.tensor, range);
    }
}
