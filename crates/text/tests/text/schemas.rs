//! What a schema allows and forbids, in every syntax.

use hf2q_text::{Constraint, Tool};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value as Json, json};

use crate::common::for_any;
use crate::grammars::GrammarRig;
use crate::replies::spelled;
use crate::samples::Sample;
use crate::walker::{self, forced};

fn closed(properties: Json) -> Json {
    let required: Vec<_> = properties.as_object().unwrap().keys().collect();
    json!({"type": "object", "required": required, "properties": properties, "additionalProperties": false})
}

/// A call as templates write it, with a space after each comma and colon of its JSON. No value here has either.
fn written(syntax: Sample, name: &str, arguments: &Json) -> String {
    let call = spelled(syntax, &[(name, arguments.clone())]);
    if syntax == Sample::Gemma {
        return call;
    }
    call.replace("\": ", "\":").replace(", ", ",").replace("\":", "\": ").replace(',', ", ")
}

fn assert_holds(bench: &GrammarRig, why: &str, schema: &Json, valid: &[Json], invalid: &[Json]) {
    for syntax in Sample::ALL {
        let form = forced(syntax, vec![Tool::new("f", None, Some(schema.clone()), true)]);
        for (values, is_valid) in [(valid, true), (invalid, false)] {
            for arguments in values {
                let call = written(syntax, "f", arguments);
                assert_eq!(bench.accepts(None, &form, &call), is_valid, "{why}, {syntax:?}: {call}");
            }
        }
    }
}

#[test]
fn what_pydantic_and_zod_write_for_a_parameter_holds_in_every_syntax() {
    let flag = json!({"type": "boolean"});
    let tagged = |tag: &str, key: &str| json!({"type": "object", "properties": {"kind": {"const": tag, "default": tag}, key: flag}, "required": [key]});
    let cases = [
        (
            "zod's nullish",
            json!({"anyOf": [{"anyOf": [{"not": {}}, flag]}, {"type": "null"}]}),
            json!([true, null]),
            json!([1]),
        ),
        ("OpenAPI's nullable", json!({"type": "integer", "nullable": true}), json!([1, null]), json!([true])),
        (
            "draft 4's bounds",
            json!({"type": "integer", "minimum": 0, "exclusiveMinimum": true}),
            json!([1]),
            json!([0]),
        ),
        (
            "a float's range",
            json!({"type": "number", "minimum": -1.79e308, "maximum": 1.79e308}),
            json!([-2.5]),
            json!([[]]),
        ),
        (
            "a format",
            json!({"type": "string", "format": "date"}),
            json!(["2024-02-29"]),
            json!(["2023-02-29", "soon"]),
        ),
        (
            "a format that annotates",
            json!({"type": "string", "format": "path", "maxLength": 3}),
            json!(["a/b"]),
            json!(["a/bc"]),
        ),
        (
            "two patterns",
            json!({"type": "string", "allOf": [{"pattern": "^a.*"}, {"pattern": ".*b$"}]}),
            json!(["acb"]),
            json!(["ac"]),
        ),
        (
            "look-ahead",
            json!({"type": "string", "pattern": "^(?=.*[0-9])[a-z0-9]+$"}),
            json!(["a1"]),
            json!(["aa"]),
        ),
        (
            "a tuple",
            json!({"type": "array", "items": [flag, {"const": 2}], "minItems": 2, "maxItems": 2}),
            json!([[true, 2]]),
            json!([[true], [2, true]]),
        ),
        (
            "a tuple with a rest",
            json!({"type": "array", "prefixItems": [flag], "items": {"type": "integer"}}),
            json!([[], [true, 1, 2]]),
            json!([[1]]),
        ),
        (
            "a set",
            json!({"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": true}),
            json!([[], ["b", "a"]]),
            json!([["a", "a"]]),
        ),
        (
            "keys from a list",
            json!({"type": "object", "propertyNames": {"enum": ["a"]}, "additionalProperties": flag}),
            json!([{}, {"a": true}]),
            json!([{"b": true}, {"a": 1}]),
        ),
        (
            "keys of a pattern",
            json!({"type": "object", "propertyNames": {"pattern": "^x"}, "additionalProperties": flag, "maxProperties": 1}),
            json!([{"xy": true}]),
            json!([{"y": true}, {"x": true, "xy": true}]),
        ),
        (
            "an intersection",
            json!({"allOf": [{"type": "object", "properties": {"a": flag}, "required": ["a"]}, {"properties": {"b": flag}, "required": ["b"]}]}),
            json!([{"a": true, "b": false}]),
            json!([{"a": true}]),
        ),
        (
            "tags with defaults",
            json!({"discriminator": {"propertyName": "kind"}, "oneOf": [tagged("x", "on"), tagged("y", "up")]}),
            json!([{"kind": "y", "up": true}]),
            json!([{"up": true}, {"kind": "x", "up": true}]),
        ),
        (
            "text or a list",
            json!({"anyOf": [{"type": "string"}, {"type": "array", "items": flag}]}),
            json!(["3 pears", [true]]),
            json!([[1]]),
        ),
        (
            "a date or a count",
            json!({"anyOf": [{"type": "string", "format": "date"}, {"type": "integer", "maximum": 9}]}),
            json!(["2024-01-02", 2]),
            json!([20]),
        ),
        (
            "recursion",
            json!({"type": "array", "items": {"$ref": "#/properties/v"}}),
            json!([[[], [[]]]]),
            json!([[[1]]]),
        ),
    ];
    let bench = GrammarRig::new();
    for (why, schema, valid, invalid) in cases {
        let calls = |values: Json| {
            values.as_array().unwrap().iter().map(|value| json!({"v": value})).collect::<Vec<_>>()
        };
        assert_holds(&bench, why, &closed(json!({"v": schema})), &calls(valid), &calls(invalid));
    }
}

