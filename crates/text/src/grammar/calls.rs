//! The grammar of a reply that calls tools, in the model's own syntax.

use super::json::{self, JsonSpacing};
use super::lark::{Lark, Unwritable, literal};
use super::{gemma, tagged};
use crate::reply::syntax::GEMMA_CALL;
use crate::reply::{Form, Syntax};
use crate::schema::Schema;

/// The rule for a whole answer: some of these `calls`, or where the model may choose, `answer` or any text.
pub fn start(lark: &mut Lark, form: &Form, calls: &[String], answer: Option<String>) -> String {
    let call = lark.rule(calls.join(" | "));
    let [open, close] = form.syntax.ends();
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
    match answer {
        _ if form.must_call => opened,
        Some(answer) => format!("{answer} | {opened}"),
        None if open.is_empty() => format!("/[^{{\\s](?s:.*)/ | {calls}"),
        None => format!("/(?s:.*)/ | {} {calls}", lark.until(open)),
    }
}

/// One call, from just after its opening.
pub fn call(lark: &mut Lark, syntax: Syntax, name: &str, schema: &Schema) -> Result<String, Unwritable> {
    let arguments = match (syntax, syntax.tags()) {
        (_, Some(tags)) => tagged::arguments(lark, syntax, tags, schema)?,
        (Syntax::Gemma, _) => gemma::arguments(lark, schema)?,
        _ => json::rule(lark, schema, schema.root(), JsonSpacing::Spaced),
    };
    let close = syntax.ends()[1];
    let [before, after] = match (syntax, syntax.tags()) {
        (_, Some(tags)) => {
            let outer = if syntax == Syntax::QwenXml { format!("\n{close}") } else { String::new() };
            [format!("\n{}{name}{}>\n", tags.call[0], tags.quote), format!("{}{outer}", tags.call[1])]
        }
        (Syntax::Gemma, _) => [format!("{GEMMA_CALL}{name}"), close.to_owned()],
        (Syntax::Llama, _) => [format!("{{\"name\": {}, \"parameters\": ", literal(name)), "}".to_owned()],
        _ => [format!("\n{{\"name\": {}, \"arguments\": ", literal(name)), format!("}}\n{close}")],
    };
    lark.check_size()?;
    Ok(lark.rule(format!("{} {arguments} {}", literal(&before), literal(&after))))
}
