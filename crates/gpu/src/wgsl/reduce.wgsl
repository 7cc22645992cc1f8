var<workgroup> extents: array<vec2<f32>, THREADS>;

// The sum of every thread's `x` and the largest `y`.
fn sum_and_peak(thread: u32, own: vec2<f32>) -> vec2<f32> {
    extents[thread] = own;
    workgroupBarrier();
    for (var apart = bound(THREADS / 2u); apart > 0u; apart /= 2u) {
        if thread < apart {
            let a = extents[thread];
            let b = extents[thread + apart];
            extents[thread] = vec2(a.x + b.x, max(a.y, b.y));
        }
        workgroupBarrier();
    }
    return extents[0];
}
