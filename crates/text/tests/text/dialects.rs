//! Conversations through templates that each have one of the habits of published ones.

use hf2q_formats::gguf::Metadata;
use hf2q_text::Role::{Assistant, System, User};
use hf2q_text::reply::{Opening, Thought};
use hf2q_text::{ChatTemplate, Conversation, Dialect, Message, Prompted, Tokenizer, Tool, ToolCall};
use serde_json::json;

use crate::common::{TestFolder, smollm};

/// `rule` stands at the top of each turn. `[` and `]` stand for the markers.
fn template(rule: &str) -> String {
    format!(
        "{{# <tool_call> \"arguments\" </think> #}}{{% for t in tools or [] %}}{{{{ t.function.name }}}};{{% endfor %}}\
         {{% for m in messages %}}{rule}<|im_start|>{{{{ m.role }}}} {{{{ m.content }}}}\
         {{% for c in m.tool_calls %}}{{{{ c.function.name }}}}{{{{ c.function.arguments | tojson }}}}{{% endfor %}}<|im_end|>{{% endfor %}}\
         {{% if add_generation_prompt %}}<|im_start|>{{{{ reasoning_effort }}}}{{{{ '<think>' if enable_thinking }}}}{{% endif %}}"
    )
}

fn refusing(condition: &str) -> String {
    template(&format!("{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"))
}

fn spelled(tokenizer: &Tokenizer, ids: &[u32]) -> String {
    let bytes: Vec<u8> = ids.iter().flat_map(|&id| tokenizer.spelling(id)).copied().collect();
    String::from_utf8(bytes).unwrap().replace("<|im_start|>", "[").replace("<|im_end|>", "]")
}

/// The prompt's text, and the text before each snapshot point.
fn prompt(template: &str, conversation: Conversation) -> (String, Vec<String>, Prompted) {
    let tokenizer = TestFolder::with(&smollm()).tokenizer(300);
    let prompted = Dialect::new(ChatTemplate::new(template).unwrap(), &tokenizer)
        .prompt(&tokenizer, conversation, true)
        .unwrap();
    let snapshot_points =
        prompted.snapshot_points.iter().map(|&at| spelled(&tokenizer, &prompted.tokens[..at])).collect();
    (spelled(&tokenizer, &prompted.tokens), snapshot_points, prompted)
}

fn calling(ids: &[&str], arguments: &str) -> Message {
    let call = |id: &&str| ToolCall { id: id.to_string(), name: "f".into(), arguments: arguments.into() };
    Message { calls: ids.iter().map(call).collect(), ..Message::new(Assistant, "") }
}

