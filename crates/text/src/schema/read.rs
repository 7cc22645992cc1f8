//! Builds the table of unions. Each stands for a set of schemas that one value must fit, so recursion ends.

use std::collections::{HashMap, HashSet};
use std::ptr;

use serde_json::Value as Json;

use super::alternatives::{SchemaContext, TooLarge, Unenforced, has_limits, keyword, says_nothing};
use super::pattern;
use super::scalars::{self, Matcher};
use super::shape::{ANY, ArrayShape, Count, Extra, ObjectShape, Property, TextShape, UnionId, ValueShape};

/// The unions as they were read, with what can be settled only once all are there.
pub struct UnionTable<'a> {
    pub unions: Vec<Vec<ValueShape>>,
    pub root: UnionId,
    pub unenforced: Option<Unenforced<'a>>,
    /// The shapes that came through a `oneOf`.
    pub chosen: Vec<ChosenShape<'a>>,
    /// The arrays with `uniqueItems`: the union, the shape's place in it, and the schema.
    pub sets: Vec<(UnionId, usize, &'a Json)>,
}

pub struct ChosenShape<'a> {
    pub union: UnionId,
    pub shape: usize,
    pub choices: Vec<(&'a Json, usize)>,
}

struct SchemaReader<'a> {
    context: SchemaContext<'a>,
    /// By id: the schemas that each union stands for.
    sets: Vec<Vec<&'a Json>>,
    ids: HashMap<Vec<*const Json>, UnionId>,
}

/// What `propertyNames` allows.
enum KeySet<'a> {
    Listed(Vec<&'a str>),
    /// With no pattern, any.
    Matching(Option<String>),
}

/// One of a schema's `patternProperties`.
struct KeyPattern<'a> {
    part: &'a Json,
    pattern: String,
    matcher: Matcher,
    value: &'a Json,
}