#[test]
fn parameters_need_no_properties_at_their_root() {
    let flag = json!({"type": "boolean"});
    let [halt, drive] =
        [closed(json!({"op": {"const": "halt"}})), closed(json!({"fast": flag, "op": {"const": "drive"}}))];
    let cases = [
        (
            "a union",
            json!({"oneOf": [halt, drive]}),
            json!([{"op": "halt"}, {"fast": true, "op": "drive"}]),
            json!([{}, {"op": "drive"}]),
        ),
        (
            "a reference",
            json!({"$ref": "#/$defs/A%20b", "$defs": {"A b": halt}}),
            json!([{"op": "halt"}]),
            json!([{}]),
        ),
        (
            "a dictionary",
            json!({"type": "object", "additionalProperties": flag}),
            json!([{}, {"a": true, "b": false}]),
            json!([{"a": 1}]),
        ),
        (
            "more keys",
            json!({"properties": {"a": {"type": "integer"}}, "additionalProperties": flag}),
            json!([{"a": 1, "ab": true}]),
            json!([{"a": true}]),
        ),
        (
            "no more unless it says so",
            json!({"properties": {"a": flag}}),
            json!([{}, {"a": true}]),
            json!([{"b": true}]),
        ),
    ];
    let bench = GrammarRig::new();
    for (why, schema, valid, invalid) in cases {
        assert_holds(&bench, why, &schema, valid.as_array().unwrap(), invalid.as_array().unwrap());
    }
}

#[test]
fn an_odd_keyword_in_a_hint_frees_neither_its_neighbours_nor_another_tool() {
    let level = json!({"enum": ["dim", "bright"]});
    // The first is left out when the schema is read. Only llguidance finds that it cannot write the second.
    let looking =
        closed(json!({"level": level, "to": {"type": "string", "pattern": "^(?!-)a", "maxLength": 2}}));
    let counting = json!({"properties": {"a": level, "b": level, "c": level}, "maxProperties": 2});
    let tools = [("lamp", closed(json!({"level": level}))), ("mail", looking), ("count", counting)];
    let cases = [
        ("lamp", json!({"level": "dim"}), true),
        ("lamp", json!({"level": "purple"}), false),
        ("mail", json!({"level": "dim", "to": "-b"}), true),
        ("mail", json!({"level": "dim", "to": "abc"}), false),
        ("mail", json!({"level": "purple", "to": "a"}), false),
        ("count", json!({"a": "dim"}), true),
        ("count", json!({"z": "dim"}), false),
    ];
    let bench = GrammarRig::new();
    for syntax in Sample::ALL {
        let form = forced(
            syntax,
            tools.iter().map(|(name, schema)| Tool::new(name, None, Some(schema.clone()), false)).collect(),
        );
        for (name, arguments, is_allowed) in &cases {
            let call = written(syntax, name, arguments);
            assert_eq!(bench.accepts(None, &form, &call), *is_allowed, "{syntax:?}: {call}");
        }
    }
}

