//! The parsers of replies.

use hf2q_text::Tool;
use hf2q_text::reply::{Form, Opening, Parser, Piece, Thought, join};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value as Json, json};

use crate::common::for_any;
use crate::samples::Sample;

pub fn form(syntax: Sample, opening: Opening) -> Form {
    let properties = json!({
        "text": {"type": "string"}, "zip": {"type": "string"}, "count": {"type": "integer"},
        "limit": {"$ref": "#/$defs/limit"}, "on": {"type": "boolean"}, "list": {"type": "array"},
        "note": {"type": ["string", "null"]},
    });
    let parameters =
        json!({"type": "object", "properties": properties, "$defs": {"limit": {"type": "integer"}}});
    let tools = ["f", "write-file"].map(|name| Tool::new(name, None, Some(parameters.clone()), false));
    Form { tools: tools.into(), opening, ..syntax.form() }
}

pub fn parse<'a>(form: &Form, parts: impl IntoIterator<Item = &'a str>, is_whole: bool) -> Vec<Piece> {
    let mut parser = Parser::new(form.clone());
    let mut pieces = Vec::new();
    for part in parts {
        let mut more = Vec::new();
        parser.push(part, &mut more);
        for piece in more {
            join(&mut pieces, piece);
        }
    }
    parser.finish(is_whole, &mut pieces);
    pieces
}

/// The reply, which must be the same cut in two anywhere, and a character at a time.
pub fn read(form: &Form, output: &str, is_whole: bool) -> Vec<Piece> {
    let whole = parse(form, [output], is_whole);
    for (at, _) in output.char_indices() {
        assert_eq!(parse(form, [&output[..at], &output[at..]], is_whole), whole, "{output:?} cut at {at}");
    }
    assert_eq!(parse(form, output.split_inclusive(|_| true), is_whole), whole, "{output:?}");
    whole
}

pub fn call(name: &str, arguments: &Json) -> Vec<Piece> {
    vec![Piece::Call(name.into()), Piece::Arguments(arguments.to_string()), Piece::CallEnd]
}

pub fn text(text: &str) -> Piece {
    Piece::Text(text.into())
}

pub fn reasoning(text: &str) -> Piece {
    Piece::Reasoning(text.into())
}

fn gemma(value: &Json) -> String {
    match value {
        Json::String(text) => format!("<|\"|>{text}<|\"|>"),
        Json::Array(items) => format!("[{}]", items.iter().map(gemma).collect::<Vec<_>>().join(",")),
        Json::Object(map) => format!(
            "{{{}}}",
            map.iter().map(|(key, value)| format!("{key}:{}", gemma(value))).collect::<Vec<_>>().join(",")
        ),
        other => other.to_string(),
    }
}

/// Calls as a model writes them.
pub fn spelled(syntax: Sample, calls: &[(&str, Json)]) -> String {
    let one = |(nth, (name, arguments)): (usize, &(&str, Json))| {
        let each = |write: &dyn Fn(&str, &str, bool) -> String| -> String {
            let entry = |(key, value): (&String, &Json)| {
                write(key, value.as_str().unwrap_or(&value.to_string()), value.is_string())
            };
            arguments.as_object().unwrap().iter().map(entry).collect()
        };
        match syntax {
            Sample::Hermes => {
                format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
            }
            Sample::Llama => format!("{{\"name\": \"{name}\", \"parameters\": {arguments}}}"),
            Sample::Gemma => format!("<|tool_call>call:{name}{}<tool_call|>", gemma(arguments)),
            Sample::QwenXml => {
                let body = each(&|key, value, _| format!("<parameter={key}>\n{value}\n</parameter>\n"));
                format!("<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>")
            }
            Sample::MiniMax => {
                let body = each(&|key, value, _| format!("<parameter name=\"{key}\">{value}</parameter>\n"));
                format!("<invoke name=\"{name}\">\n{body}</invoke>")
            }
            Sample::Dsml => {
                let body = each(&|key, value, is| {
                    format!("<｜DSML｜parameter name=\"{key}\" string=\"{is}\">{value}</｜DSML｜parameter>\n")
                });
                format!("<｜DSML｜invoke name=\"{name}\">\n{body}</｜DSML｜invoke>")
            }
            Sample::Glm => {
                let body =
                    each(&|key, value, _| format!("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"));
                format!("<tool_call>{name}{body}</tool_call>")
            }
            Sample::Mistral => format!("[TOOL_CALLS]{name}[CALL_ID]a1b2c3d4{nth}[ARGS]{arguments}"),
            Sample::Array => format!("{{\"index\": {nth}, \"tool\": \"{name}\", \"input\": {arguments}}}"),
            Sample::Python => {
                let keywords =
                    arguments.as_object().unwrap().iter().map(|(key, value)| format!("{key}={value}"));
                format!("{name}({})", keywords.collect::<Vec<_>>().join(", "))
            }
        }
    };
    let [first, between, last] = syntax.list();
    format!("{first}{}{last}", calls.iter().enumerate().map(one).collect::<Vec<_>>().join(between))
}

