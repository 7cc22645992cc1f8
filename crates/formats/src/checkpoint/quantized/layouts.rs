//! Each library's names and shapes for the parts of a quantized matrix.
//!
//! Invariant: a [`QuantizedMatrix`] that leaves here has a line in each of its tables for each of its rows.

use super::matrix::{Offset, QuantizedMatrix, ScaleFactor};
use super::plane::{Packing, Plane};
use super::{Parts, QuantSettings};
use crate::Error;
use crate::checkpoint::raw::Raw;
use crate::checkpoint::{Element, QuantScheme};

pub enum LayoutFault {
    Missing(String),
    Misfit(String),
    /// A variant that is not read.
    Layout(String),
    File(Error),
}

fn misfit(codes: &Raw, what: &str, part: &Raw) -> LayoutFault {
    let show = |raw: &Raw| format!("{} {:?}", raw.element, raw.shape);
    LayoutFault::Misfit(format!("its codes are {} and its {what} {}", show(codes), show(part)))
}

/// The matrix whose codes are the tensor `name`, if there is one.
pub fn recognise(
    name: &str,
    parts: &mut Parts,
    settings: &QuantSettings,
) -> Result<Option<QuantizedMatrix>, LayoutFault> {
    use Element::*;
    let Some(codes) = parts.peek(name).filter(|raw| raw.shape.len() >= 2 && raw.len() > 0).cloned() else {
        return Ok(None);
    };
    let module = name.strip_suffix(".weight");
    let scale_names = [format!("{name}_scale_inv"), format!("{name}_scale")].into_iter().chain(
        module.into_iter().flat_map(|module| ["scale", "qscale_weight"].map(|s| format!("{module}.{s}"))),
    );
    let matrix = if let Some(module) = name.strip_suffix(".qweight") {
        transposed(module, codes, parts, settings)?
    } else if let Some(weight) = name.strip_suffix("_packed").filter(|weight| weight.ends_with("weight")) {
        let scales = parts.need(&format!("{weight}_scale"))?;
        match codes.element {
            I32 => packed_integers(weight, codes, scales, parts, settings)?,
            _ => four_bit_floats(weight, codes, scales, parts)?,
        }
    } else if let Some(stem) = name.strip_suffix("blocks")
        && codes.element == U8
        && codes.width() == 16
    {
        let scales = parts.need(&format!("{stem}scales"))?;
        let rows = codes.reshaped([&codes.shape[..codes.shape.len() - 2], &[codes.height() * 16]].concat());
        let rows =
            rows.filter(|rows| rows.shape.len() >= 2).ok_or_else(|| misfit(&codes, "scales", &scales))?;
        four_bit_floats(stem.trim_end_matches(['_', '.']), rows, scales, parts)?
    } else if let Some(module) = module
        && codes.element == U32
    {
        mlx(module, codes, parts, settings)?
    } else if !matches!(codes.element, E4M3 | E5M2 | I8 | U8) {
        return Ok(None);
    } else if let Some(scales) = scale_names.into_iter().find_map(|scales| parts.take(&scales)) {
        match (codes.element, scales.element) {
            (U8, _) | (I8, U8 | E8M0 | E4M3) => four_bit_floats(name, codes, scales, parts)?,
            _ => scaled_bytes(name, codes, scales, parts, settings)?,
        }
    } else if settings.has_tiles() && module.is_some() {
        return Err(LayoutFault::Missing(format!("{name}_scale_inv")));
    } else {
        return Ok(None);
    };
    parts.take(name);
    let module = matrix.name.trim_end_matches(".weight");
    let input =
        [".input_scale", ".activation_scale", "_activation_scale", ".qscale_act", ".input_global_scale"]
            .iter()
            .find_map(|ending| {
                let raw = parts.take(&format!("{module}{ending}")).filter(|raw| raw.len() == 1)?;
                Some(ScaleFactor { raw, is_reciprocal: ending.contains("global") })
            });
    Ok(Some(QuantizedMatrix { input, ..matrix }))
}

