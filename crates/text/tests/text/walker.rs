//! A seeded model that knows nothing, and writes whatever a grammar allows.

use hf2q_text::reply::{Form, Parser, Piece, join};
use hf2q_text::{Grammars, Tokenizer, Tool};
use serde_json::Value as Json;

use super::samples::Sample;

const MAX_BYTES: usize = 20_000;
/// Chance alone would not spell these. Some would make a careless grammar write a value of the wrong type.
const WORDS: [&str; 10] = ["null", "true", "False", "12", "-0.5", "[1]", "{}", " ", "é", "\n"];
/// Each ends a value, a container or a call in some syntax.
const ENDINGS: [&str; 11] =
    ["\"", "]", "}", ")", "</tool_call>", "</function>", "</invoke>", "</｜DSML｜invoke>", ":", ">", "@"];

pub fn forced(sample: Sample, tools: Vec<Tool>) -> Form {
    Form { tools: tools.into(), must_call: true, single_call: true, ..sample.form() }
}

/// The arguments of one forced call, as the parser reads them back.
pub fn arguments(
    tokenizer: &Tokenizer,
    grammars: &Grammars,
    form: &Form,
    mut seed: u64,
) -> Result<Json, String> {
    let mut random = |below: usize| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (seed >> 33) as usize % below
    };
    let string_end = &*form.syntax.string_end();
    let mut guide = grammars.guide(None, form).map_err(|error| error.to_string())?;
    let mut bytes = Vec::new();
    loop {
        let so_far = |problem: String| format!("{problem}, after {:?}", String::from_utf8_lossy(&bytes));
        let mut allowed = guide.mask().map_err(|error| so_far(error.to_string()))?.to_list();
        if allowed.contains(&tokenizer.end_ids()[0]) {
            break;
        } else if allowed.is_empty() || bytes.len() > MAX_BYTES {
            return Err(so_far("the call does not end".to_owned()));
        }
        // An exponent of random digits would be past what a float holds.
        let starts_exponent =
            |id: &u32| tokenizer.bytes(*id).first().is_some_and(|byte| b"eE".contains(byte));
        if bytes.last().is_some_and(u8::is_ascii_digit) && !allowed.iter().all(starts_exponent) {
            allowed.retain(|id| !starts_exponent(id));
        }
        // A long call hurries to its end, a character at a time.
        let is_long = bytes.len() > MAX_BYTES / 50;
        if is_long && allowed.iter().any(|&id| tokenizer.bytes(id).len() == 1) {
            allowed.retain(|&id| tokenizer.bytes(id).len() == 1);
        }
        let list: &[&str] = match random(8) {
            0 => &ENDINGS,
            1 if !is_long => &WORDS,
            2 => &[string_end],
            _ if is_long => &[string_end],
            _ => &[],
        };
        let texts = list.iter().cycle().skip(random(WORDS.len())).take(list.len());
        let mut runs = texts.filter_map(|text| tokenizer.encode_plain(text).ok());
        // An ending that a string can also hold as text would be written for ever.
        let run = runs.find(|ids| guide.legal_run(ids) == ids.len());
        let ids = match run {
            Some(run) if random(8) > 0 => run,
            _ => vec![allowed[random(allowed.len())]],
        };
        for id in ids {
            guide.consume(id).map_err(|error| error.to_string())?;
            bytes.extend_from_slice(tokenizer.spelling(id));
        }
    }
    let output = String::from_utf8(bytes).map_err(|error| error.to_string())?;
    let mut parser = Parser::new(form.clone());
    let mut parts = Vec::new();
    let mut pieces = Vec::new();
    parser.push(&output, &mut parts);
    parser.finish(true, &mut parts);
    for piece in parts {
        join(&mut pieces, piece);
    }
    match &pieces[..] {
        [Piece::Call(_), Piece::Arguments(arguments), Piece::CallEnd] => {
            serde_json::from_str(arguments).map_err(|error| format!("{error} in {output:?}"))
        }
        _ => Err(format!("{output:?} is read as {pieces:?}")),
    }
}