#[test]
fn messages_are_reshaped_only_as_far_as_the_template_needs() {
    let say = Message::new;
    let result = |id: &str| Message::result(id.into(), format!("r{id}"));
    let late = vec![
        say(System, "a"),
        say(System, "b"),
        say(User, "q"),
        say(System, "c"),
        calling(&["1"], ""),
        result("1"),
        say(System, "d"),
    ];
    let named = |role, name: &str, text| Message { name: name.into(), ..say(role, text) };
    let speakers = vec![named(User, "Ada", "a"), named(Assistant, "Bot", "b"), named(User, "Bo", "c")];
    let folded = "[system a\n\nb][user q\n\nc][assistant f{}][tool r1\n\nd][";
    let cases = [
        (
            "in place",
            template(""),
            late.clone(),
            "[system a\n\nb][user q][system c][assistant f{}][tool r1][system d][",
        ),
        ("refused", refusing("m.role == 'system' and not loop.first"), late.clone(), folded),
        (
            "dropped",
            template("{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}"),
            late.clone(),
            folded,
        ),
        ("no system role", refusing("m.role == 'system'"), late[..3].to_vec(), "[user a\n\nb\n\nq]["),
        (
            "before a result",
            template(""),
            vec![calling(&["1"], ""), say(System, "s"), result("1")],
            "[assistant f{}][tool s\n\nr1][",
        ),
        ("a result with no call", template(""), vec![result("1")], "[user r1]["),
        (
            "no user",
            refusing("'user' not in messages | map(attribute='role')"),
            vec![say(System, "s"), calling(&["1"], ""), result("1")],
            "[system s][user ][assistant f{}][tool r1][",
        ),
        (
            "roles must alternate",
            refusing("(m.role == 'user') != loop.index is odd or m.role == 'user' and not m.content"),
            vec![say(Assistant, "a"), say(Assistant, "b"), say(User, "c"), say(User, "d")],
            "[user (no message)][assistant a\n\nb][user c\n\nd][",
        ),
        (
            "an empty answer",
            refusing("not m.content and not m.tool_calls"),
            vec![say(User, "q"), say(Assistant, ""), say(User, "again")],
            "[user q][user again][",
        ),
        (
            "text beside a call is dropped",
            template("").replace("m.content", "m.content if not m.tool_calls"),
            vec![Message { content: "I look".into(), ..calling(&["1"], "") }],
            "[assistant I look][assistant f{}][",
        ),
        ("names are ignored", template(""), speakers.clone(), "[user Ada: a][assistant b][user Bo: c]["),
        (
            "names are shown",
            template("").replace("m.role", "m.name or m.role"),
            speakers,
            "[Ada a][Bot b][Bo c][",
        ),
        (
            "arguments that were cut short",
            template(""),
            vec![calling(&["1"], "{\"a\": \"b")],
            "[assistant f{\"unparsed_arguments\": \"{\\\"a\\\": \\\"b\"}][",
        ),
        (
            "one call a turn",
            refusing("m.tool_calls | length > 1"),
            vec![calling(&["1", "2"], "{\"z\":1,\"a\":2}"), result("2"), result("1")],
            "[assistant f{\"z\": 1, \"a\": 2}][tool r1][assistant f{\"z\": 1, \"a\": 2}][tool r2][",
        ),
    ];
    for (why, template, messages, wanted) in cases {
        assert_eq!(prompt(&template, Conversation::new(messages)).0, wanted, "{why}");
    }
}

#[test]
fn results_stand_in_the_order_of_their_calls() {
    let result = |id: &str, text: &str| Message::result(id.into(), text.into());
    let two = || calling(&["a", "b"], "");
    let mut other_tools = calling(&["", ""], "");
    other_tools.calls[1].name = "g".into();
    let cases = [
        ("swapped", vec![two(), result("b", "2"), result("a", "1")], "[tool 1][tool 2]"),
        ("one is missing", vec![two(), result("b", "2")], "[tool (no result)][tool 2]"),
        ("the client made a new id", vec![two(), result("x", "2"), result("a", "1")], "[tool 1][tool 2]"),
        (
            "one id for both",
            vec![calling(&["a", "a"], ""), result("a", "1"), result("a", "2")],
            "[tool 1][tool 2]",
        ),
        (
            "two for one call",
            vec![two(), result("a", "1"), result("a", "3"), result("b", "2")],
            "[tool 1\n\n3][tool 2]",
        ),
        (
            "names and no ids",
            vec![other_tools, Message { name: "g".into(), ..result("", "2") }, result("", "1")],
            "[tool 1][tool 2]",
        ),
        (
            "a message for each call",
            vec![calling(&["a"], ""), calling(&["b"], ""), result("b", "2"), result("a", "1")],
            "[assistant f{}f{}][tool 1][tool 2]",
        ),
        (
            "a late result",
            vec![two(), result("a", "1"), calling(&["c"], ""), result("b", "2"), result("c", "3")],
            "[tool 1][assistant f{}][tool 3][user The result of an earlier call to f:\n2]",
        ),
    ];
    for (why, messages, end) in cases {
        let text = prompt(&template(""), Conversation::new(messages)).0;
        assert!(text.ends_with(&format!("{end}[")), "{why}: {text}");
    }
}

#[test]
fn the_template_named_tool_use_takes_over_when_there_are_tools() {
    let tokenizer = TestFolder::with(&smollm()).tokenizer(300);
    let mut metadata = Metadata::default();
    metadata.set("tokenizer.chat_template", "plain {{ messages[0].content }}");
    metadata.set("tokenizer.chat_template.tool_use", template(""));
    let dialect = Dialect::new(ChatTemplate::from_metadata(&metadata).unwrap().unwrap(), &tokenizer);
    for (tools, wanted) in [(vec![], "plain q"), (vec![Tool::new("f", None, None, false)], "f;[user q][")] {
        let conversation = Conversation { tools, ..Conversation::new(vec![Message::new(User, "q")]) };
        let prompted = dialect.prompt(&tokenizer, conversation, false).unwrap();
        assert_eq!(spelled(&tokenizer, &prompted.tokens), wanted);
    }
}