/// A matrix without zero points. `tiles` are the sizes that the settings allow for, and are tried first.
fn tiled(
    name: &str,
    scheme: QuantScheme,
    codes: Plane,
    rows: &[usize],
    scales: Raw,
    tiles: &[(usize, usize)],
) -> Result<QuantizedMatrix, LayoutFault> {
    let (height, stack) = rows.split_last().expect("a matrix has rows");
    let misfits = || misfit(&codes.raw, "scales", &scales);
    let mut grid = scale_grid(&scales, stack, *height).ok_or_else(misfits)?;
    let (rows_per_line, group) = tile_size(&grid, *height, codes.width, tiles).ok_or_else(misfits)?;
    match grid.element {
        Element::U8 => grid.element = Element::E8M0,
        element if !element.is_float() => return Err(misfit(&codes.raw, "scales", &scales)),
        _ => {}
    }
    Ok(QuantizedMatrix {
        name: name.to_owned(),
        scheme,
        shape: [rows, &[codes.width]].concat(),
        codes,
        scales: Plane { rows_per_line, ..Plane::elements(grid) },
        group,
        offset: Offset::Zero(0.0, None),
        group_of: None,
        global: None,
        input: None,
    })
}

/// The rows and the columns that share one of the grid's scales: the first of `tiles` that fits, or else an even share.
fn tile_size(grid: &Raw, height: usize, width: usize, tiles: &[(usize, usize)]) -> Option<(usize, usize)> {
    let fits = |(rows, columns): &(usize, usize)| {
        height.div_ceil(*rows) == grid.height() && width.div_ceil(*columns) == grid.width()
    };
    let is_even = height.is_multiple_of(grid.height()) && width.is_multiple_of(grid.width());
    let even = is_even.then(|| (height / grid.height(), width / grid.width()));
    tiles.iter().copied().find(fits).or(even)
}

/// The scales with one axis for the tiles down a matrix, and one for those across it.
fn scale_grid(scales: &Raw, stack: &[usize], height: usize) -> Option<Raw> {
    let tiles = match *scales.shape.strip_prefix(stack).unwrap_or(&[0]) {
        _ if scales.len() == 1 => return scales.reshaped(vec![1, 1]),
        [] | [1] => [1, 1],
        [rows] if rows == height => [rows, 1],
        [down, across] | [down, 1, across, 1] => [down, across],
        _ => return None,
    };
    scales.reshaped([stack, &tiles].concat())
}

fn rows_of(raw: &Raw) -> Vec<usize> {
    raw.shape[..raw.shape.len() - 1].to_vec()
}

/// A table with one element for each scale.
fn beside_scales(matrix: &QuantizedMatrix, what: &str, table: &Raw) -> Result<Plane, LayoutFault> {
    let raw = table.reshaped(matrix.scales.raw.shape.clone());
    let raw = raw.ok_or_else(|| misfit(&matrix.codes.raw, what, table))?;
    Ok(Plane { rows_per_line: matrix.scales.rows_per_line, ..Plane::elements(raw) })
}

/// A table of words, whose columns hold one code for each line of the scales.
fn packed_zeros(
    matrix: &QuantizedMatrix,
    zeros: Raw,
    packing: Packing,
    bits: usize,
) -> Result<Plane, LayoutFault> {
    let scales = &matrix.scales;
    let mut shape = scales.raw.shape.clone();
    shape[scales.raw.shape.len() - 2] = (scales.raw.height() * bits).div_ceil(32);
    if zeros.shape != shape || zeros.element != Element::I32 {
        return Err(misfit(&matrix.codes.raw, "zero points", &zeros));
    }
    Ok(Plane { raw: zeros, packing, width: scales.width, rows_per_line: scales.rows_per_line })
}

fn with_groups(matrix: QuantizedMatrix, group_of: Option<Raw>) -> Result<QuantizedMatrix, LayoutFault> {
    match group_of {
        Some(raw) if raw.shape != [matrix.codes.width] || raw.element != Element::I32 => {
            Err(misfit(&matrix.codes.raw, "g_idx", &raw))
        }
        _ => Ok(QuantizedMatrix { group_of, ..matrix }),
    }
}