#[test]
fn a_schema_that_cannot_be_held_is_refused_with_its_cause() {
    let choice = json!({"anyOf": [{"minimum": 1}, {"maximum": 9}]});
    let cases = [
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "`oneOf` at `#`"),
        (json!({"items": {"$ref": "https://example.org/a.json"}}), "`$ref` at `#/items`"),
        (json!({"properties": {"a": {"type": "str"}}}), "`type` at `#/properties/a`"),
        (json!({"not": {"enum": [1]}}), "`not` at `#`"),
        (json!({"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}), "no value fits"),
        (json!({"allOf": vec![choice; 60]}), "too many"),
    ];
    let bench = GrammarRig::new();
    for (schema, words) in cases {
        let error =
            bench.grammars.guide(Some(&Constraint::Schema(schema)), &Default::default()).err().unwrap();
        assert!(error.to_string().contains(words), "{error}");
    }
}

/// The oracle, for the keywords of [`schemas`].
fn fits(value: &Json, schema: &Json) -> bool {
    let count =
        |branches: &Json| branches.as_array().unwrap().iter().filter(|branch| fits(value, branch)).count();
    let Some(keywords) = schema.as_object() else { return *schema == true };
    keywords.iter().all(|(keyword, given)| match (keyword.as_str(), value) {
        ("type", _) => match value {
            Json::Number(number) => {
                given == "number" || (given == "integer" && number.as_f64().unwrap().fract() == 0.0)
            }
            Json::String(_) => given == "string",
            Json::Bool(_) => given == "boolean",
            Json::Null => given == "null",
            Json::Array(_) => given == "array",
            Json::Object(_) => given == "object",
        },
        ("enum", _) => given.as_array().unwrap().contains(value),
        ("anyOf", _) => count(given) > 0,
        ("oneOf", _) => count(given) == 1,
        ("allOf", _) => count(given) == given.as_array().unwrap().len(),
        ("minimum", Json::Number(number)) => number.as_f64() >= given.as_f64(),
        ("maximum", Json::Number(number)) => number.as_f64() <= given.as_f64(),
        ("maxLength", Json::String(text)) => Some(text.chars().count() as u64) <= given.as_u64(),
        ("maxItems", Json::Array(items)) => Some(items.len() as u64) <= given.as_u64(),
        ("items", Json::Array(items)) => items.iter().all(|item| fits(item, given)),
        ("required", Json::Object(entries)) => {
            given.as_array().unwrap().iter().all(|key| entries.contains_key(key.as_str().unwrap()))
        }
        ("properties", Json::Object(entries)) => entries
            .iter()
            .all(|(key, inner)| fits(inner, given.get(key).unwrap_or(&schema["additionalProperties"]))),
        _ => true,
    })
}

fn schemas() -> impl Strategy<Value = Json> {
    let leaves = select(vec![
        json!({"type": "null"}),
        json!({"type": "boolean"}),
        json!({"type": "integer", "minimum": 1, "maximum": 9}),
        json!({"type": "number", "minimum": 5, "maximum": 20}),
        json!({"type": "string", "maxLength": 5}),
        json!({"type": "string"}),
        json!({"enum": ["a", "b c", 3, true]}),
    ]);
    leaves.prop_recursive(3, 10, 3, |inner| {
        let object = (vec(inner.clone(), 1..3), 0..3usize).prop_map(|(values, required)| {
            let keys = &["k", "k2", "a b"][..values.len()];
            let properties: serde_json::Map<_, _> = keys.iter().map(|key| key.to_string()).zip(values).collect();
            json!({"type": "object", "properties": properties, "required": keys[..required.min(keys.len())], "additionalProperties": false})
        });
        let array = inner.clone().prop_map(|items| json!({"type": "array", "items": items, "maxItems": 2}));
        let combined = (select(vec!["anyOf", "anyOf", "oneOf", "allOf"]), vec(inner, 1..3));
        prop_oneof![object, array, combined.prop_map(|(keyword, branches)| json!({keyword: branches}))]
    })
}

#[test]
fn whatever_a_strict_grammar_allows_is_read_back_as_valid_arguments() {
    let bench = GrammarRig::new();
    let walked = std::cell::Cell::new(0);
    for_any((vec(schemas(), 1..3), select(Sample::ALL.to_vec()), any::<u64>()), |(values, syntax, seed)| {
        let forms: Vec<_> = values.into_iter().map(|value| closed(json!({"v": value}))).collect();
        let schema = json!({"anyOf": forms});
        let form = forced(syntax, vec![Tool::new("f", None, Some(schema.clone()), true)]);
        match walker::arguments(&bench.tokenizer, &bench.grammars, &form, seed) {
            Ok(arguments) => {
                prop_assert!(fits(&arguments, &schema), "{arguments}");
                walked.set(walked.get() + 1);
            }
            Err(error) => {
                prop_assert!(error.contains("`oneOf`") || error.contains("no value fits"), "{error}")
            }
        }
        Ok(())
    });
    assert!(walked.get() > 100, "only {} of the schemas compiled", walked.get());
}
