var<workgroup> own_counts: array<vec2<u32>, THREADS>;
var<workgroup> joint_counts: array<vec2<u32>, THREADS / 16u>;

// The sums of the counts of all earlier threads. Every thread calls this together.
fn counts_before(thread: u32, own: vec2<u32>) -> vec2<u32> {
    own_counts[thread] = own;
    workgroupBarrier();
    var before = vec2(0u);
    for (var other = thread / 16u * 16u; other < thread; other++) { before += own_counts[other]; }
    if thread % 16u == 15u { joint_counts[thread / 16u] = before + own; }
    workgroupBarrier();
    for (var other = 0u; other < thread / 16u; other++) { before += joint_counts[other]; }
    return before;
}