#[test]
fn reasoning_in_brackets_is_found_and_goes_back_as_a_part_of_the_content() {
    let template = "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}\
        {{ '[THINK]' ~ p.thinking ~ '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %};{% endfor %}";
    let answer = Message { reasoning: "hm".into(), ..Message::new(Assistant, "a") };
    let (text, _, prompted) = prompt(template, Conversation::new(vec![Message::new(User, "q"), answer]));
    assert_eq!(text, "q;[THINK]hm[/THINK]a;");
    assert_eq!(prompted.form.thought, Some(Thought::BRACKETS));
}

#[test]
fn a_template_that_knows_no_tools_is_told_of_them_in_plain_messages() {
    let messages =
        vec![Message::new(User, "q"), calling(&["1"], "{}"), Message::result("1".into(), "r".into())];
    let conversation = Conversation {
        tools: vec![Tool::new("f", Some("Finds".into()), None, false)],
        ..Conversation::new(messages)
    };
    let (text, _, prompted) = prompt(crate::common::CHATML, conversation);
    let end = "[assistant\n<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>]\n[user\n<tool_result>\nr\n</tool_result>]\n";
    assert!(
        text.starts_with("[system\n") && text.contains("\"description\": \"Finds\"") && text.ends_with(end),
        "{text}"
    );
    assert!(prompted.form.is_foreign);
}

#[test]
fn effort_and_a_prefix_decide_where_the_reply_begins() {
    let picky = refusing("reasoning_effort is defined and reasoning_effort not in ['low', 'xhigh']");
    let question = Message::new(User, "q");
    let answer = Message::new(Assistant, "Sure<|im_end|>");
    let cases = [
        ("none", vec![question.clone()], "[user q][", Opening::Either),
        ("high", vec![question.clone()], "[user q][xhigh<think>", Opening::Reasoning),
        ("Minimal", vec![question, answer], "[user q][low<think>\n</think>\n\nSure]", Opening::Answer),
    ];
    for (effort, messages, wanted, opening) in cases {
        let (text, _, prompted) = prompt(
            &picky,
            Conversation { effort: effort.parse().ok(), continues: true, ..Conversation::new(messages) },
        );
        assert_eq!((text.as_str(), prompted.form.opening), (wanted, opening));
        assert_eq!(
            prompted.tokens.iter().filter(|&&id| id == prompted.tokens[0] + 1).count(),
            1,
            "one end of a turn"
        );
    }
}

#[test]
fn snapshot_points_stand_where_a_fork_an_edit_and_the_next_turn_would_part() {
    let roles = [System, User, Assistant, User];
    let messages =
        roles.into_iter().zip(["s", "a", "b", "c"]).map(|(role, text)| Message::new(role, text)).collect();
    let (text, snapshot_points, _) = prompt(
        &template(""),
        Conversation {
            variables: json!({"enable_thinking": true}).as_object().unwrap().clone(),
            ..Conversation::new(messages)
        },
    );
    assert_eq!(text, "[system s][user a][assistant b][user c][<think>");
    assert_eq!(
        snapshot_points,
        ["[system s][", "[system s][user a][assistant b][", &text[..40], &text[..39]]
    );
}

#[test]
fn a_prompt_that_is_too_long_to_run_gets_no_snapshot_points() {
    let tokenizer = TestFolder::with(&smollm()).tokenizer(300);
    let dialect = Dialect::new(ChatTemplate::new(&template("")).unwrap(), &tokenizer);
    let within = |limit| {
        let conversation = Conversation::new(vec![Message::new(System, "s"), Message::new(User, "a")]);
        dialect.prompt_with_images(&tokenizer, conversation, limit).unwrap().0
    };
    let length = within(0).tokens.len();
    assert!(!within(length).snapshot_points.is_empty());
    assert!(within(length - 1).snapshot_points.is_empty());
}
