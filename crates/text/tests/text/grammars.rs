//! The grammars of answers and of calls.

use hf2q_text::reply::{Form, Opening};
use hf2q_text::{Cancellation, Constraint, Error, Grammars, Tokenizer, Tool};
use serde_json::{Value as Json, json};

use crate::common::{TestFolder, smollm};
use crate::replies::form;
use crate::samples::Sample;
use crate::walker::{self, forced};

pub struct GrammarRig {
    pub tokenizer: Tokenizer,
    pub grammars: Grammars,
}

impl GrammarRig {
    pub fn new() -> Self {
        let tokenizer = TestFolder::with(&smollm()).tokenizer(300);
        Self { grammars: Grammars::new(&tokenizer, &[]).unwrap(), tokenizer }
    }

    /// Whether the grammar lets the model write `output` and end there.
    pub fn accepts(&self, constraint: Option<&Constraint>, form: &Form, output: &str) -> bool {
        let mut guide = self.grammars.guide(constraint, form).unwrap();
        let mut step = |id| guide.mask().unwrap().is_allowed(id) && guide.consume(id).is_ok();
        self.tokenizer.encode_plain(output).unwrap().into_iter().all(&mut step)
            && guide.mask().unwrap().is_allowed(self.tokenizer.end_ids()[0])
    }
}

fn with_tool(syntax: Sample, parameters: Json, strict: bool) -> Form {
    Form { tools: [Tool::new("f", None, Some(parameters), strict)].into(), ..form(syntax, Opening::Answer) }
}

#[test]
fn a_forced_call_parses_and_fits_its_schema_in_every_syntax() {
    let parameters = json!({
        "type": "object", "required": ["zip", "days", "unit", "spots"], "$defs": {"days": {"type": "integer", "minimum": 1, "maximum": 9}},
        "properties": {
            "zip": {"type": "string", "pattern": "^[0-9]{5}$"}, "days": {"$ref": "#/$defs/days"}, "unit": {"enum": ["C", "F"]},
            "note": {"type": "string", "maxLength": 3},
            "spots": {"type": "array", "minItems": 1, "maxItems": 2, "items": {
                "type": "object", "properties": {"dry": {"type": "boolean"}}, "required": ["dry"], "additionalProperties": false,
            }},
        },
    });
    let bench = GrammarRig::new();
    for (syntax, seed) in Sample::ALL.into_iter().flat_map(|syntax| (0..4).map(move |seed| (syntax, seed))) {
        let form = forced(syntax, vec![Tool::new("f", None, Some(parameters.clone()), true)]);
        let got = walker::arguments(&bench.tokenizer, &bench.grammars, &form, seed).unwrap();
        let fits = got["zip"].as_str().is_some_and(|zip| zip.len() == 5 && zip.parse::<u32>().is_ok())
            && got["days"].as_u64().is_some_and(|days| (1..=9).contains(&days))
            && (got["unit"] == "C" || got["unit"] == "F")
            && got.get("note").is_none_or(|note| note.as_str().is_some_and(|note| note.chars().count() <= 3))
            && got["spots"].as_array().is_some_and(|spots| spots.len() <= 2 && spots[0]["dry"].is_boolean());
        assert!(fits, "{syntax:?}: {got}");
    }
}

