//! Syntaxes and markers that are derived from templates which no code knows of.

use hf2q_text::Role::{Assistant, System, User};
use hf2q_text::reply::{Form, Opening, Piece};
use hf2q_text::{
    ChatTemplate, Constraint, Conversation, Dialect, Grammars, Message, Tokenizer, Tool, ToolCall,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value as Json, json};

use crate::common::for_any;
use crate::grammars::GrammarRig;
use crate::replies::{call, parse, read, reasoning, text};
use crate::samples::{Sample, byte_tokenizer};

const HARMONY: &str = "{{ tools | tojson }}{% for m in messages %}{% if m.role != 'assistant' %}\
    <|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% else %}\
    {% if m.thinking and m.content and m.tool_calls %}{{ raise_exception('both') }}{% endif %}\
    {% set analysis = m.thinking or (m.tool_calls and m.content) %}\
    {% if analysis %}<|start|>assistant<|channel|>analysis<|message|>{{ analysis }}<|end|>{% endif %}\
    <|start|>assistant{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}\
    {{ ' to=functions.' ~ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>\
    {% else %}<|channel|>final<|message|>{{ m.content }}<|return|>{% endif %}{% endif %}{% endfor %}\
    {% if add_generation_prompt %}<|start|>assistant{% endif %}";

/// `assistant` is the body of the assistant's turn, in which `CALLS` stands for `call`, once for each.
fn template(assistant: &str, call: &str) -> String {
    let calls = format!("{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}{{% endfor %}}");
    format!(
        "{{{{ tools | map(attribute='function.name') | join if tools }}}}{{% for m in messages %}}({{{{ m.role }}}})\
         {{% if m.role == 'assistant' %}}{}{{% else %}}{{{{ m.content }}}}{{% endif %}}<|stop|>{{% endfor %}}\
         {{% if add_generation_prompt %}}(assistant){{% endif %}}",
        assistant.replace("CALLS", &calls)
    )
}

const PLAIN: &str = "{{ m.content }}CALLS";
const JSON_CALL: &str = "<run>{{ f.name }}<with>{{ f.arguments | tojson }}</run>";

struct Model {
    tokenizer: Tokenizer,
    dialect: Dialect,
}

impl Model {
    fn new(template: &str) -> Self {
        let controls =
            ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>", "<|return|>"];
        let tokenizer = byte_tokenizer(&controls, &["<|stop|>", "<|im_end|>"]);
        Self { dialect: Dialect::new(ChatTemplate::new(template).unwrap(), &tokenizer), tokenizer }
    }

    fn prompt(&self, messages: Vec<Message>) -> (String, Form) {
        let properties = json!({"n": {"type": "integer"}, "s": {"type": "string"}});
        let tools = vec![Tool::new("f", None, Some(json!({"properties": properties})), true)];
        let conversation = Conversation { tools, ..Conversation::new(messages) };
        let prompted = self.dialect.prompt(&self.tokenizer, conversation, false).unwrap();
        let bytes = prompted.tokens.iter().flat_map(|&id| self.tokenizer.spelling(id)).copied().collect();
        (String::from_utf8(bytes).unwrap(), prompted.form)
    }

    fn form(&self) -> Form {
        self.prompt(vec![Message::new(User, "q")]).1
    }
}

fn calling(id: &str, arguments: Json) -> Message {
    Message {
        calls: vec![ToolCall { id: id.into(), name: "f".into(), arguments }],
        ..Message::new(Assistant, "")
    }
}

#[test]
fn markers_that_no_model_has_are_found_and_read() {
    let framed = "{% if m.reasoning %}<hm>{{ m.reasoning }}</hm>{% endif %}\
        {% if m.content %}<say>{{ m.content }}</say>{% endif %}CALLS";
    let cdata = "<do name=\"{{ f.name }}\">{% for k, v in f.arguments | items %}<arg name=\"{{ k }}\">\
        {{ '<![CDATA[' ~ v ~ ']]>' if v is string and '<' in v else v }}</arg>{% endfor %}</do>";
    let addressed = "<to>{{ f.name }}<body>{\"name\":\"{{ f.name }}\",\"args\":{{ f.arguments | tojson }}}";
    let one = || call("f", &json!({"n": 1}));
    let cases = [
        (
            "JSON",
            template(PLAIN, JSON_CALL),
            "Hi <run>f<with>{\"n\": 1}</run>",
            [vec![text("Hi")], one()].concat(),
        ),
        (
            "reasoning under another key, and text in a frame",
            template(framed, JSON_CALL),
            "<hm>plan</hm><say>a </s> b</say><run>f<with>{\"n\": 1}</run>",
            [vec![reasoning("plan"), text("a </s> b")], one()].concat(),
        ),
        (
            "CDATA",
            template(PLAIN, cdata),
            "<do name=\"f\"><arg name=\"s\"><![CDATA[a<b]]></arg><arg name=\"n\">1</arg></do>",
            call("f", &json!({"s": "a<b", "n": 1})),
        ),
        (
            "the name twice",
            template(PLAIN, addressed),
            "<to>f<body>{\"name\":\"f\",\"args\":{\"n\":1}}",
            one(),
        ),
        (
            "arguments as text, and a call with no marker",
            template(PLAIN, "{{ '@@' + f.name + '\n' + f.arguments }}"),
            "a @@b\nc@@f\n{\"n\": 1}",
            [vec![text("a @@b\nc")], one()].concat(),
        ),
    ];
    for (why, template, output, wanted) in cases {
        assert_eq!(read(&Model::new(&template).form(), output, true), wanted, "{why}");
    }
}

