//! A JSON Schema in a normal form, from which every syntax's grammar and every parser's types come.
//!
//! References, `allOf` and the keywords of each draft are resolved here, once. What is left is a table of unions.
//! Invariant: unless [`Schema::check`] fails, every value of this form is valid under the schema. A keyword that
//! cannot be enforced is left out alone, and frees nothing else.

mod alternatives;
mod formats;
mod pattern;
mod read;
mod scalars;
mod shape;
mod simplify;

use std::sync::LazyLock;

use serde_json::{Value as Json, json};

use self::alternatives::Unenforced;
pub use self::shape::{
    ANY, ArrayShape, Count, NumberShape, ObjectShape, Property, TextShape, UnionId, ValueShape, type_name,
};
use crate::{Error, Result};

static OBJECT: LazyLock<Json> = LazyLock::new(|| json!({"type": "object"}));

#[derive(Clone, Debug)]
pub struct Schema {
    unions: Vec<Vec<ValueShape>>,
    root: UnionId,
    fault: Option<SchemaFault>,
}

#[derive(Clone, Debug)]
enum SchemaFault {
    Keyword { path: String, keyword: &'static str },
    TooLarge,
    Unsatisfiable,
}

impl Schema {
    pub fn new(document: &Json) -> Self {
        Self::read(document, &[document]).unwrap_or_else(|fault| Self::in_place_of(fault, ValueShape::Any))
    }

    /// The schema of a tool's arguments, which are always an object.
    pub fn of_parameters(document: &Json) -> Self {
        let mut schema = Self::read(document, &[document, &OBJECT])
            .unwrap_or_else(|fault| Self::in_place_of(fault, ValueShape::Object(ObjectShape::open())));
        // A model that is free to add keys seldom stops. The root gets a union of its own, since it may be named inside.
        let mut shapes = schema.shapes(schema.root).to_vec();
        for shape in &mut shapes {
            if let ValueShape::Object(object) = shape
                && object.lists_its_keys
            {
                object.extras.clear();
            }
        }
        schema.root = schema.unions.len();
        schema.unions.push(shapes);
        schema
    }

    fn read(document: &Json, roots: &[&Json]) -> Result<Self, SchemaFault> {
        let mut read = read::read(document, roots).map_err(|_| SchemaFault::TooLarge)?;
        simplify::simplify(&mut read).map_err(|_| SchemaFault::TooLarge)?;
        let fault = read.unenforced.map(|Unenforced { schema, keyword }| SchemaFault::Keyword {
            path: format!("#{}", path_to(schema, document).unwrap_or_default()),
            keyword,
        });
        if read.unions[read.root].is_empty() {
            return Err(fault.unwrap_or(SchemaFault::Unsatisfiable));
        }
        Ok(Self { unions: read.unions, root: read.root, fault })
    }

    fn in_place_of(fault: SchemaFault, shape: ValueShape) -> Self {
        Self { unions: vec![vec![ValueShape::Any], vec![shape]], root: 1, fault: Some(fault) }
    }

    /// Fails if a part of the schema is not enforced. `owner` names the schema in the error.
    pub fn check(&self, owner: &str) -> Result<()> {
        let owner = owner.to_owned();
        match self.fault.clone() {
            None => Ok(()),
            Some(SchemaFault::Keyword { path, keyword }) => {
                Err(Error::Keyword { owner, path, keyword: keyword.into() })
            }
            Some(SchemaFault::TooLarge) => {
                let reason =
                    "it has too many parts, or too many ways to combine them. Make it smaller".into();
                Err(Error::Grammar { owner, reason })
            }
            Some(SchemaFault::Unsatisfiable) => {
                Err(Error::Grammar { owner, reason: "no value fits it".into() })
            }
        }
    }

    pub fn root(&self) -> &[ValueShape] {
        self.shapes(self.root)
    }

    /// A value fits a union if it has any of these shapes.
    pub fn shapes(&self, union: UnionId) -> &[ValueShape] {
        &self.unions[union]
    }

    /// For a tool: keeps only which parameters there are, and which of them are strings.
    pub fn names_only(&self) -> Self {
        const TEXT: UnionId = 1;
        let loosen = |property: &Property| {
            let is_text = self.shapes(property.value).iter().all(|shape| shape.type_name() == Some("string"));
            Property { value: if is_text { TEXT } else { ANY }, ..property.clone() }
        };
        let root = self.root().iter().map(|shape| match shape {
            ValueShape::Object(object) if !object.properties.is_empty() => ValueShape::Object(ObjectShape {
                properties: object.properties.iter().map(loosen).collect(),
                extras: Vec::new(),
                ..ObjectShape::open()
            }),
            _ => ValueShape::Object(ObjectShape::open()),
        });
        Self {
            unions: vec![vec![ValueShape::Any], vec![ValueShape::Text(TextShape::default())], root.collect()],
            root: 2,
            fault: None,
        }
    }
}

/// The JSON pointer of a value that is inside `within`.
fn path_to(target: &Json, within: &Json) -> Option<String> {
    if std::ptr::eq(target, within) {
        return Some(String::new());
    }
    match within {
        Json::Object(entries) => entries.iter().find_map(|(key, inner)| {
            let rest = path_to(target, inner)?;
            Some(format!("/{key}{rest}"))
        }),
        Json::Array(items) => items.iter().enumerate().find_map(|(index, inner)| {
            let rest = path_to(target, inner)?;
            Some(format!("/{index}{rest}"))
        }),
        _ => None,
    }
}
