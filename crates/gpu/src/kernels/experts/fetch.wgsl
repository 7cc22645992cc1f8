// Copies the experts that `admit.wgsl` listed from the host's memory to their slots. A workgroup takes a word for each
// thread at a time, and there are enough of them to keep the bus full.

const WORKGROUPS = {{ workgroups }}u;
const CHUNKS = {{ chunks }}u;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let count = {{ fetches }}[0];
    #if part
    let own = count * ({{ part }}[0] + vec2(0u, 1u)) / {{ part }}[1];
    #else
    let own = vec2(0u, count);
    #endif
    for (var item = own.x * CHUNKS + group.y; item < own.y * CHUNKS; item += WORKGROUPS) {
        let expert = {{ fetches }}[1u + 2u * (item / CHUNKS)];
        let slot = {{ fetches }}[2u + 2u * (item / CHUNKS)];
        let chunk = item % CHUNKS;
        #for copy in copies
        {
            // Before this weight's first chunk, it wraps around.
            let word = (chunk - {{ copy.first_chunk }}u) * THREADS + thread;
            if word < {{ copy.words }}u { {{ copy.slots }}[slot * {{ copy.words }}u + word] = {{ copy.home }}[expert * {{ copy.words }}u + word]; }
        }
        #endfor
        if chunk == 0u && thread == 0u { {{ tenants }}[2u * slot] &= 0x7fffffffu; }
    }
}
