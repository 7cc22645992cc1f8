//! `hf2q info`.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::ExitCode;

use hf2q_convert::source::Location;
use hf2q_convert::{ConvertOptions, Preset};
use hf2q_formats::gguf::{self, Metadata, TensorSpec, TensorType, Value};
use hf2q_library::{ModelName, ResolveOptions};
use indicatif::{HumanBytes, HumanCount};
use serde::Serialize;
use serde_json::json;

use crate::config::models;
use crate::failure::{CommandError, CommandResult};
use crate::library_args::LibraryArgs;
use crate::model_args::NameArgs;
use crate::{output, progress};

/// Show a model's settings, metadata and tensors
///
/// For a checkpoint, it shows the file that `convert` would make, and makes nothing. Of a GGUF file
/// on the Hub, it reads only the header.
#[derive(clap::Args)]
#[command(after_help = "Example:\n  hf2q info model-q4_k_m.gguf --json")]
pub struct Args {
    #[command(flatten)]
    name: NameArgs,

    #[command(flatten)]
    library: LibraryArgs,

    /// List every tensor too
    #[arg(long)]
    tensors: bool,

    /// Print one JSON value, with every tensor
    #[arg(long)]
    json: bool,
}

/// A tensor as it is shown.
#[derive(Serialize)]
pub struct ListedTensor<'a> {
    pub name: &'a str,
    #[serde(rename = "type")]
    pub ty: String,
    pub shape: &'a [usize],
    pub bytes: usize,
}

impl<'a> ListedTensor<'a> {
    fn new(name: &'a str, ty: TensorType, shape: &'a [usize]) -> Self {
        ListedTensor { name, ty: ty.name().into(), shape, bytes: ty.bytes(shape).unwrap_or_default() }
    }
}

impl<'a> From<&'a TensorSpec> for ListedTensor<'a> {
    fn from(tensor: &'a TensorSpec) -> Self {
        ListedTensor::new(&tensor.name, tensor.ty, &tensor.shape)
    }
}

pub fn tensor_table(tensors: &[ListedTensor]) -> String {
    let names = tensors.iter().map(|tensor| tensor.name.len()).fold(32, usize::max).min(96);
    let row = |t: &ListedTensor| {
        format!("{:<names$} {:<9} {:<18} {:>12}\n", t.name, t.ty, format!("{:?}", t.shape), t.bytes)
    };
    let heading = format!("{:<names$} {:<9} {:<18} {:>12}\n", "tensor", "type", "shape", "bytes");
    heading + &tensors.iter().map(row).collect::<String>()
}

/// A value on one line of a terminal.
pub fn brief(value: &Value) -> String {
    const WIDTH: usize = 100;
    let text = value.to_string();
    text.char_indices().nth(WIDTH).map_or_else(|| text.clone(), |(end, _)| format!("{}…", &text[..end]))
}

#[derive(Default, Serialize)]
struct TypeTotal {
    tensors: usize,
    bytes: u64,
}

pub fn run(args: &Args) -> CommandResult {
    if let Some(path) = args.library.folders().file_of(models::model_of(args.name.get()))? {
        return show_file(args, &gguf::File::open(path)?);
    }
    let name = args.library.locate(args.name.get())?.model;
    let model = ModelName::parse(&name)?;
    if let Some(file) =
        hf2q_library::published_header(&model).map_err(|error| args.library.explained(&name, error))?
    {
        return show_file(args, &file);
    }
    if matches!(model.location, Location::File(_)) {
        let found = hf2q_library::resolve(&name, &ResolveOptions::default(), &|_| {});
        return show_file(args, &gguf::File::open(found.map_err(CommandError::classified)?.path)?);
    }
    // Nothing is written, so the files in this folder are of no concern.
    let output = Some(".hf2q-info.gguf".into());
    let dry_run = ConvertOptions { dry_run: true, text_only: true, output, ..ConvertOptions::default() };
    let made = progress::shown(|report| hf2q_library::convert(&model, None, &dry_run, report))
        .map_err(CommandError::classified)?;
    show(args, None, made.bytes, &made.metadata, made.tensors.iter().map(ListedTensor::from).collect())
}

fn show_file(args: &Args, file: &gguf::File) -> CommandResult {
    let tensors =
        file.tensors().iter().map(|tensor| ListedTensor::new(&tensor.name, tensor.ty, &tensor.shape));
    show(args, file.is_on_disk().then(|| file.path()), file.size(), file.metadata(), tensors.collect())
}

fn show(
    args: &Args,
    path: Option<&Path>,
    bytes: u64,
    metadata: &Metadata,
    tensors: Vec<ListedTensor>,
) -> CommandResult {
    let architecture = metadata.architecture();
    let setting = |name: &str| metadata.setting(name)?.as_u64();
    let preset = Preset::of_file(metadata);
    let tokens =
        metadata.get("tokenizer.ggml.tokens").and_then(Value::as_array).map(|tokens| tokens.len() as u64);
    let parameters: u64 = tensors.iter().map(|tensor| tensor.shape.iter().product::<usize>() as u64).sum();
    let mut types = BTreeMap::<_, TypeTotal>::new();
    for tensor in &tensors {
        let total = types.entry(tensor.ty.as_str()).or_default();
        total.tensors += 1;
        total.bytes += tensor.bytes as u64;
    }
    let mut summary = json!({
        "path": path.map(Path::to_string_lossy),
        "name": metadata.get("general.name").and_then(Value::as_str),
        "architecture": architecture,
        "preset": preset.map(Preset::name),
        "parameters": parameters,
        "bytes": bytes,
        "layers": setting("block_count"),
        "context_length": setting("context_length"),
        "vocab_size": tokens.or(setting("vocab_size")),
        "chat_template": metadata.get("tokenizer.chat_template").is_some(),
    });
    if args.json {
        summary["types"] = json!(types);
        summary["metadata"] = metadata.iter().map(|(key, value)| (key, value_json(value))).collect();
        summary["tensors"] = json!(tensors);
        output::json(&summary)?;
    } else {
        summary["parameters"] = HumanCount(parameters).to_string().into();
        summary["bytes"] = format!("{} ({})", HumanCount(bytes), HumanBytes(bytes)).into();
        print_summary(&summary, &types, metadata)?;
        if args.tensors {
            output::text(format!("\n{}", tensor_table(&tensors)))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// A long array, such as a vocabulary, is given only by its type and length.
pub fn value_json(value: &Value) -> serde_json::Value {
    const LONGEST: usize = 1024;
    match value.as_array() {
        Some(array) if array.len() > LONGEST => json!({ "type": value.type_name(), "length": array.len() }),
        _ => json!(value),
    }
}

fn print_summary(
    summary: &serde_json::Value,
    types: &BTreeMap<&str, TypeTotal>,
    metadata: &Metadata,
) -> Result<(), CommandError> {
    for (name, value) in summary.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        let value =
            value.as_str().map_or_else(|| value.to_string(), |text| text.replace(char::is_control, " "));
        output::line(format!("{:<15} {value}", name.replace('_', " ")))?;
    }
    output::line(format!("\n{:<8} {:>7} {:>12}", "type", "tensors", "size"))?;
    for (ty, total) in types {
        output::line(format!("{ty:<8} {:>7} {:>12}", total.tensors, HumanBytes(total.bytes).to_string()))?;
    }
    output::line("")?;
    for (key, value) in metadata.iter() {
        output::line(format!("{key:<44} {}", brief(value)))?;
    }
    Ok(())
}
