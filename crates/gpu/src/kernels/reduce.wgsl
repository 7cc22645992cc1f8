fn add_and_max(a: vec2<f32>, b: vec2<f32>) -> vec2<f32> { return vec2(a.x + b.x, max(a.y, b.y)); }

// The sum of every thread's `x` and the largest `y`.
{{ reducer("sum_and_peak", "vec2<f32>", "add_and_max") }}
