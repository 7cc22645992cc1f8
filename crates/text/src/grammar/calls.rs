//! The grammar of a reply that calls tools, in the model's own syntax.

use super::json::{self, JsonSpacing};
use super::lark::{Lark, Unwritable, literal, regex};
use super::{bare_keys, python, tagged};
use crate::reply::pattern::{CHANNEL, ID, INDEX, NAME};
use crate::reply::syntax::ArgumentStyle;
use crate::reply::{Form, Opening, Syntax};
use crate::schema::Schema;

const ANY_TEXT: &str = "/(?s:.*)/";

/// A call to one tool, from its name on.
pub struct Call {
    /// A terminal's body.
    head: String,
    /// A rule's name.
    pub arguments: String,
}

pub fn call(lark: &mut Lark, syntax: &Syntax, name: &str, schema: &Schema) -> Result<Call, Unwritable> {
    let arguments = match &syntax.arguments {
        &ArgumentStyle::Json { is_compact } => {
            let spacing = if is_compact { JsonSpacing::Compact } else { JsonSpacing::Spaced };
            json::rule(lark, schema, schema.root(), spacing)
        }
        ArgumentStyle::BareKeys { quote } => bare_keys::arguments(lark, quote, schema)?,
        ArgumentStyle::Python => python::arguments(lark, schema)?,
        ArgumentStyle::Tagged(tags) => tagged::arguments(lark, tags, schema)?,
    };
    lark.check_size()?;
    Ok(Call { head: spelled(&syntax.head, name), arguments })
}

/// The rule for a whole answer: some of these `calls`, or where the model may choose, `answer` or any text.
pub fn start(lark: &mut Lark, form: &Form, calls: &[Call], answer: Option<String>) -> String {
    if answer.is_none() && !form.must_call {
        return free(lark, form, calls);
    }
    let mut forms = Vec::from_iter(answer.map(|answer| framed(lark, form, answer)));
    if !calls.is_empty() {
        let call = any_call(lark, calls);
        forms.push(format!("{} {call} {}", opening(lark, form), rest(lark, form, &call)));
    }
    let forms = forms.join(" | ");
    match &form.thought {
        // The engine leaves reasoning free only if one token opens it.
        Some(thought) if thought.has_header() && form.opening == Opening::Either => {
            let open = lark.terminal(format!("\" \"? {}", literal(&thought.open)));
            format!("({open} {})? ({forms})", lark.until(&thought.close))
        }
        _ => forms,
    }
}

/// Any text, until a call begins.
fn free(lark: &mut Lark, form: &Form, calls: &[Call]) -> String {
    let syntax = &form.syntax;
    if calls.is_empty() {
        return ANY_TEXT.to_owned();
    }
    let call = any_call(lark, calls);
    let rest = rest(lark, form, &call);
    if syntax.is_bare() {
        let bracket = regex_syntax::escape(&syntax.before.trim_start()[..1]);
        let text = regex(&format!(r"[^{bracket}\s](?s:.*)"));
        return format!("{text} | {} {call} {rest}", fixed(lark, &syntax.before));
    }
    if !syntax.open.is_empty()
        && let Some((_, opened)) = syntax.before.split_once(&syntax.open)
    {
        return format!("{ANY_TEXT} | {} {} {call} {rest}", lark.until(&syntax.open), fixed(lark, opened));
    }
    let before = spelled(syntax.before.trim_start(), "");
    let begun =
        |call: &Call| format!("{} {}", lark.until_match(&format!("{before} {}", call.head)), call.arguments);
    format!("{ANY_TEXT} | ({}) {rest}", calls.iter().map(begun).collect::<Vec<_>>().join(" | "))
}

fn any_call(lark: &mut Lark, calls: &[Call]) -> String {
    let whole = |call: &Call| format!("{} {}", lark.terminal(call.head.clone()), call.arguments);
    let calls: Vec<_> = calls.iter().map(whole).collect();
    lark.rule(calls.join(" | "))
}

/// All that stands before the first name, in a reply that has only calls. Its text may be there, and empty.
fn opening(lark: &mut Lark, form: &Form) -> String {
    let Form { syntax, frame, .. } = form;
    if syntax.is_bare() {
        return fixed(lark, &syntax.before);
    }
    let closes: Vec<_> = frame.closes.iter().map(|close| literal(close)).collect();
    let empty_text = match frame.opens.first() {
        Some(open) if !closes.is_empty() => format!("({}? ({}))", literal(open), closes.join(" | ")),
        _ => String::new(),
    };
    let before = spelled(&syntax.before, "");
    match (empty_text.is_empty(), syntax.before.is_empty()) {
        (true, true) => String::new(),
        (true, false) => lark.terminal(format!("/\\n{{1,2}}/? {before}")),
        (false, true) => lark.terminal(empty_text) + "?",
        (false, false) => lark.terminal(format!("{empty_text}? {before}")),
    }
}

/// All that follows the first call's arguments.
fn rest(lark: &mut Lark, form: &Form, call: &str) -> String {
    let after = fixed(lark, &form.syntax.after);
    match &form.syntax.between {
        Some(between) if !form.single_call => {
            format!("({} {call})* {after}", separator(lark, &form.syntax, between))
        }
        _ => after,
    }
}

/// A model that writes a call on several lines may begin the next on a new one, though its template does not.
fn separator(lark: &mut Lark, syntax: &Syntax, between: &str) -> String {
    match between.strip_suffix(&syntax.before) {
        Some(end) if syntax.before.contains('\n') && !end.ends_with('\n') => {
            lark.terminal(format!("{} \"\\n\"? {}", spelled(end, ""), spelled(&syntax.before, "")))
        }
        _ => fixed(lark, between),
    }
}

/// The prompt may have opened the text already.
fn framed(lark: &mut Lark, form: &Form, answer: String) -> String {
    let Some(open) = form.frame.opens.first() else { return answer };
    let open = lark.terminal(format!("\" \"? {}", literal(open)));
    let close = form.frame.answer_close.as_deref().map(|close| literal(close) + "?");
    format!("{open}? {answer} {}", close.unwrap_or_default())
}

/// A terminal for a pattern that has no name, or nothing for an empty one.
fn fixed(lark: &mut Lark, pattern: &str) -> String {
    if pattern.is_empty() { String::new() } else { lark.terminal(spelled(pattern, "")) }
}

/// A terminal's body for a pattern.
fn spelled(pattern: &str, name: &str) -> String {
    let mut terms = Vec::new();
    let mut text = String::new();
    for c in pattern.chars() {
        let slot = match c {
            ID => "[A-Za-z0-9_-]{1,40}",
            INDEX => "[0-9]{1,4}",
            CHANNEL => r"(<\|channel\|>commentary)?( (<\|constrain\|> ?)?json|<\|constrain\|>json)?",
            NAME => {
                text += name;
                continue;
            }
            _ => {
                text.push(c);
                continue;
            }
        };
        terms.extend([literal(&std::mem::take(&mut text)), regex(slot)]);
    }
    terms.push(literal(&text));
    terms.join(" ")
}