pub fn read<'a>(document: &'a Json, roots: &[&'a Json]) -> Result<UnionTable<'a>, TooLarge> {
    let mut reader =
        SchemaReader { context: SchemaContext::new(document), sets: vec![Vec::new()], ids: HashMap::new() };
    let root = reader.union(roots.iter().copied());
    let mut table =
        UnionTable { unions: Vec::new(), root, unenforced: None, chosen: Vec::new(), sets: Vec::new() };
    while let Some(set) = reader.sets.get(table.unions.len()).cloned() {
        let union = table.unions.len();
        let mut shapes = Vec::new();
        for alternative in reader.context.alternatives(&set)? {
            let unique = alternative.parts.iter().find(|part| part["uniqueItems"] == true);
            for shape in reader.shapes(&alternative.parts)? {
                if !alternative.choices.is_empty() {
                    table.chosen.push(ChosenShape {
                        union,
                        shape: shapes.len(),
                        choices: alternative.choices.clone(),
                    });
                }
                if matches!(shape, ValueShape::Array(_))
                    && let Some(part) = unique
                {
                    table.sets.push((union, shapes.len(), part));
                }
                shapes.push(shape);
            }
        }
        table.unions.push(shapes);
    }
    table.unenforced = reader.context.unenforced;
    Ok(table)
}

impl<'a> SchemaReader<'a> {
    /// The union for a value that must fit all of these. It is read later.
    fn union(&mut self, schemas: impl IntoIterator<Item = &'a Json>) -> UnionId {
        let mut set: Vec<&Json> = Vec::new();
        for schema in schemas.into_iter().map(|schema| self.context.followed(schema)) {
            if !says_nothing(schema) && !set.iter().any(|known| ptr::eq(*known, schema)) {
                set.push(schema);
            }
        }
        if set.is_empty() {
            return ANY;
        }
        let addresses = set.iter().map(|schema| ptr::from_ref(*schema)).collect();
        *self.ids.entry(addresses).or_insert_with(|| {
            self.sets.push(set);
            self.sets.len() - 1
        })
    }

    fn shapes(&mut self, parts: &[&'a Json]) -> Result<Vec<ValueShape>, TooLarge> {
        if !parts.iter().any(|part| has_limits(part)) {
            return Ok(vec![ValueShape::Any]);
        }
        let patterns = parts.iter().filter_map(|part| part["pattern"].as_str());
        self.context.spend(patterns.map(str::len).sum())?;
        if let Some(values) = scalars::constants(&mut self.context, parts) {
            self.context.spend(values.len())?;
            let values = scalars::allowed(&mut self.context, parts, values);
            return Ok(values.into_iter().cloned().map(ValueShape::Const).collect());
        }
        let types = scalars::types(&mut self.context, parts);
        let mut shapes = Vec::new();
        for &name in &types {
            match name {
                "null" => shapes.push(ValueShape::Const(Json::Null)),
                "boolean" => shapes.extend([true, false].map(|value| ValueShape::Const(value.into()))),
                "integer" if types.contains(&"number") => {}
                "integer" | "number" => {
                    shapes.push(ValueShape::Number(scalars::number(
                        &mut self.context,
                        parts,
                        name == "integer",
                    )));
                }
                "string" => shapes.push(ValueShape::Text(scalars::text(&mut self.context, parts))),
                "array" => shapes.push(ValueShape::Array(self.array(parts)?)),
                _ => shapes.extend(self.object(parts)?.map(ValueShape::Object)),
            }
        }
        Ok(shapes)
    }

    fn array(&mut self, parts: &[&'a Json]) -> Result<ArrayShape, TooLarge> {
        let mut tuples = Vec::new();
        for &part in parts {
            // Before draft 2020, `items` was the prefix and `additionalItems` the rest.
            tuples.push(match part["items"].as_array() {
                Some(prefix) => (prefix.as_slice(), keyword(part, "additionalItems")),
                None => {
                    let prefix = self.context.get(part, "prefixItems", Json::as_array);
                    (prefix.map_or(&[][..], Vec::as_slice), keyword(part, "items"))
                }
            });
        }
        let longest = tuples.iter().map(|(prefix, _)| prefix.len()).max().unwrap_or(0);
        self.context.spend(longest * parts.len())?;
        let mut item =
            |index: usize| self.union(tuples.iter().filter_map(|(prefix, rest)| prefix.get(index).or(*rest)));
        let prefix = (0..longest).map(&mut item).collect();
        let rest = item(longest);
        Ok(ArrayShape {
            prefix,
            rest,
            length: scalars::count(&mut self.context, parts, ["minItems", "maxItems"]),
        })
    }

    /// `None` if it requires a key that it does not allow.
    fn object(&mut self, parts: &[&'a Json]) -> Result<Option<ObjectShape>, TooLarge> {
        let mut names: Vec<&str> = Vec::new();
        let mut required: Vec<&str> = Vec::new();
        for part in parts {
            let declared = self.context.get(part, "properties", Json::as_object);
            names.extend(declared.into_iter().flat_map(|declared| declared.keys().map(String::as_str)));
            let listed =
                |value: &'a Json| value.as_array()?.iter().map(Json::as_str).collect::<Option<Vec<_>>>();
            required.extend(self.context.get(part, "required", listed).into_iter().flatten());
            // pydantic needs a union's tag, even where the tag has a default and so is not in `required`.
            required.extend(part["discriminator"]["propertyName"].as_str());
        }
        let keys = self.keys(parts)?;
        if let KeySet::Listed(listed) = &keys {
            names.extend(listed);
        }
        names.extend(&required);
        let is_allowed = keys.test();
        if !required.iter().all(|name| is_allowed(name)) {
            return Ok(None);
        }
        let mut seen = HashSet::new();
        names.retain(|name| is_allowed(name) && seen.insert(*name));

        let patterns = self.key_patterns(parts)?;
        self.context.spend(names.len() * (parts.len() + patterns.len()))?;
        let required: HashSet<&str> = required.into_iter().collect();
        let mut properties = Vec::new();
        for name in names {
            let value = self.union(parts.iter().flat_map(|part| schemas_of_key(part, &patterns, name)));
            properties.push(Property { name: name.to_owned(), value, is_required: required.contains(name) });
        }

        let says = |name| parts.iter().any(|part| keyword(part, name).is_some());
        let size = scalars::count(&mut self.context, parts, ["minProperties", "maxProperties"]);
        let lists_its_keys = says("properties")
            && !says("additionalProperties")
            && patterns.is_empty()
            && size == Count::default();
        Ok(Some(ObjectShape {
            properties,
            extras: self.extras(parts, &keys, &patterns),
            lists_its_keys,
            size,
        }))
    }

    fn extras(&mut self, parts: &[&'a Json], keys: &KeySet, patterns: &[KeyPattern<'a>]) -> Vec<Extra> {
        let KeySet::Matching(key) = keys else { return Vec::new() };
        let additional = |part: &&'a Json| keyword(part, "additionalProperties");
        let mut extras = Vec::new();
        for pattern in patterns {
            if key.is_some() || !ptr::eq(pattern.part, patterns[0].part) {
                self.context.leave_out(pattern.part, "patternProperties");
                continue;
            }
            let others = parts.iter().filter(|part| !ptr::eq(**part, pattern.part)).filter_map(additional);
            let value = self.union([pattern.value].into_iter().chain(others));
            extras.push(Extra { key: Some(pattern.pattern.clone()), value });
        }
        // pydantic writes a dictionary whose keys have a pattern with nothing about other keys, and takes none.
        if extras.is_empty() || parts.iter().any(|part| additional(part).is_some()) {
            extras.push(Extra { key: key.clone(), value: self.union(parts.iter().filter_map(additional)) });
        }
        extras
    }

    fn key_patterns(&mut self, parts: &[&'a Json]) -> Result<Vec<KeyPattern<'a>>, TooLarge> {
        // Compiling a pattern costs as much as reading this many keywords.
        const STEPS: usize = 1000;
        let mut patterns = Vec::new();
        for &part in parts {
            for (source, value) in
                self.context.get(part, "patternProperties", Json::as_object).into_iter().flatten()
            {
                self.context.spend(STEPS + source.len())?;
                let Some(Ok([pattern])) = pattern::whole_matches(source).map(<[String; 1]>::try_from) else {
                    self.context.leave_out(part, "patternProperties");
                    continue;
                };
                let matcher =
                    Matcher::new(&TextShape { patterns: vec![pattern.clone()], length: Count::default() });
                patterns.push(KeyPattern { part, pattern, matcher, value });
            }
        }
        Ok(patterns)
    }

    fn keys(&mut self, parts: &[&'a Json]) -> Result<KeySet<'a>, TooLarge> {
        let Some(&owner) = parts.iter().find(|part| keyword(part, "propertyNames").is_some()) else {
            return Ok(KeySet::Matching(None));
        };
        let schemas: Vec<_> = parts.iter().filter_map(|part| keyword(part, "propertyNames")).collect();
        let mut listed = Vec::new();
        let mut patterns = Vec::new();
        let alternatives = self.context.alternatives(&schemas)?;
        for alternative in &alternatives {
            let parts = &alternative.parts;
            if let Some(values) = scalars::constants(&mut self.context, parts) {
                let values = scalars::allowed(&mut self.context, parts, values);
                listed.extend(values.into_iter().filter_map(Json::as_str));
                continue;
            }
            match <[String; 1]>::try_from(scalars::text(&mut self.context, parts).all_patterns()) {
                Ok([pattern]) => patterns.push(pattern),
                Err(several) => {
                    if !several.is_empty() {
                        self.context.leave_out(owner, "propertyNames");
                    }
                    return Ok(KeySet::Matching(None));
                }
            }
        }
        if patterns.is_empty() {
            return Ok(KeySet::Listed(listed));
        }
        patterns.extend(listed.into_iter().map(regex_syntax::escape));
        Ok(KeySet::Matching(Some(patterns.join("|"))))
    }
}

impl KeySet<'_> {
    fn test(&self) -> Box<dyn Fn(&str) -> bool + '_> {
        match self {
            Self::Listed(listed) => {
                let listed: HashSet<&str> = listed.iter().copied().collect();
                Box::new(move |name| listed.contains(name))
            }
            Self::Matching(pattern) => {
                let patterns = pattern.iter().cloned().collect();
                let matcher = Matcher::new(&TextShape { patterns, length: Count::default() });
                Box::new(move |name| matcher.matches(name))
            }
        }
    }
}

/// What one part says of the value under a key.
fn schemas_of_key<'a>(part: &'a Json, patterns: &[KeyPattern<'a>], name: &str) -> Vec<&'a Json> {
    let mut schemas = Vec::from_iter(part["properties"].get(name));
    let own = patterns.iter().filter(|pattern| ptr::eq(pattern.part, part));
    schemas.extend(own.filter(|pattern| pattern.matcher.matches(name)).map(|pattern| pattern.value));
    if schemas.is_empty() {
        schemas.extend(keyword(part, "additionalProperties"));
    }
    schemas
}