#[test]
fn a_string_arrives_exactly_in_every_syntax() {
    let strings = [
        ("space at both ends", "    return x\n"),
        ("braces and quotes", "if (a) { b(\"}\"); "),
        ("a sign that closes tags", "make 2>&1"),
        ("nothing", ""),
        ("only line breaks", "\n\n"),
        ("a number", "7"),
        ("escapes", "C:\\new\\u0041 \u{1}😀"),
        (
            "the syntaxes' own tags",
            "a</parameter> b</tool_call></｜DSML｜parameter>c<tool_call|></invoke></function>",
        ),
    ];
    for (syntax, (why, string)) in
        Sample::ALL.into_iter().flat_map(|syntax| strings.map(|string| (syntax, string)))
    {
        let arguments = json!({"text": string, "count": 1});
        let output = spelled(syntax, &[("write-file", arguments.clone())]);
        assert_eq!(
            read(&form(syntax, Opening::Answer), &output, true),
            call("write-file", &arguments),
            "{why}, {syntax:?}"
        );
    }
}

#[test]
fn reasoning_text_and_two_calls_are_told_apart_in_every_syntax() {
    let calls =
        [("f", json!({"on": true, "list": [1.5, {"a": "b"}, []], "note": null})), ("write-file", json!({}))];
    for syntax in Sample::ALL {
        let form = form(syntax, Opening::Either);
        let said = if syntax == Sample::Llama { "" } else { "I will look." };
        let Thought { open, label, close, .. } = form.thought.as_ref().unwrap();
        let output = format!("{open}{label}\nplan\n{close}\n\n{said}\n\n{}\n", spelled(syntax, &calls));
        let mut wanted = vec![reasoning("plan")];
        join(&mut wanted, text(said));
        wanted.extend(calls.iter().flat_map(|(name, arguments)| call(name, arguments)));
        assert_eq!(read(&form, &output, true), wanted, "{syntax:?}");
    }
}