#[test]
fn a_free_choice_is_constrained_only_once_a_call_begins() {
    let bench = GrammarRig::new();
    let schema = Constraint::Schema(json!({"type": "array"}));
    let form = with_tool(Sample::Hermes, json!({"properties": {"n": {"type": "integer"}}}), true);
    let call =
        |n: &str| format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {{\"n\": {n}}}}}\n</tool_call>");
    let cases = [
        (None, "Any <b> text".to_owned(), true),
        (None, format!("Sure.\n{}\n{}", call("1"), call("2")), true),
        (None, format!("Sure.\n{}", call("true")), false),
        (Some(&schema), "[1]".to_owned(), true),
        (Some(&schema), call("1"), true),
        (Some(&schema), "Sure.".to_owned(), false),
    ];
    for (constraint, output, is_allowed) in cases {
        assert_eq!(bench.accepts(constraint, &form, &output), is_allowed, "{output}");
    }
}

#[test]
fn each_kind_of_constraint_holds_and_goes_on_from_a_prefix() {
    let bench = GrammarRig::new();
    let plain = Form::default();
    let object = Constraint::Schema(json!({"type": "object"}));
    let cases = [
        (&object, "{\n  \"a\": [1, 2]\n}", "{\n\n\n\"a\": 1}"),
        (&Constraint::Regex(r"\d+/\d+".into()), "1/22", "1/"),
        (&Constraint::Lark("start: \"(\" start? \")\"".into()), "(())", "(()"),
        (&Constraint::Gbnf("root ::= \"(\" root? \")\"".into()), "(())", "(()"),
    ];
    for (constraint, right, wrong) in cases {
        assert!(
            bench.accepts(Some(constraint), &plain, right) && !bench.accepts(Some(constraint), &plain, wrong),
            "{right}"
        );
        assert!(bench.accepts(
            Some(constraint),
            &Form { prefix: right[..1].into(), ..Form::default() },
            &right[1..]
        ));
        assert!(
            bench.accepts(Some(constraint), &with_tool(Sample::QwenXml, json!({}), false), right),
            "{right}, beside tools"
        );
    }
    assert!(bench.grammars.guide(Some(&object), &Form { prefix: "Sure".into(), ..plain }).is_err());
}

#[test]
fn what_cannot_be_enforced_is_refused_by_name_unless_it_was_a_hint() {
    let bench = GrammarRig::new();
    let schema =
        |inner: Json| json!({"type": "object", "properties": {"not": {"type": "array", "items": inner}}});
    let cases = [
        (json!({"type": "array", "uniqueItems": true}), "`uniqueItems` at `#/properties/not/items`"),
        (json!({"type": "string", "pattern": "a(?=b)"}), "`pattern` at `#/properties/not/items`"),
    ];
    for (inner, words) in cases {
        let forced =
            |strict| Form { must_call: true, ..with_tool(Sample::Hermes, schema(inner.clone()), strict) };
        let of_format =
            bench.grammars.guide(Some(&Constraint::Schema(schema(inner.clone()))), &Form::default());
        let [of_format, of_tool] = [of_format, bench.grammars.guide(None, &forced(true))]
            .map(|guide| guide.err().unwrap().to_string());
        assert!(
            of_format.contains(words) && of_tool.contains(words) && of_tool.contains("`f`"),
            "{of_format}; {of_tool}"
        );
        bench.grammars.guide(None, &forced(false)).unwrap();
    }
    let harmless =
        schema(json!({"uniqueItems": false, "deprecated": true, "propertyNames": {"type": "string"}}));
    bench.grammars.guide(Some(&Constraint::Schema(harmless)), &Form::default()).unwrap();
}

#[test]
fn a_long_chain_of_rules_is_followed_or_refused() {
    let bench = GrammarRig::new();
    let chain = |name: &str, rules: usize| {
        let links: String =
            (0..rules).map(|nth| format!("{name}{nth}: \"a\" | \"b\" {name}{}\n", nth + 1)).collect();
        Constraint::Lark(format!("start: {name}0\n{links}{name}{rules}: \"c\""))
    };
    for name in ["rule", "TERMINAL"] {
        assert!(bench.accepts(Some(&chain(name, 15_000)), &Form::default(), "bba"));
        assert!(bench.grammars.guide(Some(&chain(name, 30_000)), &Form::default()).is_err());
    }
    let nested = ["(".repeat(100_000), "a".to_owned(), ")".repeat(100_000)].concat();
    for constraint in [Constraint::Lark(format!("start: {nested}")), Constraint::Regex(nested)] {
        assert!(bench.grammars.guide(Some(&constraint), &Form::default()).is_err());
    }
}

#[test]
fn objects_too_wide_to_compile_quickly_are_refused_with_the_limit() {
    let object = |prefix: usize, width: usize| {
        let properties = (0..width).map(|nth| (format!("p{prefix}_{nth}"), json!({"type": "string"})));
        json!({"type": "object", "properties": properties.collect::<serde_json::Map<_, _>>()})
    };
    let tuple = |objects: usize, width: usize| json!({"type": "array", "prefixItems": (0..objects).map(|nth| object(nth, width)).collect::<Json>()});
    let rig = GrammarRig::new();
    let compile = |schema: Json| rig.grammars.guide(Some(&Constraint::Schema(schema)), &Form::default());
    assert!(compile(object(0, 300)).is_ok());
    let as_tool = Form { must_call: true, ..with_tool(Sample::Hermes, object(0, 10_000), true) };
    for refused in [compile(object(0, 10_000)), compile(tuple(5, 1_000)), rig.grammars.guide(None, &as_tool)]
    {
        let message = refused.err().unwrap().to_string();
        assert!(message.contains("may have 2000 properties"), "{message}");
    }
}

#[test]
fn a_cancelled_guide_stops_and_its_clones_go_on() {
    let rig = GrammarRig::new();
    let mut guide = rig.grammars.guide(Some(&Constraint::Regex("a+".into())), &Form::default()).unwrap();
    let mut clone = guide.clone();
    clone.canceller().cancel();
    assert!(clone.mask().is_err());
    assert!(guide.mask().is_ok());
}

#[test]
fn a_slow_grammar_stops_on_a_long_prefix_once_its_client_has_left() {
    let rig = GrammarRig::new();
    let ambiguous = Constraint::Lark("start: e\ne: e e | /[a-z]/".into());
    let form = Form { prefix: "a".repeat(900), ..Form::default() };
    let cancellation = Cancellation::default();
    let guide = std::thread::scope(|scope| {
        cancellation.run(|| {
            scope.spawn(|| {
                std::thread::sleep(std::time::Duration::from_millis(200));
                cancellation.cancel();
            });
            rig.grammars.guide(Some(&ambiguous), &form)
        })
    });
    assert!(matches!(guide, Some(Err(Error::Cancelled))));
}
