// Chooses a row's experts. Each expert counts those that beat it, which gives its place.
#include "reduce.wgsl"

const EXPERTS = {{ experts }}u;
const CHOSEN = {{ chosen }}u;
const FOURS = (EXPERTS + 3u) / 4u;

var<workgroup> merits: array<u32, 4u * FOURS>;
var<workgroup> chosen: array<u32, CHOSEN>;
var<workgroup> scores: array<f32, CHOSEN>;

#if score == "softmax"
var<private> highest: f32;
var<private> total: f32;
#endif

fn score_of(row: u32, expert: u32) -> f32 {
    let logit = {{ logits }}(at_of(row, expert));
    return {{ {"softmax": "exp(logit - highest) / total", "sigmoid": "sigmoid(logit)", "sqrt_softplus": "sqrt(softplus(logit))"}[score] }};
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group.x;
    #if score == "softmax"
    highest = -3e38;
    for (var expert = thread; expert < EXPERTS; expert += THREADS) { highest = max(highest, {{ logits }}(at_of(row, expert))); }
    highest = sum_and_peak(thread, vec2(0.0, highest)).y;
    for (var expert = thread; expert < EXPERTS; expert += THREADS) { total += exp({{ logits }}(at_of(row, expert)) - highest); }
    total = sum_and_peak(thread, vec2(total, 0.0)).x;
    #endif
    for (var expert = thread; expert < 4u * FOURS; expert += THREADS) {
        let own = min(expert, EXPERTS - 1u);
        // Scores rise with logits, which rounding has not made equal.
        let merit = {{ "score_of(row, own) + " ~ bias ~ "[own]" if bias else logits ~ "(at_of(row, own))" }};
        merits[expert] = select(0u, ordered(merit), expert < EXPERTS);
    }
    workgroupBarrier();

    #if fixed
    for (var place = thread; place < CHOSEN; place += THREADS) { chosen[place] = number({{ fixed }}(at_of(row, place)), EXPERTS); }
    #else
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        let own = vec4(merits[expert]);
        var beaten = vec4(0u);
        for (var first = 0u; first < rolled(4u * FOURS); first += 4u) {
            let others = vec4(merits[first], merits[first + 1u], merits[first + 2u], merits[first + 3u]);
            // An earlier expert also wins a tie. No merit is the largest integer.
            beaten += vec4<u32>(others + vec4<u32>(first + vec4(0u, 1u, 2u, 3u) < vec4(expert)) > own);
        }
        let place = beaten.x + beaten.y + beaten.z + beaten.w;
        if place < CHOSEN { chosen[place] = expert; }
    }
    #endif
    workgroupBarrier();
    for (var place = thread; place < CHOSEN; place += THREADS) { scores[place] = score_of(row, chosen[place]); }
    workgroupBarrier();

    for (var place = thread; place < CHOSEN; place += THREADS) {
        let expert = chosen[place];
        var share = scores[place];
        #if normalise
        var sum = 0.0;
        for (var other = 0u; other < CHOSEN; other++) { sum += scores[other]; }
        share /= sum + {{ sum_floor }};
        #endif
        {{ result }}[2u * CHOSEN * row + place] = f32(expert);
        {{ result }}[2u * CHOSEN * row + CHOSEN + place] = share * {{ scale }}{{ " * " ~ expert_scales ~ "[expert]" if expert_scales else "" }};
    }
}
