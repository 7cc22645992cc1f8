// Two kernels in one dispatch. Each has been given its own names, and the second's workgroups follow the first's.
{{ sources | join }}

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    if group.y < {{ first_tiles }}u {
        main_first(group, thread);
    } else {
        main_second(group - vec3(0u, {{ first_tiles }}u, 0u), thread);
    }
}
