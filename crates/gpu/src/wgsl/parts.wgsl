// Hands a workgroup to the part whose tiles hold it.
let lines = lines_of(group.x);
#for part in parts
if group.y < {{ part.end_tile }}u {
    if has_work_{{ loop.index0 }}(lines) { part_{{ loop.index0 }}(lines, group.y - {{ part.first_tile }}u, thread); }
    return;
}
#endfor