#[test]
fn what_models_really_write_is_understood() {
    use Opening::{Answer, Either, Reasoning};
    use Sample::{Array, Gemma, Glm, Hermes, Llama, Python, QwenXml};
    let xml = |arguments| spelled(QwenXml, &[("f", arguments)]);
    let called = |arguments| call("f", &arguments);
    let empty = xml(json!({}));
    let mention = "the <tool_call> tag wraps a call";
    let cases = [
        (
            "JSON after reasoning",
            QwenXml,
            Reasoning,
            "plan\n</think>\n\n{\"queries\":[\"rain\"]}".into(),
            vec![reasoning("plan"), text("{\"queries\":[\"rain\"]}")],
        ),
        (
            "a call before the reasoning is closed",
            QwenXml,
            Reasoning,
            format!("plan\n\n{empty}"),
            [vec![reasoning("plan")], called(json!({}))].concat(),
        ),
        (
            "reasoning that mentions a tag",
            QwenXml,
            Reasoning,
            format!("{mention}</think>Done."),
            vec![reasoning(mention), text("Done.")],
        ),
        (
            "an example in reasoning",
            QwenXml,
            Reasoning,
            format!("{empty} no</think>x"),
            vec![reasoning(&format!("{empty} no")), text("x")],
        ),
        (
            "values take the types of the schema where they fit",
            QwenXml,
            Answer,
            xml(json!({"zip": "01234", "count": "7", "limit": "soon"})),
            called(json!({"zip": "01234", "count": 7, "limit": "soon"})),
        ),
        (
            "Python's words",
            QwenXml,
            Answer,
            xml(json!({"on": "True", "note": "None", "text": "None"})),
            called(json!({"on": true, "note": null, "text": "None"})),
        ),
        (
            "no outer tag",
            QwenXml,
            Answer,
            "<function=f>\n</function>\n</tool_call>".into(),
            called(json!({})),
        ),
        (
            "a tool that was not offered",
            QwenXml,
            Answer,
            spelled(QwenXml, &[("g", json!({}))]),
            call("g", &json!({})),
        ),
        (
            "a mention in the answer",
            QwenXml,
            Either,
            format!(" {mention} \n"),
            vec![text(&format!(" {mention} \n"))],
        ),
        ("empty reasoning", Hermes, Either, "<think>\n\n</think>\n\nHi".into(), vec![text("Hi")]),
        (
            "a raw line break and a wrong escape",
            Hermes,
            Answer,
            "<tool_call>{\"name\":\"f\",\"arguments\":{\"text\":\"a\n\\d\\ud83d\\ude00\",}}</tool_call>"
                .into(),
            called(json!({"text": "a\n\\d😀"})),
        ),
        (
            "wrong types",
            Hermes,
            Answer,
            spelled(Hermes, &[("f", json!({"count": "7", "zip": 12, "list": "[1]"}))]),
            called(json!({"count": 7, "zip": "12", "list": [1]})),
        ),
        (
            "the name last",
            Hermes,
            Answer,
            "<tool_call>{\"arguments\": \"{\\\"count\\\": 1}\", \"name\": \"f\"}</tool_call>".into(),
            called(json!({"count": 1})),
        ),
        (
            "braces left open",
            Hermes,
            Answer,
            "<tool_call>{\"name\": \"f\", \"arguments\": {\"list\": [1\n</tool_call>".into(),
            called(json!({"list": [1]})),
        ),
        (
            "JSON that names no tool",
            Llama,
            Answer,
            "{\"name\": \"Ann\", \"parameters\": {}}".into(),
            vec![text("{\"name\": \"Ann\", \"parameters\": {}}")],
        ),
        (
            "the other key for the arguments",
            Llama,
            Answer,
            "{\"name\": \"f\", \"arguments\": {\"count\": 1,}}".into(),
            called(json!({"count": 1})),
        ),
        (
            "a mention of a marker that a name would follow",
            Glm,
            Answer,
            format!("{mention}\n."),
            vec![text(&format!("{mention}\n."))],
        ),
        (
            "line breaks that the template lacks",
            Glm,
            Answer,
            "<tool_call>f\n<arg_key>count</arg_key>\n<arg_value>1</arg_value>\n</tool_call>".into(),
            called(json!({"count": 1})),
        ),
        (
            "keys in another order, twice",
            Array,
            Answer,
            "<calls>[{\"input\": {}, \"tool\": \"f\"}, {\"tool\": \"f\", \"input\": {}}]</calls>".into(),
            [called(json!({})), called(json!({}))].concat(),
        ),
        (
            "a list as Python prints it",
            QwenXml,
            Answer,
            xml(json!({"list": r#"[{'a': "it's", 'b': '"True"'}, None]"#})),
            called(json!({"list": [{"a": "it's", "b": "\"True\""}, null]})),
        ),
        (
            "Python's literals, and quotes that are not escaped",
            Python,
            Answer,
            r#"<|calls|>[f(zip='it\'s', list=[{'a': True}], text="a "b" c")]<|done|>"#.into(),
            called(json!({"zip": "it's", "list": [{"a": true}], "text": "a \"b\" c"})),
        ),
        (
            "a control token opens the reply",
            Gemma,
            Either,
            "<|channel>thought\n<channel|>Hi".into(),
            vec![text("Hi")],
        ),
    ];
    for (why, syntax, opening, output, wanted) in cases {
        assert_eq!(read(&form(syntax, opening), &output, true), wanted, "{why}");
    }
    assert_eq!(read(&Form { tools: [].into(), ..form(QwenXml, Answer) }, &empty, true), [text(&empty)]);
}

#[test]
fn a_call_that_a_limit_cuts_has_no_end() {
    for syntax in Sample::ALL {
        let output = spelled(syntax, &[("f", json!({"text": "abcdef"}))]);
        let wanted = [Piece::Call("f".into()), Piece::Arguments("{\"text\":\"abc".into())];
        assert_eq!(
            read(&form(syntax, Opening::Answer), output.split("def").next().unwrap(), false),
            wanted,
            "{syntax:?}"
        );
    }
}

#[test]
fn any_split_of_any_output_gives_the_same_reply_and_valid_arguments() {
    for syntax in Sample::ALL {
        let sample =
            spelled(syntax, &[("f", json!({"text": "a\\b", "list": [-1.5, {"k": "v"}], "count": 2}))]);
        let words = [
            "<think>",
            "</think>",
            "<|channel>",
            "thought",
            "<channel|>",
            "\n",
            " ",
            "\\ud83d",
            "\\",
            "é",
            "\"type\"",
            "{",
            "1e",
        ];
        let mut fragments: Vec<String> =
            syntax.form().syntax.markers().chain(words).map(String::from).collect();
        fragments.extend(sample.split_inclusive(['>', ':', ',', '{', '\n']).map(String::from));
        let cuts: Vec<_> = sample.char_indices().map(|(at, _)| at).collect();
        let beginning = select(cuts).prop_map(move |at| sample[..at].to_owned());
        let parts = vec((prop_oneof![3 => select(fragments), 1 => beginning], 0..40usize), 0..12);
        let openings = select(vec![Opening::Reasoning, Opening::Either, Opening::Answer]);
        for_any((parts, openings, any::<bool>()), |(parts, opening, is_whole)| {
            let form = form(syntax, opening);
            let output = parts.iter().map(|(part, _)| part.as_str()).collect::<String>();
            let whole = parse(&form, [output.as_str()], is_whole);
            let halves = parts
                .iter()
                .flat_map(|(part, at)| <[_; 2]>::from(part.split_at(part.floor_char_boundary(*at))));
            assert_eq!(parse(&form, halves, is_whole), whole, "{output:?}");
            assert_eq!(parse(&form, output.split_inclusive(|_| true), is_whole), whole, "{output:?}");
            for pair in whole.windows(2).filter(|pair| pair[1] == Piece::CallEnd) {
                let is_object = matches!(&pair[0], Piece::Arguments(json) if serde_json::from_str::<Json>(json).is_ok_and(|json| json.is_object()));
                assert!(is_object, "{output:?}: {pair:?}");
            }
            Ok(())
        });
    }
}
