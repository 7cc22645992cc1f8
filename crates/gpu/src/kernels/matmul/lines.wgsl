// The lines that a workgroup of a matmul takes: rows of the step or, in a routed matmul, picks of one
// expert. A pick is one row's choice of one expert.

const TILE_ROWS = {{ tile_rows }}u;

struct Lines { first: u32, count: u32, expert: u32 }

#if routed
#include "picks.wgsl"

#if groups
fn lines_of(nth: u32) -> Lines { return Lines({{ groups }}[3u * nth], {{ groups }}[3u * nth + 1u], {{ groups }}[3u * nth + 2u]); }
fn pick_of(lines: Lines, line: u32) -> u32 { return {{ groups }}[lines.first + min(line, lines.count - 1u)]; }
#else
fn lines_of(nth: u32) -> Lines { return Lines(nth, 1u, expert_of(nth)); }
fn pick_of(lines: Lines, line: u32) -> u32 { return lines.first; }
#endif
fn operand_row(lines: Lines, line: u32) -> u32 { return pick_of(lines, line) / (CHOSEN / {{ runs }}u); }
#else
fn lines_of(nth: u32) -> Lines { return Lines(nth * TILE_ROWS, TILE_ROWS, 0u); }
fn operand_row(lines: Lines, line: u32) -> u32 { return lines.first + line; }
#endif

#if factors
fn factor_of(at: At) -> f32 {
    return {{ factors }}[at.row * {{ runs }}u{{ " + at.column / " ~ parts[0].outputs ~ "u" if runs > 1 else "" }}];
}
#endif

// A part's buffer holds its weight's rows from `first_row` up to `end_row`.
#for part in parts
#set id = loop.index0
#if routed
fn has_work_{{ id }}(lines: Lines) -> bool {
    let first = lines.expert * {{ part.outputs }}u;
    return lines.count > 0u && first < {{ part.end_row }}u && first + {{ part.outputs }}u > {{ part.first_row }}u;
}

fn weight_row_{{ id }}(lines: Lines, output: u32) -> u32 {
    #if part.index
    // The buffer is the expert cache's.
    let slot = {{ part.index }}[{{ index_head }}u + min(lines.expert, EXPERTS - 1u)];
    return slot * {{ part.outputs }}u + min(output, {{ part.outputs - 1 }}u);
    #else
    return clamp(lines.expert * {{ part.outputs }}u + output, {{ part.first_row }}u, {{ part.end_row - 1 }}u) - {{ part.first_row }}u;
    #endif
}

// A cell that holds nothing is given a row past the last.
fn at_{{ id }}(lines: Lines, line: u32, output: u32, cell: u32) -> At {
    let pick = pick_of(lines, line);
    let row = lines.expert * {{ part.outputs }}u + output;
    let is_held = line < lines.count && output < {{ part.outputs }}u && row >= {{ part.first_row }}u && row < {{ part.end_row }}u;
    return At(select(row_count(), pick / CHOSEN, is_held), pick % CHOSEN * {{ part.outputs }}u + output, cell);
}
#else
fn has_work_{{ id }}(lines: Lines) -> bool { return true; }
fn weight_row_{{ id }}(lines: Lines, output: u32) -> u32 { return min(output, {{ part.end_row - part.first_row - 1 }}u); }
fn at_{{ id }}(lines: Lines, line: u32, output: u32, cell: u32) -> At { return At(lines.first + line, {{ part.first_row }}u + output, cell); }
#endif
#endfor
