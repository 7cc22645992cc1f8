//! Renders a kernel's WGSL from its template. Templates know each other by their files' names, without the folder.

use std::sync::LazyLock;

use hf2q_graph::Error;
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, UndefinedBehavior, Value, context};

use super::GpuKernel;
use super::pairs::{PAIR, renamed};

macro_rules! files {
    ($($path:literal),* $(,)?) => { [$(($path, include_str!($path))),*] };
}

/// Each is rendered after `PRELUDE`.
const KERNELS: &[(&str, &str)] = &files![
    "attention/attend_span.wgsl",
    "attention/flash_attention.wgsl",
    "attention/select.wgsl",
    "experts/admit.wgsl",
    "experts/fetch.wgsl",
    "experts/group.wgsl",
    "experts/route.wgsl",
    "matmul/matmul_matrix.wgsl",
    "matmul/matmul_plain.wgsl",
    "matmul/matmul_slim.wgsl",
    "matmul/matvec.wgsl",
    "matmul/stage.wgsl",
    "recurrent/delta.wgsl",
    "recurrent/delta_chunked.wgsl",
    "recurrent/scan_heads.wgsl",
    "rows/hyper_shares.wgsl",
    "rows/map.wgsl",
    "rows/norm.wgsl",
    "sampling/draw.wgsl",
];
const PRELUDE: &str = concat!(
    include_str!("common.wgsl"),
    include_str!("functions.wgsl"),
    include_str!("formulas.wgsl"),
    include_str!("epilogue.wgsl")
);
const INCLUDES: &[(&str, &str)] = &files![
    "../weights/blocks/affine.wgsl",
    "../weights/blocks/f32.wgsl",
    "../weights/blocks/f8.wgsl",
    "../weights/blocks/fp4.wgsl",
    "../weights/blocks/half.wgsl",
    "../weights/blocks/iq1.wgsl",
    "../weights/blocks/iq4.wgsl",
    "../weights/blocks/pairs.wgsl",
    "../weights/blocks/q6_k.wgsl",
    "../weights/blocks/q8_0.wgsl",
    "../weights/blocks/signed_grid.wgsl",
    "../weights/blocks/simple.wgsl",
    "../weights/blocks/tiny.wgsl",
    "../weights/blocks/tq1_0.wgsl",
    "../weights/in_place.wgsl",
    "../weights/repacked.wgsl",
    "../weights/weights.wgsl",
    "attention/entries.wgsl",
    "attention/spans.wgsl",
    "experts/misses.wgsl",
    "experts/picks.wgsl",
    "matmul/halves.wgsl",
    "matmul/lines.wgsl",
    "matmul/parts.wgsl",
    "pair.wgsl",
    "recurrent/head_columns.wgsl",
    "recurrent/history.wgsl",
    "reduce.wgsl",
    "rows/hadamard.wgsl",
    "scan.wgsl",
];

static TEMPLATES: LazyLock<Result<Environment, minijinja::Error>> = LazyLock::new(|| {
    let mut templates = Environment::new();
    templates.set_syntax(SyntaxConfig::builder().line_statement_prefix("#").build()?);
    templates.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    for &(path, source) in INCLUDES {
        templates.add_template(file_name(path), source)?;
    }
    for &(path, source) in KERNELS {
        templates.add_template_owned(file_name(path), [PRELUDE, source].concat())?;
    }
    Ok(templates)
});

fn file_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

/// The text of every template.
pub fn all_text() -> String {
    KERNELS.iter().chain(INCLUDES).map(|(_, source)| *source).chain([PRELUDE]).collect()
}

pub fn source_of(kernel: &GpuKernel) -> Result<String, Error> {
    let failed =
        |error: &minijinja::Error| Error::Failed(format!("a kernel's template is faulty: {error:#}"));
    let templates = TEMPLATES.as_ref().map_err(failed)?;
    let render = |template: &str, arguments: &Value| templates.get_template(template)?.render(arguments);
    let whole = || {
        if kernel.template != PAIR {
            return render(kernel.template, &kernel.arguments);
        }
        let mut sources = Vec::new();
        for (half, suffix) in kernel.arguments.get_attr("halves")?.try_iter()?.zip(["_first", "_second"]) {
            sources.push(renamed(&render(&half.get_attr("template")?.to_string(), &half)?, suffix));
        }
        render(PAIR, &context! { sources, ..kernel.arguments.clone() })
    };
    whole().map_err(|error| failed(&error))
}
