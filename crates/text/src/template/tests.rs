use serde_json::json;

use super::*;

fn render(source: &str, variables: Json) -> Result<String> {
    ChatTemplate::new(source)?.render(&serde_json::from_value(variables).unwrap())
}

#[test]
fn templates_render_as_in_python() {
    let variables =
        json!({"tool": {"z": "a < b & café", "a": [1, 2.0, 1e-7, null, true], "e": {}}, "s": " a,b "});
    let cases = [
        ("block lines vanish", "  {% if true %}\nx\n  {% endif %}\ny\n", "x\ny"),
        ("a file saved on Windows", "\u{feff}{% if true %}\r\nx\r\n{% endif %}\r\ny", "x\ny"),
        ("generation blocks", "a {%- generation %}\nb{% endgeneration -%} c", "abc"),
        (
            "json",
            "{{ tool | tojson }}",
            r#"{"z": "a < b & café", "a": [1, 2.0, 1e-07, null, true], "e": {}}"#,
        ),
        (
            "indented json",
            "{{ {'k': [1], 'e': []} | tojson(indent=2) }}",
            "{\n  \"k\": [\n    1\n  ],\n  \"e\": []\n}",
        ),
        ("ascii json", "{{ 'é🦀\n' | tojson(ensure_ascii=true) }}", r#""\u00e9\ud83e\udd80\n""#),
        (
            "compact json",
            "{{ {'b': 1, 'a': 2} | tojson(separators=(',', ':'), sort_keys=true) }}",
            r#"{"a":2,"b":1}"#,
        ),
        ("methods", "{{ s.strip().split(',')[-1] }}{{ tool.get('none', 'c') }}", "bc"),
        ("printing", "{{ [true, none, 'a'] }}", "[True, None, 'a']"),
        (
            "collections",
            "{{ s is sequence }} {{ tool is sequence }} {{ none is iterable }}",
            "True True False",
        ),
        (
            "absent values",
            "{{ tools is none }} {{ thinking is defined }} {{ thinking | length }}",
            "True False 0",
        ),
        (
            "loop controls",
            "{% for i in range(3, 0, -1) %}{{ i }}{% if i == 2 %}{% break %}{% endif %}{% endfor %}",
            "32",
        ),
        ("the date", "{{ strftime_now('%d %b %Y') | length }}", "11"),
    ];
    for (why, source, want) in cases {
        assert_eq!(render(source, variables.clone()).unwrap(), want, "{why}");
    }
}

#[test]
fn a_raised_exception_keeps_its_text() {
    let source =
        "{% macro check() %}{{ raise_exception('roles must alternate') }}{% endmacro %}{{ check() }}";
    assert!(
        matches!(render(source, json!({})), Err(Error::TemplateRefused(text)) if text == "roles must alternate")
    );
}

#[test]
fn runaway_templates_are_stopped() {
    let flood = "{% set line = 'x' * 1000000 %}{% for i in range(1000) %}{{ line }}{% endfor %}";
    assert!(render(flood, json!({})).unwrap_err().to_string().contains("over 64 MiB"));

    let mut spin =
        ChatTemplate::new("{% for i in range(9999) %}{% for j in range(9999) %}{% endfor %}{% endfor %}")
            .unwrap();
    assert_eq!(spin.environment.fuel(), Some(MAX_INSTRUCTIONS));
    spin.environment.set_fuel(Some(10_000));
    assert!(spin.render(&Chat::new(&[])).unwrap_err().to_string().contains("ran too long"));
    assert!(matches!(ChatTemplate::new("{% if %}"), Err(Error::TemplateSyntax(_))));
}

#[test]
fn a_template_that_is_cancelled_stops_at_its_next_output() {
    let cancellation = crate::Cancellation::default();
    let rendered = cancellation.run(|| {
        cancellation.cancel();
        render("Hi", json!({}))
    });
    assert!(matches!(rendered, Some(Err(Error::Cancelled))));
    assert!(cancellation.run(|| ()).is_none());
    assert_eq!(render("Hi", json!({})).unwrap(), "Hi");
}
