//! The syntax of calls, from what a template writes for none, one and two arguments, and for one and two calls.
//! Invariant: a syntax is given only if the parser reads the template's own call back with it.

use std::sync::Arc;

use serde_json::{Value as Json, json};

use super::diff::{common_prefix, common_suffix};
use super::probe::{self, KEY, Probe, SECOND_KEY, SECOND_NAME, VALUE, word};
use super::turn::Turn;
use crate::reply::pattern::{self, ID, INDEX, NAME, atoms, is_marker};
use crate::reply::syntax::{ArgumentStyle, CDATA, Tags};
use crate::reply::{self, Form, Parser, Piece, Syntax};

struct CallProbe<'a> {
    probe: &'a Probe<'a>,
    turn: &'a Turn,
}

/// How arguments are written, and what stands at their two ends.
struct Layout {
    head: String,
    style: ArgumentStyle,
    /// From the last string's last character to the end of the arguments.
    closing: String,
}

pub fn syntax(probe: &Probe, turn: &Turn) -> Result<Syntax, &'static str> {
    let probe = CallProbe { probe, turn };
    let syntax = probe.derive().ok_or("writes calls in a form that hf2q cannot describe")?;
    if syntax.texts().any(|text| probe.probe.before_end(text).is_some()) {
        return Err("ends the turn inside a call");
    }
    if probe.is_read_back(&syntax) { Ok(syntax) } else { Err("writes calls that cannot be read back") }
}

pub fn example(probe: &Probe, turn: &Turn) -> Option<String> {
    let probe = CallProbe { probe, turn };
    let call = probe.written(&[json!({"A PARAMETER": "ITS VALUE"})])?;
    Some(probe::unmasked(&probe.within_turn(&call).trim().replace(NAME, "THE NAME")))
}

fn two_strings() -> Json {
    json!({word(KEY): word(VALUE), word(SECOND_KEY): word(VALUE)})
}

