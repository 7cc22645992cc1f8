//! What models write, and the trees that it gives.

use hf2q_markdown::{MAX_DEPTH, MarkdownStream, Node, NodeKind, parse};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Each node as it prints, with its children in brackets. Text is bare.
fn outline(nodes: &[Node]) -> String {
    let mut text = String::new();
    for (index, node) in nodes.iter().enumerate() {
        match &node.kind {
            NodeKind::Text(words) => text += words,
            kind => text += &format!("{kind:?}").replace('"', ""),
        }
        let next = nodes.get(index + 1).map_or(0, |next| next.depth);
        text += &if next > node.depth { "[".to_owned() } else { "]".repeat(node.depth - next) };
    }
    text
}

#[test]
fn what_models_write_gives_its_tree() {
    let cases = [
        (
            "bullets under numbers",
            "1. a\n   - x\n2. b\n   - y",
            "List(Some(1))[Item[aList(None)[Item[x]]]Item[bList(None)[Item[y]]]]",
        ),
        (
            "the same, not indented",
            "1. a\n- x\n2. b",
            "List(Some(1))[Item[a]]List(None)[Item[x]]List(Some(2))[Item[b]]",
        ),
        (
            "a table with no outer pipes, and a pipe in a cell",
            "a | b\n--- | ---:\nx \\| y | 2",
            "Table[Row[HeadCell(Left)[a]HeadCell(Right)[b]]Row[Cell(Left)[x | y]Cell(Right)[2]]]",
        ),
        (
            "a fence on a bullet's line",
            "- ```sh\n  ls\n\n  pwd\n  ```\n\nafter",
            "List(None)[Item[CodeBlock(sh)[CodeLine(ls)CodeLine()CodeLine(pwd)]]]Paragraph[after]",
        ),
        ("a fence that is still open", "```\n*a*", "CodeBlock()[CodeLine(*a*)]"),
        ("indented code, and a rule", "    a\n\n---", "CodeBlock()[CodeLine(a)]Rule"),
        ("emphasis", "_a_ **b** ~~c~~", "Paragraph[Emphasis[a] Strong[b] Strikethrough[c]]"),
        (
            "marks that are none",
            "snake_case_name, 2 * 3, ~5~ $a*b*c$",
            "Paragraph[snake_case_name, 2 * 3, ~5~ $a*b*c$]",
        ),
        ("a line's end", "a\r\nb", "Paragraph[aBreakb]"),
        ("a task", "- [x] a", "List(None)[Item[Checkbox(true)a]]"),
        (
            "bare addresses",
            "(https://a.example/b_c), www.a.example, not main.rs",
            "Paragraph[(Link(https://a.example/b_c)[https://a.example/b_c]), \
             Link(https://www.a.example)[www.a.example], not main.rs]",
        ),
        ("an image", "![cat](http://a.example/c.png)", "Paragraph[Link(http://a.example/c.png)[cat]]"),
        (
            "HTML",
            "<script>\nrun()\n</script>\na <b>c</b>",
            "Paragraph[<script>Breakrun()Break</script>]Paragraph[a <b>c</b>]",
        ),
    ];
    for (why, text, wanted) in cases {
        assert_eq!(outline(&parse(text)), wanted, "{why}");
    }
}

#[test]
fn a_link_to_anything_but_the_web_or_mail_stays_text() {
    for text in [
        "[a](javascript:alert(1))",
        "[a *b*](JaVaScRiPt&#58;alert(1))",
        "<javascript:alert(1)>",
        "![a](data:text/html,b)",
        "[a](/api/tags)",
        "[a](//a.example)",
        "javascript://a.example/%0Aalert(1)",
    ] {
        assert_eq!(outline(&parse(text)), format!("Paragraph[{text}]"));
    }
}

#[test]
fn nesting_has_a_limit_and_loses_no_text() {
    let nodes = parse(&format!("{} deep", ">".repeat(10_000)));
    assert_eq!(nodes.last(), Some(&Node { depth: MAX_DEPTH, kind: NodeKind::Text("deep".to_owned()) }));
}

#[test]
fn a_link_finds_its_address_when_the_stream_ends() {
    let mut stream = MarkdownStream::default();
    for piece in ["[a]\n\nb\n\nc\n\n", "[a]: http://a.example"] {
        stream.push(piece);
    }
    assert_eq!(stream.finish(), 1);
    assert_eq!(stream.nodes()[1].kind, NodeKind::Link("http://a.example".to_owned()));
}

fn pieces() -> impl Strategy<Value = Vec<&'static str>> {
    let marks = [
        "a",
        "é b",
        " ",
        "    ",
        "\n",
        "\n",
        "\n\n",
        "1",
        ". ",
        "- ",
        "-",
        "*",
        "_",
        "`",
        "```",
        "#",
        "> ",
        "|",
        "=",
        "<p>",
        "[c](",
        "http://a.example",
        ")",
        "$",
        "~~",
    ];
    prop::collection::vec(prop::sample::select(marks.to_vec()), 0..40)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), cases: 1000, ..ProptestConfig::default() })]

    #[test]
    fn a_stream_always_shows_the_tree_of_its_text(pieces in pieces()) {
        let mut stream = MarkdownStream::default();
        let mut text = String::new();
        let mut shown = Vec::new();
        for piece in pieces {
            text += piece;
            let kept = stream.push(piece);
            shown.truncate(kept);
            shown.extend_from_slice(&stream.nodes()[kept..]);
            prop_assert_eq!(&shown, &parse(&text), "{:?}", text);
        }
        prop_assert!(shown.first().is_none_or(|first| first.depth == 0));
        prop_assert!(shown.windows(2).all(|pair| pair[1].depth <= pair[0].depth + 1));
    }
}
