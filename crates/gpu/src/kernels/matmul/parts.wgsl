// Hands a workgroup to the part whose tiles hold it.
let lines = lines_of(group.x);
let tile = first_across + group.y;
#for part in parts
if tile < {{ part.end_tile }}u {
    if has_work_{{ loop.index0 }}(lines) { part_{{ loop.index0 }}(lines, tile - {{ part.first_tile }}u, thread); }
    return;
}
#endfor