impl CallProbe<'_> {
    /// Calls with these arguments, and whatever follows them.
    fn written(&self, arguments: &[Json]) -> Option<String> {
        Some(self.turn.calls(&self.probe.transcript(&[probe::calling(arguments)])?).to_owned())
    }

    /// As [`CallProbe::written`], with a slot for each number, since the template's own numbers count the calls.
    fn pattern(&self, arguments: &[Json]) -> Option<String> {
        let index = INDEX.to_string();
        let is_number = |atom: &str| atom.bytes().all(|byte| byte.is_ascii_digit());
        Some(
            atoms(&self.written(arguments)?)
                .map(|atom| if is_number(atom) { &index } else { atom })
                .collect(),
        )
    }

    fn derive(&self) -> Option<Syntax> {
        let call = self.pattern(&[two_strings()])?;
        let (before, call) = call.split_at(call.find(NAME)?);
        let Layout { head, style, closing } = self.layout(call)?;
        let after_arguments = |call: &str| {
            let (_, rest) = call.split_once(SECOND_KEY)?.1.split_once(VALUE)?;
            let (gap, rest) = match &style {
                ArgumentStyle::Tagged(tags) => (tags.gap.as_str(), rest.strip_prefix(&closing)?),
                _ => ("", rest.split_once(&closing)?.1),
            };
            Some(rest.strip_prefix(gap).unwrap_or(rest).to_owned())
        };
        let after = self.within_turn(&after_arguments(call)?).trim_end().to_owned();
        let between = self.pattern(&[two_strings(), json!({})]).and_then(|calls| {
            let between = after_arguments(&calls)?.split_once(SECOND_NAME)?.0.to_owned();
            self.probe.before_end(&between).is_none().then_some(between)
        });
        // Where the header opens the first call, one that follows text begins as a second one does.
        let variant = if before.is_empty() { between.clone() } else { inner_tag(before) };
        let syntax = Syntax {
            open: self.open(before).to_owned(),
            before: before.to_owned(),
            variants: variant.into_iter().filter(|variant| !variant.contains('}')).collect(),
            head,
            arguments: style,
            between,
            after,
        };
        is_sound(&syntax).then_some(syntax)
    }

    /// The part of a rendering's end that the model writes before it ends its turn.
    fn within_turn<'t>(&'t self, end: &'t str) -> &'t str {
        let unshared = || &end[..end.len() - common_suffix(end, &self.turn.answer_end).len()];
        self.probe.before_end(end).unwrap_or_else(unshared)
    }

    /// The first marker, if it is whole, and opens neither reasoning nor text.
    fn open<'t>(&self, before: &'t str) -> &'t str {
        let first = atoms(before.trim_start()).next().unwrap_or_default();
        let thought = self.turn.thought.iter().map(|thought| &*thought.open);
        let mut others = self.turn.frame.opens.iter().map(String::as_str).chain(thought);
        let is_own =
            is_marker(first) && first.ends_with(['>', ']']) && !others.any(|open| open.contains(first));
        if is_own { first } else { "" }
    }

    /// `call` begins with its name, and has [`two_strings`].
    fn layout(&self, call: &str) -> Option<Layout> {
        let (to_key, rest) = call.split_once(KEY)?;
        let (to_value, rest) = rest.split_once(VALUE)?;
        let (to_second_key, _) = rest.split_once(SECOND_KEY)?;
        let bracketed = |head: &str, style, closing: &str| {
            Some(Layout { head: head.to_owned(), style, closing: closing.to_owned() })
        };
        if let Some(head) = to_key.strip_suffix('"').and_then(|text| text.trim_end().strip_suffix('{')) {
            bracketed(head, ArgumentStyle::Json { is_compact: !to_value.contains(' ') }, "}")
        } else if let Some(head) = to_key.strip_suffix('{') {
            let quote = to_value.strip_prefix(':').filter(|quote| is_marker(quote))?;
            bracketed(head, ArgumentStyle::BareKeys { quote: quote.to_owned() }, "}")
        } else if let Some(head) = to_key.strip_suffix('(') {
            bracketed(head, ArgumentStyle::Python, ")")
        } else {
            self.tagged(to_key, to_value, to_second_key)
        }
    }

    /// The three texts stand before the first key, before its value, and between that and the second key.
    fn tagged(&self, to_key: &str, to_value: &str, to_second_key: &str) -> Option<Layout> {
        let empty = self.pattern(&[json!({})])?;
        let shared = common_prefix(to_key, &empty[empty.find(NAME)?..]);
        let open = to_key[shared.len()..].trim_start();
        let value_end = to_second_key.strip_suffix(open)?;
        let pad = if to_value.ends_with('\n') && value_end.starts_with('\n') { "\n" } else { "" };
        let (close, gap) = value_end[pad.len()..].split_at(value_end[pad.len()..].trim_end().len());
        let string_middle = to_value.strip_suffix(pad)?;
        let mut middles = vec![("string", string_middle.to_owned())];
        let others = [
            ("number", json!(7)),
            ("boolean", json!(true)),
            ("null", Json::Null),
            ("array", json!([])),
            ("object", json!({})),
        ];
        for (kind, value) in others {
            let middle = self.middle(value, string_middle).unwrap_or_else(|| string_middle.to_owned());
            middles.push((kind, middle));
        }
        let awkward = self.written(&[json!({word(KEY): "<&\n"})]).unwrap_or_default();
        let tags = Tags {
            open: open.to_owned(),
            middles,
            pad: pad.to_owned(),
            close: close.to_owned(),
            gap: gap.to_owned(),
            has_cdata: awkward.contains(CDATA[0]),
        };
        let head = to_key.strip_suffix(open)?.to_owned();
        Some(Layout { head, style: ArgumentStyle::Tagged(Arc::new(tags)), closing: format!("{pad}{close}") })
    }

    /// What stands between a key and this value. It ends as a string's does.
    fn middle(&self, value: Json, string_middle: &str) -> Option<String> {
        let call = self.written(&[json!({word(KEY): value})])?;
        let (_, rest) = call.split_once(KEY)?;
        let length = atoms(rest).take(atoms(string_middle).count()).map(str::len).sum();
        let middle = &rest[..length];
        (atoms(middle).last() == atoms(string_middle).last()).then(|| middle.to_owned())
    }

    fn is_read_back(&self, syntax: &Syntax) -> bool {
        let arguments = json!({word(KEY): "two words", word(SECOND_KEY): [{"count": 2, "word": "a"}]});
        let Some(call) = self.written(std::slice::from_ref(&arguments)) else { return false };
        let form = Form { syntax: Arc::new(syntax.clone()), tools: probe::tools().into(), ..Form::default() };
        let mut parser = Parser::new(form);
        let mut parts = Vec::new();
        parser.push(&probe::unmasked(self.within_turn(&call)), &mut parts);
        parser.finish(true, &mut parts);
        let mut pieces = Vec::new();
        for part in parts {
            reply::join(&mut pieces, part);
        }
        pieces
            == [Piece::Call(word(NAME).to_owned()), Piece::Arguments(arguments.to_string()), Piece::CallEnd]
    }
}

/// The tag that holds the name, if another stands around it. Qwen3-Coder often leaves out the outer one.
fn inner_tag(before: &str) -> Option<String> {
    let tag = pattern::markers(before).skip(1).last().filter(|tag| !tag.ends_with(['>', ']']))?;
    Some(before[before.rfind(tag)?..].to_owned())
}

/// Whether only the head has a name, no key or value is left in any part, and tags have what tells them apart.
fn is_sound(syntax: &Syntax) -> bool {
    let has_only =
        |text: &str, slots: &[char]| text.chars().all(|c| !pattern::is_slot(c) || slots.contains(&c));
    let mut around = [&syntax.before, &syntax.after].into_iter().chain(&syntax.between);
    let are_arguments_sound = match &syntax.arguments {
        ArgumentStyle::Tagged(tags) => {
            let mut parts =
                [&tags.open, &tags.close].into_iter().chain(tags.middles.iter().map(|(_, text)| text));
            parts.all(|part| !part.trim().is_empty() && has_only(part, &[])) && syntax.ends().next().is_some()
        }
        _ => true,
    };
    are_arguments_sound
        && has_only(&syntax.head, &[NAME, ID, INDEX])
        && around.all(|part| has_only(part, &[ID, INDEX]))
}