#[test]
fn a_syntax_that_cannot_be_read_back_gives_way_to_the_general_prompt() {
    let cases = [
        (
            "keys are tags",
            "<do {{ f.name }}>{% for k, v in f.arguments | items %}<{{ k }}>{{ v }}</{{ k }}>{% endfor %}</do>",
        ),
        ("no arguments", "<run>{{ f.name }}</run>"),
        ("arguments in a string", "<run>{{ f.name }} {{ f.arguments | tojson | tojson }}</run>"),
        ("the turn ends first", "<|stop|><run>{{ f.name }}<with>{{ f.arguments | tojson }}</run>"),
    ];
    for (why, call) in cases {
        let (prompt, form) = Model::new(&template(PLAIN, call)).prompt(vec![Message::new(User, "q")]);
        assert!(form.is_foreign && prompt.contains("<tool_call>"), "{why}: {}", form.syntax);
    }
}

#[test]
fn a_template_that_lists_no_tools_is_told_of_them_with_its_own_syntax() {
    let unlisting = template(PLAIN, JSON_CALL).replace("if tools", "if false");
    let (prompt, form) = Model::new(&unlisting).prompt(vec![Message::new(User, "q")]);
    let example = "<run>THE NAME<with>{\"A PARAMETER\": \"ITS VALUE\"}</run>";
    assert!(prompt.contains("{\"name\": \"f\"") && prompt.contains(example), "{prompt}");
    assert!(form.holds_every_call && !form.is_foreign);
}

#[test]
fn a_strict_template_gets_short_ids_alternating_turns_and_its_system_prompt() {
    let strict = "{{ tools | map(attribute='function.name') | join if tools }}{% set n = namespace(turns=0) %}\
        {% for m in messages %}{% if m.role in ['user', 'assistant'] and not m.tool_calls %}\
        {% if (m.role == 'user') != n.turns is even %}{{ raise_exception('order') }}{% endif %}\
        {% set n.turns = n.turns + 1 %}{% endif %}\
        {% if m.role == 'user' %}({{ messages[0].content ~ ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }})\
        {% elif m.tool_calls %}{% for c in m.tool_calls %}{% if c.id | length != 9 %}{{ raise_exception('id') }}{% endif %}\
        [RUN]{{ c.function.name }}[ID]{{ c.id }}[WITH]{{ c.function.arguments | tojson }}{% endfor %}<|stop|>\
        {% elif m.role != 'system' %}{{ m.tool_call_id }}{{ m.content }}<|stop|>{% endif %}{% endfor %}";
    let model = Model::new(strict);
    let round = [calling("a long id", json!({})), Message::result("a long id".into(), "r".into())];
    let start = [Message::new(System, "s"), Message::new(User, "q")];
    let written = "[RUN]f[ID]c00000001[WITH]{}<|stop|>c00000001r<|stop|>";
    assert_eq!(model.prompt([&start[..], &round].concat()).0, format!("f(s\n\nq){written}"));
    let asked_again = [&start[..], &round, &start[1..]].concat();
    assert_eq!(model.prompt(asked_again).0, format!("f(q){written}(no message)<|stop|>(s q)"));
}

