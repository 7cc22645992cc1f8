//! `hf2q diff`.

use std::iter::zip;
use std::path::PathBuf;
use std::process::ExitCode;

use hf2q_formats::gguf::diff::{self, How, KeyDifference, TensorDiff};
use hf2q_formats::gguf::{File, Value};
use serde_json::json;

use super::info::{brief, value_json};
use crate::failure::{CommandError, CommandResult};
use crate::output;

/// Compare two GGUF files, tensor by tensor
///
/// Exits with 0 if they are the same, 1 if they differ, and 2 if one cannot be read.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  hf2q diff ours.gguf theirs.gguf --metadata")]
pub struct Args {
    /// The first file
    #[arg(value_name = "A.gguf")]
    a: PathBuf,

    /// The second file
    #[arg(value_name = "B.gguf")]
    b: PathBuf,

    /// Compare the metadata too
    #[arg(long)]
    metadata: bool,

    /// Print one JSON value
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> CommandResult {
    let a = File::open(&args.a).map_err(CommandError::usage)?;
    let b = File::open(&args.b).map_err(CommandError::usage)?;
    let tensors = diff::tensors(&a, &b);
    let keys = args.metadata.then(|| diff::keys(a.metadata(), b.metadata()));
    let same = tensors.differences.is_empty() && keys.as_ref().is_none_or(Vec::is_empty);
    if args.json {
        let key = |pair: &KeyDifference| json!({ "key": pair.key, "a": pair.a.map(value_json), "b": pair.b.map(value_json) });
        let metadata = keys.map(|keys| keys.iter().map(key).collect::<Vec<_>>());
        output::json(
            &json!({ "same": same, "by_type": tensors.by_type, "tensors": tensors.differences, "metadata": metadata }),
        )?;
    } else {
        print_tensors(&tensors)?;
        if let Some(keys) = &keys {
            print_keys(keys)?;
        }
    }
    Ok(if same { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn print_tensors(diff: &TensorDiff) -> Result<(), CommandError> {
    for difference in &diff.differences {
        let how = match difference.how {
            How::Missing => "missing from the second file".into(),
            How::Extra => "extra in the second file".into(),
            How::Shape { a, b } => format!("shape {a:?} against {b:?}"),
            How::Type { a, b } => format!("type {a} against {b}"),
            How::Bytes { differing_bytes, bytes, share, first_offset } => {
                let percent = 100.0 * share;
                let decimals = (1.0 - percent.log10().floor()).max(2.0) as usize;
                format!(
                    "{differing_bytes} of {bytes} bytes differ ({percent:.decimals$}%), the first at offset {first_offset}"
                )
            }
        };
        output::line(format!("{}: {how}", difference.name))?;
    }
    if !diff.differences.is_empty() {
        output::line("")?;
    }
    output::line(format!(
        "{:<8} {:>7} {:>9} {:>13} {:>13}",
        "type", "tensors", "differing", "bytes", "differing"
    ))?;
    for (ty, row) in &diff.by_type {
        let tensors = row.tensors;
        let differing = row.differing_tensors;
        output::line(format!(
            "{ty:<8} {tensors:>7} {differing:>9} {:>13} {:>13}",
            row.bytes, row.differing_bytes
        ))?;
    }
    let total: usize = diff.by_type.values().map(|row| row.tensors).sum();
    match diff.differences.len() {
        0 => output::line(format!("\nall {total} tensors are the same")),
        count => output::line(format!("\n{count} of {total} tensors differ")),
    }
}

fn print_keys(keys: &[KeyDifference]) -> Result<(), CommandError> {
    let shown =
        |value: Option<&Value>| value.map_or("nothing".into(), |v| format!("{} {}", v.type_name(), brief(v)));
    for KeyDifference { key, a, b } in keys {
        let first_difference = || {
            let items = zip(a.as_ref()?.as_array()?.iter(), b.as_ref()?.as_array()?.iter());
            items.enumerate().find(|(_, (x, y))| !x.is_identical(y))
        };
        match first_difference() {
            Some((index, (x, y))) => {
                output::line(format!("{key}[{index}]: {} against {}", shown(Some(&x)), shown(Some(&y))))?
            }
            None => output::line(format!("{key}: {} against {}", shown(*a), shown(*b)))?,
        }
    }
    match keys.len() {
        0 => output::line("the metadata is the same"),
        count => output::line(format!("metadata keys that differ: {count}")),
    }
}
