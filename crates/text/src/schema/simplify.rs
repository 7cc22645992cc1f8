//! Settles what depends on other unions: shapes that no value has, `oneOf`, and `uniqueItems`.

use std::ptr;

use serde_json::Value as Json;

use super::alternatives::{TooLarge, Unenforced};
use super::read::{ChosenShape, UnionTable};
use super::scalars::Matcher;
use super::shape::{ANY, ArrayShape, Count, ObjectShape, UnionId, ValueShape};

/// A set is enforced by listing its arrays. All the orders of five items are 326.
const MAX_LISTED_ARRAYS: usize = 400;
/// How deep inside two branches of a `oneOf` the difference between them may be.
const MAX_DEPTH: usize = 4;
const MAX_COMPARISONS: usize = 20_000_000;

pub fn simplify(table: &mut UnionTable) -> Result<(), TooLarge> {
    let mut comparer = Comparer { unions: &table.unions, comparisons: 0 };
    let inhabited = inhabited(&table.unions, &mut comparer.comparisons)?;
    let overlapping = comparer.overlapping_one_of(&table.chosen, &inhabited);
    if comparer.comparisons > MAX_COMPARISONS {
        return Err(TooLarge);
    }
    if let Some(schema) = overlapping {
        table.unenforced.get_or_insert(Unenforced { schema, keyword: "oneOf" });
    }
    // From the last, so that the places of earlier shapes hold.
    for &(union, place, schema) in table.sets.iter().rev() {
        let ValueShape::Array(array) = &table.unions[union][place] else { continue };
        if array.length.most.is_some_and(|most| most <= 1) {
            continue;
        }
        match sets_of(array, &table.unions) {
            Some(sets) => drop(table.unions[union].splice(place..=place, sets)),
            None => drop(table.unenforced.get_or_insert(Unenforced { schema, keyword: "uniqueItems" })),
        }
    }
    for shapes in &mut table.unions {
        shapes.retain(|shape| has_value(shape, &inhabited));
        for shape in shapes {
            trim(shape, &inhabited);
        }
    }
    Ok(())
}

/// Which unions have a finite value.
fn inhabited(unions: &[Vec<ValueShape>], work: &mut usize) -> Result<Vec<bool>, TooLarge> {
    let mut inhabited = vec![false; unions.len()];
    let mut has_grown = true;
    while has_grown {
        has_grown = false;
        *work += unions.len();
        if *work > MAX_COMPARISONS {
            return Err(TooLarge);
        }
        // Most unions name only later ones.
        for (id, shapes) in unions.iter().enumerate().rev() {
            if !inhabited[id] && shapes.iter().any(|shape| has_value(shape, &inhabited)) {
                inhabited[id] = true;
                has_grown = true;
            }
        }
    }
    Ok(inhabited)
}

fn has_value(shape: &ValueShape, inhabited: &[bool]) -> bool {
    match shape {
        ValueShape::Any | ValueShape::Const(_) => true,
        ValueShape::Number(number) => !number.is_below(number),
        ValueShape::Text(text) => !text.length.is_empty(),
        ValueShape::Array(array) => !possible_length(array, inhabited).is_empty(),
        ValueShape::Object(object) => {
            let mut required = object.properties.iter().filter(|property| property.is_required);
            required.all(|property| inhabited[property.value])
        }
    }
}

fn possible_length(array: &ArrayShape, inhabited: &[bool]) -> Count {
    let mut length = array.length;
    if let Some(first_impossible) =
        array.prefix.iter().chain([&array.rest]).position(|&item| !inhabited[item])
    {
        length.cap(first_impossible as u64);
    }
    length
}

/// Leaves no array item and no extra entry that names an empty union. An empty property stays, to forbid its key.
fn trim(shape: &mut ValueShape, inhabited: &[bool]) {
    match shape {
        ValueShape::Array(array) => {
            array.length = possible_length(array, inhabited);
            if let Some(most) = array.length.most.filter(|&most| most <= array.prefix.len() as u64) {
                array.prefix.truncate(most as usize);
                array.rest = ANY;
            }
        }
        ValueShape::Object(object) => {
            // An extra entry with any key must not take over the keys of a pattern that allows no value.
            let forbids_keys =
                object.extras.iter().any(|extra| extra.key.is_some() && !inhabited[extra.value]);
            object.extras.retain(|extra| inhabited[extra.value] && !(forbids_keys && extra.key.is_none()));
            if object.size.least <= object.required_count() as u64 {
                object.size.least = 0;
            }
            if object.extras.is_empty() && object.size.most >= Some(object.properties.len() as u64) {
                object.size.most = None;
            }
        }
        _ => {}
    }
}

