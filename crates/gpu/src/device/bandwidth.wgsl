// Reads a buffer of zeros. Each thread takes 16 words, and neighbouring threads take neighbouring ones.
@group(0) @binding(0) var<storage, read_write> words: array<vec4<u32>>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    var bits = vec4(0u);
    for (var nth = 0u; nth < 16u; nth++) { bits |= words[(16u * group.x + nth) * 256u + thread]; }
    // No compiler can know that this never happens.
    if any(bits != vec4(0u)) { words[0] = bits; }
}