/// FP8 or int8, with a scale for the tensor, each row, each group or each tile.
fn scaled_bytes(
    name: &str,
    codes: Raw,
    scales: Raw,
    parts: &mut Parts,
    settings: &QuantSettings,
) -> Result<QuantizedMatrix, LayoutFault> {
    let scheme = if codes.element.is_float() { QuantScheme::Fp8 } else { QuantScheme::CompressedInt };
    let rows = rows_of(&codes);
    let mut matrix = tiled(name, scheme, Plane::elements(codes), &rows, scales, &settings.tiles())?;
    if let Some(zeros) = parts.take(&format!("{name}_zero_point")) {
        matrix.offset = Offset::Zero(0.0, Some(beside_scales(&matrix, "zero points", &zeros)?));
    }
    with_groups(matrix, parts.take(&format!("{name}_g_idx")))
}

/// MXFP4 or NVFP4, as ModelOpt, compressed-tensors, DeepSeek, gpt-oss and MLX store them.
fn four_bit_floats(
    name: &str,
    codes: Raw,
    scales: Raw,
    parts: &mut Parts,
) -> Result<QuantizedMatrix, LayoutFault> {
    let rows = rows_of(&codes);
    let width = codes.width() * codes.element.bytes() * 2;
    let (scheme, group) =
        if scales.element == Element::E4M3 { (QuantScheme::Nvfp4, 16) } else { (QuantScheme::Mxfp4, 32) };
    if !matches!(scales.element, Element::U8 | Element::E8M0 | Element::E4M3)
        || !width.is_multiple_of(group)
        || scales.shape != [&rows[..], &[width / group]].concat()
    {
        return Err(misfit(&codes, "scales", &scales));
    }
    let mut matrix = tiled(name, scheme, Plane::new(codes, Packing::E2M1, width), &rows, scales, &[])?;
    for (ending, is_reciprocal) in [("scale_2", false), ("global_scale", true)] {
        if scheme == QuantScheme::Nvfp4
            && let Some(raw) = parts.take(&format!("{name}_{ending}"))
        {
            if ![1, rows[..rows.len() - 1].iter().product()].contains(&raw.len()) {
                return Err(misfit(&matrix.codes.raw, "global scale", &raw));
            }
            matrix.global = Some(ScaleFactor { raw, is_reciprocal });
        }
    }
    Ok(matrix)
}

/// compressed-tensors' `pack-quantized`. Signed codes and zero points are stored from their least value up.
fn packed_integers(
    name: &str,
    codes: Raw,
    scales: Raw,
    parts: &mut Parts,
    settings: &QuantSettings,
) -> Result<QuantizedMatrix, LayoutFault> {
    let words = codes.width();
    let kinds = settings.integer_codes();
    let shape = parts.take(&format!("{name}_shape"));
    let fits = |(bits, width): &(usize, usize)| (width * bits).div_ceil(32) == words;
    // Whole groups tell the width without a read of `weight_shape`, which may not have arrived yet.
    let grouped = kinds.iter().map(|(bits, group)| (*bits, group.map_or(0, |group| group * scales.width())));
    let mut found: Vec<_> = grouped.filter(fits).collect();
    found.dedup();
    if (found.len() != 1 || kinds.iter().any(|(_, group)| group.is_none()))
        && let Some(shape) = shape.filter(|shape| !shape.element.is_float())
    {
        let last = shape.bytes(shape.len() - 1..shape.len()).map_err(LayoutFault::File)?;
        let width = shape.element.integers(&last).next().and_then(|width| u32::try_from(width).ok());
        found = kinds.iter().map(|(bits, _)| (*bits, width.unwrap_or(0) as usize)).filter(fits).collect();
    }
    let (bits, width) = *found.first().ok_or_else(|| {
        LayoutFault::Misfit(format!("no `config_groups` entry of config.json gives rows of {words} words"))
    })?;

    let rows = rows_of(&codes);
    let least = (1 << (bits - 1)) as f32;
    let codes = Plane::new(codes, Packing::Along(bits), width);
    let mut matrix = tiled(name, QuantScheme::CompressedInt, codes, &rows, scales, &settings.tiles())?;
    matrix.offset = match parts.take(&format!("{name}_zero_point")) {
        None => Offset::Zero(least, None),
        Some(zeros) if zeros.element == Element::I32 => {
            Offset::Zero(0.0, Some(packed_zeros(&matrix, zeros, Packing::Down(bits), bits)?))
        }
        Some(zeros) => Offset::Zero(least, Some(beside_scales(&matrix, "zero points", &zeros)?)),
    };
    with_groups(matrix, parts.take(&format!("{name}_g_idx")))
}

