//! The parts of a schema's normal form.

use serde_json::{Number as JsonNumber, Value as Json};

/// A union's place in its schema's table.
pub type UnionId = usize;
/// The union that every value fits.
pub const ANY: UnionId = 0;

#[derive(Clone, Debug)]
pub enum ValueShape {
    Any,
    /// Null and the two booleans are constants too.
    Const(Json),
    Number(NumberShape),
    Text(TextShape),
    Array(ArrayShape),
    Object(ObjectShape),
}

#[derive(Clone, Debug, Default)]
pub struct NumberShape {
    pub is_integer: bool,
    pub minimum: Option<Bound>,
    pub maximum: Option<Bound>,
    pub multiple_of: Vec<JsonNumber>,
}

#[derive(Clone, Copy, Debug)]
pub struct Bound {
    pub value: f64,
    pub is_exclusive: bool,
}

#[derive(Clone, Debug, Default)]
pub struct TextShape {
    /// Each must match the whole text. They have no anchors.
    pub patterns: Vec<String>,
    /// In characters.
    pub length: Count,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Count {
    pub least: u64,
    pub most: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct ArrayShape {
    /// The first items, each with its own union.
    pub prefix: Vec<UnionId>,
    pub rest: UnionId,
    pub length: Count,
}

#[derive(Clone, Debug)]
pub struct ObjectShape {
    pub properties: Vec<Property>,
    /// The entries whose keys are not among the properties. With none, the object is closed.
    pub extras: Vec<Extra>,
    /// Whether it has `properties`, and is open only because it does not say otherwise.
    pub lists_its_keys: bool,
    pub size: Count,
}

#[derive(Clone, Debug)]
pub struct Property {
    pub name: String,
    pub value: UnionId,
    pub is_required: bool,
}

#[derive(Clone, Debug)]
pub struct Extra {
    /// What the whole key matches. Without it, the key is any that no other entry matches.
    pub key: Option<String>,
    pub value: UnionId,
}

/// The narrowest name that JSON Schema has for a value's type.
pub fn type_name(value: &Json) -> &'static str {
    match value {
        Json::String(_) => "string",
        Json::Number(number) if number.as_f64().is_some_and(|x| x.fract() == 0.0) => "integer",
        Json::Number(_) => "number",
        Json::Bool(_) => "boolean",
        Json::Null => "null",
        Json::Array(_) => "array",
        Json::Object(_) => "object",
    }
}

impl ValueShape {
    /// `None` for [`ValueShape::Any`].
    pub fn type_name(&self) -> Option<&'static str> {
        match self {
            Self::Any => None,
            Self::Const(value) => Some(type_name(value)),
            Self::Number(number) => Some(if number.is_integer { "integer" } else { "number" }),
            Self::Text(_) => Some("string"),
            Self::Array(_) => Some("array"),
            Self::Object(_) => Some("object"),
        }
    }
}

impl Count {
    pub fn contains(self, count: usize) -> bool {
        self.least <= count as u64 && self.most.is_none_or(|most| count as u64 <= most)
    }

    pub fn is_empty(self) -> bool {
        self.most.is_some_and(|most| most < self.least)
    }

    pub fn cap(&mut self, most: u64) {
        self.most = Some(self.most.map_or(most, |earlier| earlier.min(most)));
    }

    /// What is left of it after `taken`.
    pub fn after(self, taken: usize) -> Self {
        let taken = taken as u64;
        Self {
            least: self.least.saturating_sub(taken),
            most: self.most.map(|most| most.saturating_sub(taken)),
        }
    }

    /// As a regular expression or Lark writes a repetition.
    pub fn braces(self) -> String {
        format!("{{{},{}}}", self.least, self.most.map(|most| most.to_string()).unwrap_or_default())
    }
}

impl TextShape {
    /// The patterns, and one more for the length if that is limited.
    pub fn all_patterns(&self) -> Vec<String> {
        let mut patterns = self.patterns.clone();
        if self.length != Count::default() {
            patterns.push(format!("(?s:.{})", self.length.braces()));
        }
        patterns
    }
}

impl ObjectShape {
    pub fn open() -> Self {
        let extras = vec![Extra { key: None, value: ANY }];
        Self { properties: Vec::new(), extras, lists_its_keys: false, size: Count::default() }
    }

    pub fn property(&self, name: &str) -> Option<&Property> {
        self.properties.iter().find(|property| property.name == name)
    }

    pub fn required_count(&self) -> usize {
        self.properties.iter().filter(|property| property.is_required).count()
    }
}