/// Every array of distinct items, if the items are a few constants.
fn sets_of(array: &ArrayShape, unions: &[Vec<ValueShape>]) -> Option<Vec<ValueShape>> {
    if !array.prefix.is_empty() || unions[array.rest].len() > MAX_LISTED_ARRAYS {
        return None;
    }
    let mut items: Vec<&Json> = Vec::new();
    for shape in &unions[array.rest] {
        let ValueShape::Const(item) = shape else { return None };
        if !items.contains(&item) {
            items.push(item);
        }
    }
    let mut sets: Vec<Vec<Json>> = vec![Vec::new()];
    let mut next = 0;
    while let Some(set) = sets.get(next).cloned() {
        if sets.len() > MAX_LISTED_ARRAYS {
            return None;
        }
        if array.length.most.is_none_or(|most| (set.len() as u64) < most) {
            let unused = items.iter().filter(|item| !set.contains(item));
            sets.extend(unused.map(|&item| [&set[..], std::slice::from_ref(item)].concat()));
        }
        next += 1;
    }
    sets.retain(|set| array.length.contains(set.len()));
    Some(sets.into_iter().map(|set| ValueShape::Const(set.into())).collect())
}

struct Comparer<'a> {
    unions: &'a [Vec<ValueShape>],
    comparisons: usize,
}

impl Comparer<'_> {
    /// A grammar takes any branch. That is `oneOf` only if no value can fit two.
    fn overlapping_one_of<'a>(&mut self, chosen: &[ChosenShape<'a>], inhabited: &[bool]) -> Option<&'a Json> {
        let unions = self.unions;
        for group in chosen.chunk_by(|a, b| a.union == b.union) {
            let shape = |chosen: &ChosenShape| &unions[chosen.union][chosen.shape];
            let group: Vec<_> = group.iter().filter(|chosen| has_value(shape(chosen), inhabited)).collect();
            for (nth, first) in group.iter().enumerate() {
                for second in &group[..nth] {
                    self.comparisons += 1;
                    if self.comparisons > MAX_COMPARISONS {
                        return None;
                    }
                    if let Some(schema) = parting(first, second)
                        && !self.are_apart(shape(first), shape(second), 0)
                    {
                        return Some(schema);
                    }
                }
            }
        }
        None
    }

    /// True only if no value has both shapes.
    fn are_apart(&mut self, a: &ValueShape, b: &ValueShape, depth: usize) -> bool {
        self.comparisons += 1;
        if self.comparisons > MAX_COMPARISONS {
            return false;
        }
        match (a, b) {
            (ValueShape::Any, _) | (_, ValueShape::Any) => false,
            (ValueShape::Const(Json::Number(a)), ValueShape::Const(Json::Number(b))) => {
                a.as_f64() != b.as_f64()
            }
            (ValueShape::Const(a), ValueShape::Const(b)) => a != b,
            (ValueShape::Number(a), ValueShape::Number(b)) => a.is_below(b) || b.is_below(a),
            (ValueShape::Const(value), ValueShape::Number(number))
            | (ValueShape::Number(number), ValueShape::Const(value)) => {
                value.as_f64().is_none_or(|value| !number.contains(value))
            }
            (ValueShape::Const(Json::String(value)), ValueShape::Text(text))
            | (ValueShape::Text(text), ValueShape::Const(Json::String(value))) => {
                // As costly as this many comparisons.
                self.comparisons += 10_000 * text.patterns.len();
                !Matcher::new(text).matches(value)
            }
            (ValueShape::Object(a), ValueShape::Object(b)) => {
                depth < MAX_DEPTH
                    && (self.needs_another_value(a, b, depth) || self.needs_another_value(b, a, depth))
            }
            (ValueShape::Array(a), ValueShape::Array(b)) => {
                let is_shorter = |a: Count, b: Count| a.most.is_some_and(|most| most < b.least);
                let first = |array: &ArrayShape| array.prefix.first().copied().unwrap_or(array.rest);
                let has_first = a.length.least > 0 || b.length.least > 0;
                is_shorter(a.length, b.length)
                    || is_shorter(b.length, a.length)
                    || (has_first && depth < MAX_DEPTH && self.are_unions_apart(first(a), first(b), depth))
            }
            _ => a.type_name() != b.type_name(),
        }
    }

    /// Whether `a` requires a key whose value `b` cannot take.
    fn needs_another_value(&mut self, a: &ObjectShape, b: &ObjectShape, depth: usize) -> bool {
        a.properties.iter().filter(|property| property.is_required).any(|property| {
            self.comparisons += b.properties.len();
            if self.comparisons > MAX_COMPARISONS {
                return false;
            }
            match (b.property(&property.name), &b.extras[..]) {
                (Some(other), _) => self.are_unions_apart(property.value, other.value, depth),
                (None, []) => true,
                (None, [only]) if only.key.is_none() => {
                    self.are_unions_apart(property.value, only.value, depth)
                }
                (None, _) => false,
            }
        })
    }

    fn are_unions_apart(&mut self, a: UnionId, b: UnionId, depth: usize) -> bool {
        let unions = self.unions;
        unions[a].iter().all(|a| unions[b].iter().all(|b| self.are_apart(a, b, depth + 1)))
    }
}

/// A `oneOf` of which the two took different branches.
fn parting<'a>(first: &ChosenShape<'a>, second: &ChosenShape<'a>) -> Option<&'a Json> {
    let differs = |(schema, branch): &&(&Json, usize)| {
        second.choices.iter().any(|(other, other_branch)| ptr::eq(*schema, *other) && branch != other_branch)
    };
    first.choices.iter().find(differs).map(|(schema, _)| *schema)
}
