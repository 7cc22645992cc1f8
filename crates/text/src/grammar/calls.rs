//! The grammar of a reply that calls tools, in the model's own syntax.

use serde_json::{Value as Json, json};

use super::gemma;
use super::lark::{Lark, literal};
use super::schema::{self, Style};
use crate::reply::kinds::{Kinds, referent};
use crate::reply::syntax::{GEMMA_CALL, Tags};
use crate::reply::{Form, Syntax};
use crate::{Result, Tool};

pub fn owner(tool: &Tool) -> String {
    format!("the schema of the tool `{}`", tool.name())
}

/// The rule for a whole answer: calls, or where the model may choose, `answer` or any text.
pub fn start(lark: &mut Lark, form: &Form, answer: Option<String>, follows_hints: bool) -> Result<String> {
    let calls = form.tools.iter().map(|tool| call(lark, form.syntax, tool, follows_hints));
    let calls = calls.collect::<Result<Vec<_>>>()?.join(" | ");
    let (call, [open, close]) = (lark.rule(calls), form.syntax.ends());
    let again = |between: &str| format!(" ({} {call})*", literal(&format!("{between}{open}")));
    let (more, end) = match form.syntax {
        Syntax::Llama => (String::new(), String::new()),
        Syntax::Gemma => (again(""), String::new()),
        Syntax::Hermes | Syntax::QwenXml => (again("\n"), String::new()),
        Syntax::MiniMax | Syntax::Dsml => (format!(" {call}*"), literal(&format!("\n{close}"))),
    };
    let calls = format!("{call}{} {end}", if form.single_call { "" } else { &more });
    let opened =
        if open.is_empty() { calls.clone() } else { format!("/\\n{{1,2}}/? {} {calls}", literal(open)) };
    Ok(match answer {
        _ if form.must_call => opened,
        Some(answer) => format!("{answer} | {opened}"),
        None if open.is_empty() => format!("/[^{{\\s](?s:.*)/ | {calls}"),
        None => format!("/(?s:.*)/ | {} {calls}", lark.until(open)),
    })
}

/// One call, from just after its opening.
fn call(lark: &mut Lark, syntax: Syntax, tool: &Tool, follows_hints: bool) -> Result<String> {
    let mut root = match (tool.strict, tool.parameters()) {
        (true, parameters) => schema::enforceable(parameters, &owner(tool))?,
        (false, parameters) if follows_hints => parameters.clone(),
        (false, parameters) => names_only(parameters),
    };
    if !root.is_object() {
        root = json!({});
    }
    root["type"] = "object".into();
    // A model that is free to add keys seldom stops.
    if root["properties"].is_object()
        && root.get("additionalProperties").is_none()
        && root.get("allOf").is_none()
    {
        root["additionalProperties"] = false.into();
    }
    let (name, close) = (tool.name(), syntax.ends()[1]);
    let (before, arguments, after) = match (syntax, syntax.tags()) {
        (_, Some(tags)) => (
            format!("\n{}{name}{}>\n", tags.call[0], tags.quote),
            parameters(lark, syntax, tags, &root, tool.strict),
            if syntax == Syntax::QwenXml {
                format!("{}\n{close}", tags.call[1])
            } else {
                tags.call[1].to_owned()
            },
        ),
        (Syntax::Gemma, _) => {
            (format!("{GEMMA_CALL}{name}"), gemma::arguments(lark, &root, tool.strict), close.to_owned())
        }
        _ => {
            let (name, arguments) =
                (literal(name), lark.rule(schema::rule(root, Style::Spaced, tool.strict)));
            match syntax {
                Syntax::Llama => (format!("{{\"name\": {name}, \"parameters\": "), arguments, "}".to_owned()),
                _ => (format!("\n{{\"name\": {name}, \"arguments\": "), arguments, format!("}}\n{close}")),
            }
        }
    };
    Ok(lark.rule(format!("{} {arguments} {}", literal(&before), literal(&after))))
}

/// A schema that keeps only which parameters there are, and which are strings.
fn names_only(parameters: &Json) -> Json {
    let plain = |schema| {
        if Kinds::of(schema, parameters).is_string() { json!({"type": "string"}) } else { json!({}) }
    };
    let properties = properties(parameters).map(|(key, schema, _)| (key.to_owned(), plain(schema)));
    json!({"properties": Json::Object(properties.collect())})
}

/// Each property's name and schema, and whether it is required.
pub fn properties(schema: &Json) -> impl Iterator<Item = (&str, &Json, bool)> {
    let is_required =
        |key: &str| schema["required"].as_array().is_some_and(|keys| keys.iter().any(|name| name == key));
    let all = schema["properties"].as_object().into_iter().flatten();
    all.map(move |(key, inner)| (key.as_str(), inner, is_required(key)))
}

fn parameters(lark: &mut Lark, syntax: Syntax, tags: &Tags, root: &Json, is_strict: bool) -> String {
    let pad = if tags.is_padded { "\n" } else { "" };
    let end = format!("{pad}{}", tags.parameter[1]);
    let mut parameter = |(key, schema, is_required): (&str, &Json, bool)| {
        let tag = |is_string: bool| {
            let mark =
                if syntax == Syntax::Dsml { format!(" string=\"{is_string}\"") } else { String::new() };
            literal(&format!("{}{key}{}{mark}>{pad}", tags.parameter[0], tags.quote))
        };
        let schema = referent(schema, root).unwrap_or(schema);
        let mut forms = Vec::new();
        for schema in schema["anyOf"].as_array().map_or(std::slice::from_ref(schema), Vec::as_slice) {
            let (schema, kinds) = (referent(schema, root).unwrap_or(schema), Kinds::of(schema, root));
            let listed: Vec<_> =
                schema["enum"].as_array().into_iter().flatten().chain(schema.get("const")).collect();
            for value in &listed {
                let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
                forms.push(format!("{} {}", tag(value.is_string()), literal(&format!("{text}{end}"))));
            }
            if listed.is_empty() && kinds.allows("string") {
                forms.push(format!("{} {}", tag(true), lark.raw_string(schema, &end)));
            } else if listed.is_empty() {
                let value = lark.rule(schema::rule(schema::detached(schema, root), Style::Spaced, is_strict));
                forms.push(format!("{} {value} {}", tag(false), literal(&end)));
            }
        }
        format!(
            "{}{}",
            lark.rule(format!("({}) \"\\n\"", forms.join(" | "))),
            if is_required { "" } else { "?" }
        )
    };
    properties(root).map(&mut parameter).collect::<Vec<_>>().join(" ")
}
