//! Resolves `$ref`, `allOf`, `anyOf` and `oneOf`: the ways in which one value can fit several schemas at once.

use std::ptr;
use std::sync::LazyLock;

use percent_encoding::percent_decode_str;
use serde_json::{Value as Json, json};

/// Unions of unions multiply, so a small schema can be endless. A step is about one keyword or one property.
const MAX_STEPS: usize = 2_000_000;
const MAX_CHAINED_REFERENCES: usize = 32;

static NULL: LazyLock<Json> = LazyLock::new(|| json!({"type": "null"}));

/// A grammar cannot remember what these need.
const UNSUPPORTED: [&str; 10] = [
    "$dynamicRef",
    "$recursiveRef",
    "contains",
    "contentSchema",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "if",
    "unevaluatedItems",
    "unevaluatedProperties",
];
const COMBINING: [&str; 5] = ["$ref", "allOf", "anyOf", "nullable", "oneOf"];
/// Any keyword that is in none of these lists only annotates.
const LIMITING: [&str; 26] = [
    "additionalProperties",
    "const",
    "discriminator",
    "enum",
    "exclusiveMaximum",
    "exclusiveMinimum",
    "format",
    "items",
    "maxItems",
    "maxLength",
    "maxProperties",
    "maximum",
    "minItems",
    "minLength",
    "minProperties",
    "minimum",
    "multipleOf",
    "not",
    "pattern",
    "patternProperties",
    "prefixItems",
    "properties",
    "propertyNames",
    "required",
    "type",
    "uniqueItems",
];

pub struct TooLarge;

pub struct Unenforced<'a> {
    pub schema: &'a Json,
    pub keyword: &'static str,
}

/// What reading one document has found, and what it may still spend.
pub struct SchemaContext<'a> {
    document: &'a Json,
    steps: usize,
    /// The first such keyword.
    pub unenforced: Option<Unenforced<'a>>,
}

/// One way to fit: every part's own keywords hold.
#[derive(Clone, Default)]
pub struct Alternative<'a> {
    pub parts: Vec<&'a Json>,
    /// For each `oneOf` on the way, its schema and the branch that was taken.
    pub choices: Vec<(&'a Json, usize)>,
    pending: Vec<Pending<'a>>,
}

#[derive(Clone, Copy)]
enum Pending<'a> {
    Schema(&'a Json),
    /// A schema whose `nullable` has been dealt with.
    NotNull(&'a Json),
    Branches(&'a Json, &'static str),
}

/// Some clients write null for a keyword that they leave out.
pub fn keyword<'a>(schema: &'a Json, name: &str) -> Option<&'a Json> {
    schema.get(name).filter(|value| !value.is_null() || name == "const")
}

fn has_any(schema: &Json, names: &[&str]) -> bool {
    schema.as_object().is_some_and(|keywords| keywords.keys().any(|name| names.contains(&name.as_str())))
}

pub fn has_limits(schema: &Json) -> bool {
    has_any(schema, &LIMITING)
}

/// Whether every value fits it.
pub fn says_nothing(schema: &Json) -> bool {
    match schema {
        Json::Bool(fits) => *fits,
        Json::Object(_) => {
            ![&LIMITING[..], &COMBINING, &UNSUPPORTED].iter().any(|names| has_any(schema, names))
        }
        _ => false,
    }
}

impl<'a> SchemaContext<'a> {
    pub fn new(document: &'a Json) -> Self {
        Self { document, steps: 0, unenforced: None }
    }

    pub fn spend(&mut self, steps: usize) -> Result<(), TooLarge> {
        self.steps += steps;
        if self.steps > MAX_STEPS { Err(TooLarge) } else { Ok(()) }
    }

    pub fn leave_out(&mut self, schema: &'a Json, keyword: &'static str) {
        self.unenforced.get_or_insert(Unenforced { schema, keyword });
    }

    /// A keyword's value, if `read` takes it. One that it does not take is left out.
    pub fn get<T>(
        &mut self,
        schema: &'a Json,
        name: &'static str,
        read: impl FnOnce(&'a Json) -> Option<T>,
    ) -> Option<T> {
        let value = read(keyword(schema, name)?);
        if value.is_none() {
            self.leave_out(schema, name);
        }
        value
    }

    fn referent(&self, reference: &Json) -> Option<&'a Json> {
        let pointer = percent_decode_str(reference.as_str()?.strip_prefix('#')?).decode_utf8().ok()?;
        self.document.pointer(&pointer)
    }

    /// What a schema names, if it is only a reference. So every use of a definition shares one union.
    pub fn followed(&self, mut schema: &'a Json) -> &'a Json {
        for _ in 0..MAX_CHAINED_REFERENCES {
            let says_more =
                [&LIMITING[..], &COMBINING[1..], &UNSUPPORTED].iter().any(|names| has_any(schema, names));
            match self.referent(&schema["$ref"]) {
                Some(named) if !says_more => schema = named,
                _ => break,
            }
        }
        schema
    }

    pub fn alternatives(&mut self, schemas: &[&'a Json]) -> Result<Vec<Alternative<'a>>, TooLarge> {
        let pending = schemas.iter().rev().map(|schema| Pending::Schema(schema)).collect();
        let mut unfinished = vec![Alternative { pending, ..Alternative::default() }];
        let mut finished = Vec::new();
        while let Some(mut alternative) = unfinished.pop() {
            self.spend(1 + alternative.parts.len())?;
            match alternative.pending.pop() {
                None => finished.push(alternative),
                Some(Pending::Schema(Json::Bool(false))) => {}
                Some(Pending::Schema(schema)) if schema["nullable"] == true => {
                    unfinished.push(alternative.then(Pending::Schema(&NULL)));
                    unfinished.push(alternative.then(Pending::NotNull(schema)));
                }
                Some(Pending::Schema(schema) | Pending::NotNull(schema)) => {
                    self.add(&mut alternative, schema);
                    unfinished.push(alternative);
                }
                Some(Pending::Branches(schema, name)) => {
                    let branches = schema[name].as_array().map_or(&[][..], Vec::as_slice);
                    self.spend(branches.len() * (alternative.parts.len() + alternative.pending.len()))?;
                    for (nth, branch) in branches.iter().enumerate().rev() {
                        let mut taken = alternative.then(Pending::Schema(branch));
                        if name == "oneOf" {
                            taken.choices.push((schema, nth));
                        }
                        unfinished.push(taken);
                    }
                }
            }
        }
        Ok(finished)
    }

    fn add(&mut self, alternative: &mut Alternative<'a>, schema: &'a Json) {
        if *schema == true || alternative.parts.iter().any(|part| ptr::eq(*part, schema)) {
            return;
        }
        if !schema.is_object() {
            return self.leave_out(schema, "type");
        }
        alternative.parts.push(schema);
        if let Some(name) = UNSUPPORTED.into_iter().find(|name| keyword(schema, name).is_some()) {
            self.leave_out(schema, name);
        }
        for name in ["oneOf", "anyOf"] {
            if self.get(schema, name, Json::as_array).is_some() {
                alternative.pending.push(Pending::Branches(schema, name));
            }
        }
        if let Some(all) = self.get(schema, "allOf", Json::as_array) {
            alternative.pending.extend(all.iter().rev().map(Pending::Schema));
        }
        let named = self.referent(&schema["$ref"]);
        if let Some(named) = self.get(schema, "$ref", |_| named) {
            alternative.pending.push(Pending::Schema(named));
        }
    }
}

impl<'a> Alternative<'a> {
    fn then(&self, next: Pending<'a>) -> Self {
        let mut longer = self.clone();
        longer.pending.push(next);
        longer
    }
}
