//! The keywords for types, constants, numbers and strings, merged over the parts of an alternative.

use std::collections::HashSet;

use regex_automata::meta::Regex;
use serde_json::Value as Json;

use super::alternatives::{SchemaContext, keyword, says_nothing};
use super::shape::{Bound, Count, NumberShape, TextShape, type_name};
use super::{formats, pattern};

const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];
/// A bound past these only states the range of a machine's number, and would need hundreds of digits.
const LARGEST_INTEGER: f64 = 9e18;
const LARGEST_NUMBER: f64 = 1e15;

/// The types that `type` names. Some clients write them in capitals.
fn named_types(value: &Json) -> Option<Vec<&'static str>> {
    let known = |name: &Json| {
        TYPES.into_iter().find(|known| name.as_str().is_some_and(|name| name.eq_ignore_ascii_case(known)))
    };
    let names = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let mut types: Vec<_> = names.iter().map(known).collect::<Option<_>>()?;
    if types.contains(&"number") {
        types.push("integer");
    }
    Some(types)
}

/// The types that a `not` rules out, if that is all that it does.
fn negated_types(schema: &Json) -> Option<Vec<&'static str>> {
    if *schema == false {
        return Some(Vec::new());
    } else if says_nothing(schema) {
        return Some(TYPES.to_vec());
    }
    if schema.as_object()?.len() != 1 {
        return None;
    }
    let types = named_types(&schema["type"])?;
    let leaves_only_fractions = types.contains(&"integer") && !types.contains(&"number");
    (!leaves_only_fractions).then_some(types)
}