#[test]
fn harmony_is_read_as_its_template_and_as_its_models_write_it() {
    let model = Model::new(HARMONY);
    let form = model.form();
    assert_eq!(form.opening, Opening::Either);
    let end = model.tokenizer.control_id("<|end|>").unwrap();
    assert!(
        model.dialect.spoken_controls(&model.tokenizer).contains(&end),
        "it ends a message, not the turn"
    );
    let called = call("f", &json!({"n": 1}));
    let cases = [
        ("<|channel|>final<|message|>Hi", vec![text("Hi")]),
        (" to=functions.f<|channel|>commentary json<|message|>{\"n\": 1}", called.clone()),
        ("<|channel|>commentary to=functions.f <|constrain|>json<|message|>{\"n\":1}", called.clone()),
        (
            "<|channel|>commentary<|message|>I look.<|end|><|start|>assistant<|channel|>analysis to=functions.f<|message|>{\"n\":1}",
            [vec![text("I look.")], called].concat(),
        ),
    ];
    for (rest, wanted) in cases {
        let output = format!("<|channel|>analysis<|message|>plan<|end|><|start|>assistant{rest}");
        assert_eq!(read(&form, &output, true), [vec![reasoning("plan")], wanted].concat(), "{rest}");
    }
    let both = Message { content: "I look.".into(), reasoning: "plan".into(), ..calling("1", json!({})) };
    let (prompt, _) = model.prompt(vec![Message::new(User, "q"), both]);
    assert!(prompt.contains("analysis<|message|>plan\n\nI look.<|end|>"), "{prompt}");
}

#[test]
fn a_grammar_lets_messages_have_their_headers() {
    let tokenizer = byte_tokenizer(&[], &["<|stop|>"]);
    let rig = GrammarRig { grammars: Grammars::new(&tokenizer, &[]).unwrap(), tokenizer };
    let free = Model::new(HARMONY).form();
    let forced = Form { must_call: true, ..free.clone() };
    let unmarked = Model::new(&template(PLAIN, "@@{{ f.name }}:{{ f.arguments | tojson }}")).form();
    let array = Constraint::Schema(json!({"type": "array"}));
    let plan = "<|channel|>analysis<|message|>plan<|end|><|start|>assistant";
    let called = |n: &str| {
        format!("{plan}<|channel|>commentary to=functions.f <|constrain|>json<|message|>{{\"n\": {n}}}")
    };
    let cases = [
        (&forced, None, called("1"), true),
        (&forced, None, format!("{plan}<|channel|>final<|message|>No"), false),
        (&free, None, called("1"), true),
        (&free, None, called("true"), false),
        (&free, Some(&array), format!("{plan}<|channel|>final<|message|>[1]"), true),
        (&free, Some(&array), format!("{plan}<|channel|>final<|message|>No"), false),
        (&unmarked, None, "a @@ b @@f:{\"n\": 1}".to_owned(), true),
        (&unmarked, None, "a @@ b @@f:{\"n\": true}".to_owned(), false),
    ];
    for (form, constraint, output, is_allowed) in cases {
        assert_eq!(rig.accepts(constraint, form, &output), is_allowed, "{output}");
    }
}

#[test]
fn any_split_of_any_output_in_harmony_gives_the_same_reply() {
    let form = Model::new(HARMONY).form();
    let mut fragments: Vec<_> = form.syntax.texts().chain(form.syntax.markers()).collect();
    fragments.extend([
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|end|>",
        "final",
        "f",
    ]);
    fragments.extend(["to=functions.f<|message|>{", "\"n\": 1", "}", " ", "\n", "é"]);
    let fragments: Vec<_> = fragments.into_iter().map(String::from).collect();
    for_any((vec(select(fragments), 0..12), any::<bool>()), |(parts, is_whole)| {
        let output = parts.concat();
        let whole = parse(&form, [output.as_str()], is_whole);
        prop_assert_eq!(parse(&form, output.split_inclusive(|_| true), is_whole), whole);
        Ok(())
    });
}

#[test]
fn whatever_arguments_a_template_writes_are_read_back() {
    let models = Sample::ALL.map(|sample| Model::new(&sample.template()));
    let strings = "[a1 \n\"'\\\\{}\\[\\](),:=<>é]{0,12}";
    for_any((0..models.len(), strings, any::<i32>()), |(nth, s, n)| {
        let arguments = json!({"s": s, "n": n});
        let (prompt, form) = models[nth].prompt(vec![Message::new(User, "q")]);
        let (whole, _) = models[nth].prompt(vec![Message::new(User, "q"), calling("1", arguments.clone())]);
        let output = whole[prompt.len()..].split("<|im_end|>").next().unwrap();
        let pieces: Vec<Piece> = parse(&form, output.split_inclusive(|_| true), true);
        prop_assert_eq!(pieces, call("f", &arguments), "{:?}", output);
        Ok(())
    });
}