/// GPTQ and AWQ, whose tables have the inputs as their first axis.
fn transposed(
    module: &str,
    codes: Raw,
    parts: &mut Parts,
    settings: &QuantSettings,
) -> Result<QuantizedMatrix, LayoutFault> {
    let layout = settings.word_layout();
    if let Some(layout) =
        layout.clone().filter(|layout| !["gptq", "gptq_v2", "gemm"].contains(&layout.as_str()))
    {
        return Err(LayoutFault::Layout(layout));
    }
    let scales = parts.need(&format!("{module}.scales"))?;
    let zeros = parts.need(&format!("{module}.qzeros"))?;
    let group_of = parts.take(&format!("{module}.g_idx"));
    let (&[first, across], &[_, outputs]) = (&codes.shape[..], &scales.shape[..]) else {
        return Err(misfit(&codes, "scales", &scales));
    };
    if codes.element != Element::I32 {
        return Err(misfit(&codes, "scales", &scales));
    }
    // Bits can differ from module to module, and the zero points show them.
    let bits = [4, 8, 2, 3].into_iter().find(|bits| (outputs * bits).div_ceil(32) == zeros.width());
    let bits = bits.ok_or_else(|| misfit(&codes, "zero points", &zeros))?;
    let inputs = group_of.as_ref().map_or(first * 32 / bits, Raw::len);
    let (scheme, width, packing, zeros_packing) =
        if across == outputs && (inputs * bits).div_ceil(32) == first {
            (QuantScheme::Gptq, inputs, Packing::Along(bits), Packing::Down(bits))
        } else if across * 8 == outputs && bits == 4 {
            (QuantScheme::Awq, first, Packing::DownAwq, Packing::DownAwq)
        } else {
            return Err(misfit(&codes, "scales", &scales));
        };
    let codes = Plane::new(codes.transposed(), packing, width);
    let mut tiles = settings.tiles();
    tiles.retain(|(rows, _)| *rows == 1);
    let mut matrix =
        tiled(&format!("{module}.weight"), scheme, codes, &[outputs], scales.transposed(), &tiles)?;
    // GPTQ's first version stores each zero point less one.
    let shortfall =
        if scheme == QuantScheme::Gptq && layout.as_deref() != Some("gptq_v2") { 1.0 } else { 0.0 };
    matrix.offset =
        Offset::Zero(shortfall, Some(packed_zeros(&matrix, zeros.transposed(), zeros_packing, bits)?));
    with_groups(matrix, group_of)
}

/// MLX's affine codes have float scales. Its other modes have a byte, whose meaning the group's size tells.
fn mlx(
    module: &str,
    mut codes: Raw,
    parts: &mut Parts,
    settings: &QuantSettings,
) -> Result<QuantizedMatrix, LayoutFault> {
    let name = format!("{module}.weight");
    let rows = rows_of(&codes);
    let mut scales = parts.need(&format!("{module}.scales"))?;
    let (bits, group) = settings.mlx_codes(module).ok_or_else(|| {
        LayoutFault::Misfit("config.json has no `quantization` with `bits` and `group_size`".into())
    })?;
    let width = scales.width() * group;
    if bits > 8
        || width * bits != codes.width() * 32
        || scales.shape != [&rows[..], &[scales.width()]].concat()
        || codes.strides.is_some()
    {
        return Err(misfit(&codes, &format!("scales, for groups of {group} codes of {bits} bits,"), &scales));
    }
    match (scales.element, bits) {
        (Element::U8, 4) => {
            scales.element = if group == 16 { Element::E4M3 } else { Element::E8M0 };
            four_bit_floats(&name, codes, scales, parts)
        }
        (Element::U8, 8) => {
            codes.element = Element::E4M3;
            codes.shape = [&rows[..], &[width]].concat();
            tiled(&name, QuantScheme::Fp8, Plane::elements(codes), &rows, scales, &[])
        }
        _ => {
            let codes = Plane::new(codes, Packing::Along(bits), width);
            let matrix = tiled(&name, QuantScheme::MlxAffine, codes, &rows, scales, &[])?;
            let biases = beside_scales(&matrix, "biases", &parts.need(&format!("{module}.biases"))?)?;
            Ok(QuantizedMatrix { offset: Offset::Bias(biases), ..matrix })
        }
    }
}
