//! llama.cpp's grammars.

use hf2q_text::Constraint;
use hf2q_text::reply::Form;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::grammars::GrammarRig;

/// The same language, with a recursive rule that adds nothing to it, so that it is matched by characters.
fn recursive(source: &str) -> String {
    format!("{}\nroot ::= body | never\nnever ::= \"~\" never \"~\" | \"~\"", source.replace("root", "body"))
}

#[test]
fn a_grammar_matches_what_it_would_without_a_lexer() {
    let cases: [(&str, &str, &[&str], &[&str]); 11] = [
        ("a choice", r#"root ::= "yes" | "no""#, &["yes", "no"], &["", "ye", "yesno"]),
        ("a repeat that must give some back", r#"root ::= [a-z]+ "ing" [0-9]"#, &["inging1"], &["ing1"]),
        ("a literal that begins another", r#"root ::= "abc" "x" | "a" "bd""#, &["abd", "abcx"], &["abc"]),
        (
            "counts",
            r#"root ::= "ab"{2} [0-9]{1,2} "c"{ 1, } "d"{0}"#,
            &["abab1c", "abab12cc"],
            &["ab1c", "abab123c", "abab1cd"],
        ),
        ("two counts on one term", r#"root ::= "a"{2}* "b""#, &["b", "aaaab"], &["ab"]),
        ("empty alternatives", "root ::= gap \"a\" \"\"\ngap ::= | \" \"", &["a", " a"], &["  a"]),
        (
            "escapes",
            r#"root ::= "\x41\u00e9\n\"/\\" [\]\t-]"#,
            &["Aé\n\"/\\]", "Aé\n\"/\\-"],
            &["Aé\n\"/\\a"],
        ),
        ("negation, and any character", r"root ::= [^a-c\uD800-\uDFFF] .", &["dé", "é\n"], &["ab", "d"]),
        (
            "comments, lines and CRLF",
            "\u{feff}# one\r\nroot ::= (\r\n \"#\" # two\r\n two-b\r\n) |\r\n \"c\"\r\ntwo-b ::= \"b\"",
            &["#b", "c"],
            &["#"],
        ),
        ("nesting", r#"root ::= "(" root* ")""#, &["(()())"], &["(()"]),
        ("left recursion", "root ::= root \"+\" digit | digit\ndigit ::= [0-9]", &["1+2+3"], &["1+"]),
    ];
    let rig = GrammarRig::new();
    for (why, source, right, wrong) in cases {
        for source in [source.to_owned(), recursive(source)] {
            let grammar = Constraint::grammar(source);
            for text in right.iter().chain(wrong) {
                let accepts = rig.accepts(Some(&grammar), &Form::default(), text);
                assert_eq!(accepts, right.contains(text), "{why}: {text:?} in {grammar:?}");
            }
        }
    }
    assert!(matches!(Constraint::grammar("start: \"::=\"".into()), Constraint::Lark(_)));
}

#[test]
fn a_grammar_that_is_wrong_is_refused_with_its_line_or_its_rule() {
    let nested = format!("root ::= {}", "(".repeat(100_000));
    let cases = [
        ("main ::= \"a\"", "no rule named `root`"),
        ("root ::= item", "no rule named `item`"),
        ("root ::= a\na ::= (\"b\"", "line 2 of its GBNF lacks a `)`"),
        ("root ::= \"a\")", "unmatched `)`"),
        ("root ::= \"a", "ends inside quotes"),
        ("root ::= [z-a]", "no character"),
        ("root ::= \"a\"{3,2}", "a count"),
        (r#"root ::= "\d""#, "unknown escape"),
        (r#"root ::= "\x4g""#, "2 hex digits"),
        ("root ::= <think> .*", "names a token"),
        (&nested, "over 100 deep"),
    ];
    let rig = GrammarRig::new();
    for (source, words) in cases {
        let guide = rig.grammars.guide(Some(&Constraint::grammar(source.into())), &Form::default());
        let message = guide.err().unwrap().to_string();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn any_text_gives_a_guide_or_an_error_that_names_the_format() {
    let rig = GrammarRig::new();
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    proptest!(config, |(body in r#"(root|::=|"é"|\[a-c\]|[-\]\[()|*+?{}1,.^"\\xu#é \n]){0,9}"#)| {
        let grammar = Constraint::Gbnf(format!("root ::= {body}"));
        if let Err(error) = rig.grammars.guide(Some(&grammar), &Form::default()) {
            prop_assert!(error.to_string().starts_with("the answer's format"), "{error}");
        }
    });
}
