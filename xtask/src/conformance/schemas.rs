//! Schemas as pydantic and zod write them: each library must take whatever our grammars allow, in every syntax.

use std::process::Command;

use hf2q_text::{Grammars, Tool};
use serde_json::json;

use super::CheckContext;
use super::dialects::small_tokenizer;
use super::samples::Sample;
use super::walker;
use crate::process::Run;
use crate::{Result, workspace};

pub const CHECKS: super::Checks = &[("text-schemas-pydantic", pydantic), ("text-schemas-zod", zod)];

fn pydantic(context: &CheckContext) -> Result<()> {
    check(context, || context.peers.python("oracles/peer_schemas.py"))
}

fn zod(context: &CheckContext) -> Result<()> {
    check(context, || {
        let mut node = Command::new("node");
        node.arg(workspace::root().join("conformance/oracles/peer_schemas.cjs"));
        node.env("NODE_PATH", context.peers.folder().join("zod/node_modules"));
        node
    })
}

/// Alone, `library` prints its schemas by name. Given a file of arguments, it validates them.
fn check(context: &CheckContext, library: impl Fn() -> Command) -> Result<()> {
    let tokenizer = small_tokenizer(context)?;
    let grammars = Grammars::new(&tokenizer, &[])?;
    let schemas = library().json()?;
    let seeds = if context.thorough { 20 } else { 1 };
    let mut samples = Vec::new();
    for (name, schema) in schemas.as_object().ok_or("the schemas are not an object")? {
        for syntax in Sample::ALL {
            let form = walker::forced(syntax, vec![Tool::new("f", None, Some(schema.clone()), true)]);
            for _ in 0..seeds {
                let arguments = walker::arguments(&tokenizer, &grammars, &form, samples.len() as u64);
                let arguments = arguments.map_err(|error| format!("{name}, {syntax:?}: {error}"))?;
                samples.push(json!({"name": name, "syntax": format!("{syntax:?}"), "arguments": arguments}));
            }
        }
    }
    if samples.is_empty() {
        return Err("there are no schemas".into());
    }
    let path = context.scratch("samples.json");
    std::fs::write(&path, json!(samples).to_string())?;
    library().arg(path).shown()
}