pub fn types<'a>(context: &mut SchemaContext<'a>, parts: &[&'a Json]) -> Vec<&'static str> {
    let mut types = TYPES.to_vec();
    for part in parts {
        if let Some(allowed) = context.get(part, "type", named_types) {
            types.retain(|name| allowed.contains(name));
        }
        if let Some(negated) = context.get(part, "not", negated_types) {
            types.retain(|name| !negated.contains(name));
        }
    }
    types
}

/// The values that every `enum` and `const` lists, if there is one.
pub fn constants<'a>(context: &mut SchemaContext<'a>, parts: &[&'a Json]) -> Option<Vec<&'a Json>> {
    let mut lists: Vec<&[Json]> = Vec::new();
    for part in parts {
        lists.extend(keyword(part, "const").map(std::slice::from_ref));
        lists.extend(context.get(part, "enum", Json::as_array).map(Vec::as_slice));
    }
    let (first, others) = lists.split_first()?;
    let mut values: Vec<&Json> = first.iter().collect();
    for list in others {
        let listed: HashSet<&Json> = list.iter().collect();
        values.retain(|value| listed.contains(value));
    }
    Some(values)
}

/// Those of `values` that the other keywords allow too.
pub fn allowed<'a>(
    context: &mut SchemaContext<'a>,
    parts: &[&'a Json],
    mut values: Vec<&'a Json>,
) -> Vec<&'a Json> {
    let types = types(context, parts);
    let text = Matcher::new(&text(context, parts));
    let number = number(context, parts, false);
    values.retain(|value| {
        types.contains(&type_name(value))
            && value.as_str().is_none_or(|value| text.matches(value))
            && value.as_f64().is_none_or(|value| number.contains(value))
    });
    values
}

pub fn count<'a>(
    context: &mut SchemaContext<'a>,
    parts: &[&'a Json],
    [least, most]: [&'static str; 2],
) -> Count {
    let whole = |value: &Json| value.as_f64().filter(|x| *x >= 0.0 && x.fract() == 0.0).map(|x| x as u64);
    let mut count = Count::default();
    for part in parts {
        count.least = count.least.max(context.get(part, least, whole).unwrap_or(0));
        // No reply is so long that it could pass such a limit.
        if let Some(most) = context.get(part, most, whole).filter(|&most| most < i32::MAX as u64) {
            count.cap(most);
        }
    }
    count
}

pub fn text<'a>(context: &mut SchemaContext<'a>, parts: &[&'a Json]) -> TextShape {
    let mut patterns = Vec::new();
    for part in parts {
        // A format that is not known only annotates.
        patterns.extend(part["format"].as_str().and_then(formats::pattern));
        patterns.extend(
            context
                .get(part, "pattern", |source| pattern::whole_matches(source.as_str()?))
                .into_iter()
                .flatten(),
        );
    }
    TextShape { patterns, length: count(context, parts, ["minLength", "maxLength"]) }
}

pub fn number<'a>(context: &mut SchemaContext<'a>, parts: &[&'a Json], is_integer: bool) -> NumberShape {
    let mut number = NumberShape { is_integer, ..NumberShape::default() };
    let largest = if is_integer { LARGEST_INTEGER } else { LARGEST_NUMBER };
    for part in parts {
        number.minimum = tightest(context, part, number.minimum, ["minimum", "exclusiveMinimum"], 1.0);
        number.maximum = tightest(context, part, number.maximum, ["maximum", "exclusiveMaximum"], -1.0);
        number.multiple_of.extend(context.get(part, "multipleOf", Json::as_number).cloned());
    }
    if let Some(minimum) = &mut number.minimum {
        minimum.value = minimum.value.max(-largest);
    }
    if let Some(maximum) = &mut number.maximum {
        maximum.value = maximum.value.min(largest);
    }
    number
}

/// `inward` is the direction in which a bound gets tighter.
fn tightest<'a>(
    context: &mut SchemaContext<'a>,
    part: &'a Json,
    earlier: Option<Bound>,
    [plain, exclusive]: [&'static str; 2],
    inward: f64,
) -> Option<Bound> {
    let mut bounds = Vec::from_iter(earlier);
    // Draft 4 has a flag beside the plain bound.
    if let Some(value) = context.get(part, plain, Json::as_f64) {
        bounds.push(Bound { value, is_exclusive: part[exclusive] == true });
    }
    if !part[exclusive].is_boolean()
        && let Some(value) = context.get(part, exclusive, Json::as_f64)
    {
        bounds.push(Bound { value, is_exclusive: true });
    }
    let by_value = |a: &Bound, b: &Bound| (a.value * inward).total_cmp(&(b.value * inward));
    bounds.into_iter().max_by(|a, b| by_value(a, b).then(a.is_exclusive.cmp(&b.is_exclusive)))
}

impl NumberShape {
    pub(super) fn contains(&self, value: f64) -> bool {
        let is_multiple = |step: f64| ((value / step).round() * step - value).abs() <= 1e-9 * value.abs();
        (!self.is_integer || value.fract() == 0.0)
            && self
                .minimum
                .is_none_or(|bound| bound.value < value || (bound.value == value && !bound.is_exclusive))
            && self
                .maximum
                .is_none_or(|bound| value < bound.value || (bound.value == value && !bound.is_exclusive))
            && self.multiple_of.iter().filter_map(serde_json::Number::as_f64).all(is_multiple)
    }

    /// Whether every number of this one is below every number of `other`.
    pub(super) fn is_below(&self, other: &Self) -> bool {
        let Some(top) = self.maximum else { return false };
        let Some(bottom) = other.minimum else { return false };
        top.value < bottom.value || (top.value == bottom.value && (top.is_exclusive || bottom.is_exclusive))
    }
}

/// Tests known strings against a [`TextShape`].
pub struct Matcher {
    patterns: Vec<Option<Regex>>,
    length: Count,
}

impl Matcher {
    pub fn new(text: &TextShape) -> Self {
        let compile = |pattern| Regex::new(&format!("^(?:{pattern})$")).ok();
        Self { patterns: text.patterns.iter().map(compile).collect(), length: text.length }
    }

    pub fn matches(&self, value: &str) -> bool {
        let is_matched =
            |pattern: &Option<Regex>| pattern.as_ref().is_some_and(|regex| regex.is_match(value));
        self.length.contains(value.chars().count()) && self.patterns.iter().all(is_matched)
    }
}
