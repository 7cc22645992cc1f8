// Chooses each row's token as `Draw` describes, in rounds. But for the last, a workgroup takes a share of a row.
//
// 1. "peaks" finds the share's first maximum.
// 2. "bins" counts and weighs the tokens by score, which brackets where top-k and top-p cut.
// 3. "noise" finds the leader among the tokens that may be kept, by score plus noise. If top-k leaves few, it
//    lists them instead, since a bin may hold tokens on both sides of a cut.
// 4. "verdict" takes the leader of leaders or of the list, if it is certainly kept and rounding could not unseat it.

const SHARES = {{ shares }}u;
const BINS = {{ bins }}u;
const BAN_WORDS = {{ (width + 31) // 32 }}u;
// A row of `counts` has each bin's count and weight, the length of the list, and the list.
const COUNTS = 2u * BINS + 1u + SHARES;
// A score this far below the best can never win.
const RANGE = 19.5;
const BIN_WIDTH = RANGE / f32(BINS);
// The weight of a token at the top of its bin.
const UNIT = 4096.0;
// Far more than this arithmetic and the host's can differ by.
const MARGIN = 1e-3;
// Scores that are closer than this may round to the same on the host.
const TIE = 1e-4;
const NO_TOKEN = 0xffffffffu;
const MINUS_INFINITY = 0x00800000u;
const PLUS_INFINITY = 0xff800000u;

// A temperature of 0 is greedy, and a negative one leaves the row to the host. Its bans start at `first_ban`.
struct Draw { temperature: f32, top_k: u32, top_p: f32, min_score: f32, key: u32, first_ban: u32 }

fn draw_of(row: u32) -> Draw {
    let at = 2u * BAN_WORDS + 6u * row;
    let numbers = bitcast<vec3<f32>>(vec3({{ draws }}[at], {{ draws }}[at + 2u], {{ draws }}[at + 3u]));
    return Draw(numbers.x, {{ draws }}[at + 1u], numbers.y, numbers.z, {{ draws }}[at + 4u], {{ draws }}[at + 5u] * BAN_WORDS);
}

fn is_filtered(draw: Draw) -> bool { return draw.top_k != NO_TOKEN || draw.top_p < 1.0; }

// A candidate is a merit and an index.
fn better(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> { return select(a, b, b.x > a.x || (b.x == a.x && b.y < a.y)); }

{{ reducer("best_of", "vec2<u32>", "better") }}

// A leader is its noisy score, the next best, its index, and 1 if it is certainly kept.
fn leading(a: vec4<f32>, b: vec4<f32>) -> vec4<f32> {
    let first = select(a, b, b.x > a.x);
    return vec4(first.x, max(min(a.x, b.x), max(a.y, b.y)), first.zw);
}

{{ reducer("leader_of", "vec4<f32>", "leading") }}

const NO_LEADER = vec4(-1e30, -1e30, 0.0, 0.0);

// 0 for a token that may not be chosen.
fn merit_of(draw: Draw, row: u32, column: u32) -> u32 {
    let is_banned = (({{ draws }}[draw.first_ban + column / 32u] >> (column % 32u)) & 1u) == 1u;
    return select(ordered({{ x }}(at_of(row, column))), 0u, is_banned);
}

// Calls the body with each token of this thread that has a chance, and its `score` and `bin`.
#macro each_token()
let highest = {{ x }}(at_of(row, peak.y));
for (var column = group.y * THREADS + thread; column < {{ width }}u; column += SHARES * THREADS) {
    let gap = highest - {{ x }}(at_of(row, column));
    if merit_of(draw, row, column) > MINUS_INFINITY && gap < RANGE * draw.temperature {
        let score = -gap / draw.temperature;
        let bin = min(u32(-score / BIN_WIDTH), BINS - 1u);
        {{ caller() }}
    }
}
#endmacro

fn scramble(bits: u32) -> u32 {
    let first = (bits ^ (bits >> 16u)) * 0x7feb352du;
    let second = (first ^ (first >> 15u)) * 0x846ca68bu;
    return second ^ (second >> 16u);
}

// `log` is coarse near 1, where the noise is largest, so a series takes over there.
fn gumbel(key: u32, token: u32) -> f32 {
    let bits = scramble(key + token * 0x9e3779b9u) >> 9u;
    let rest = (f32(0x7fffffu - bits) + 0.5) / 8388608.0;
    let series = rest * (1.0 + rest * (0.5 + rest * (1.0 / 3.0 + rest * 0.25)));
    return -log(select(-log((f32(bits) + 0.5) / 8388608.0), series, rest < 0.0625));
}

fn candidate(draw: Draw, column: u32, score: f32, is_kept: bool) -> vec4<f32> {
    return vec4(score + gumbel(draw.key, column), NO_LEADER.y, f32(column), f32(is_kept));
}

// The least and the most that top-p may ask for, from the least and the most that the top k weigh.
fn weight_needed(draw: Draw, total: vec2<f32>) -> vec2<f32> {
    return select(vec2(1e30), draw.top_p * total * vec2(1.0 - MARGIN, 1.0 + MARGIN), draw.top_p < 1.0);
}

#if round == "bins"
var<workgroup> tallies: array<atomic<u32>, 2u * BINS>;
#elif round == "noise"
// Each bin's count and weight.
var<workgroup> tallies: array<vec2<f32>, BINS>;

fn top_of(bin: u32) -> f32 { return exp(-BIN_WIDTH * f32(bin)); }

// The bins whose tokens are all kept, and the bins of which any may be.
fn bracket(draw: Draw) -> vec2<u32> {
    let most = f32(draw.top_k);
    // The least and the most that the top k weigh.
    var total = vec2(0.0);
    var count = 0.0;
    for (var bin = 0u; bin < rolled(BINS) && count < most; bin++) {
        let own = tallies[bin];
        total += select((most - count) * vec2(top_of(bin + 1u), top_of(bin)), own.yy, count + own.x <= most);
        count += own.x;
    }
    let needed = weight_needed(draw, total);
    var bins = vec2(0u);
    var before = vec2(0.0);
    for (; bins.y < BINS && before.x < most && before.y <= needed.y; bins.y++) {
        let own = tallies[bins.y];
        // A token is kept if those before it weigh too little.
        let before_last = before.y + select(own.y - top_of(bins.y + 1u), 0.0, own.x <= 1.0);
        if bins.x == bins.y && before.x + own.x <= most && before_last < needed.x { bins.x++; }
        before += own;
    }
    return bins;
}

// The bins whose tokens are listed, or 0 if those are too many. They go one past the top k, for near ties.
fn listed_bins(draw: Draw) -> u32 {
    var count = 0.0;
    for (var bin = 0u; bin < rolled(BINS); bin++) {
        let is_past = count >= f32(draw.top_k);
        count += tallies[bin].x;
        if count > f32(SHARES) { return 0u; }
        if is_past { return bin + 1u; }
    }
    return BINS;
}
#elif round == "verdict"
// Each listed token's score and weight.
var<workgroup> listed: array<vec2<f32>, SHARES>;
// The same weights, for the top k alone.
var<workgroup> top_weights: array<f32, SHARES>;

// Every thread calls this together. Each ranks one token of the list, and gives it as a leader if it may be kept.
fn ranked(row: u32, draw: Draw, peak: u32, length: u32, thread: u32) -> vec4<f32> {
    let column = select(peak, {{ counts }}[row * COUNTS + 2u * BINS + 1u + thread], thread < length);
    var score = 0.0;
    if thread < length { score = ({{ x }}(at_of(row, column)) - {{ x }}(at_of(row, peak))) / draw.temperature; }
    listed[thread] = vec2(score, exp(score));
    workgroupBarrier();
    // The count and the weight of those that certainly come before it, and of those that may.
    var least = vec2(0.0);
    var most = vec2(0.0);
    var rank = 0u;
    for (var nth = 0u; nth < length; nth++) {
        let other = listed[nth];
        if other.x > score + TIE { least += vec2(1.0, other.y); }
        if other.x >= score - TIE && nth != thread { most += vec2(1.0, other.y); }
        if other.x > score || (other.x == score && nth < thread) { rank++; }
    }
    top_weights[thread] = select(0.0, listed[thread].y, rank < draw.top_k);
    workgroupBarrier();
    var total = 0.0;
    for (var nth = 0u; nth < length; nth++) { total += top_weights[nth]; }
    let needed = weight_needed(draw, vec2(total));
    let may_be_kept = least.x < f32(draw.top_k) && least.y <= needed.y && score >= draw.min_score - MARGIN;
    let is_kept = column == peak || (most.x < f32(draw.top_k) && most.y < needed.x && score >= draw.min_score + MARGIN);
    return select(NO_LEADER, candidate(draw, column, score, is_kept), thread < length && may_be_kept);
}
#endif

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group.x;
    let draw = draw_of(row);
    var peak = vec2(0u);
    #if round == "peaks"
    if group.y == 0u {
        for (var nth = thread; nth <= 2u * BINS; nth += THREADS) { {{ counts }}[row * COUNTS + nth] = 0u; }
    }
    for (var column = group.y * THREADS + thread; column < {{ width }}u; column += SHARES * THREADS) {
        peak = better(peak, vec2(merit_of(draw, row, column), column));
    }
    peak = best_of(thread, peak);
    if thread == 0u { {{ peaks }}[row * SHARES + group.y] = peak; }
    #else
    if thread < SHARES { peak = {{ peaks }}[row * SHARES + thread]; }
    peak = best_of(thread, peak);
    let is_drawn = draw.temperature > 0.0 && peak.x > MINUS_INFINITY && peak.x < PLUS_INFINITY;
    #endif

    #if round == "bins"
    atomicStore(&tallies[2u * thread], 0u);
    atomicStore(&tallies[2u * thread + 1u], 0u);
    workgroupBarrier();
    if is_drawn && is_filtered(draw) {
        #call each_token()
        atomicAdd(&tallies[2u * bin], 1u);
        atomicAdd(&tallies[2u * bin + 1u], u32(UNIT * exp(score + BIN_WIDTH * f32(bin)) + 0.5));
        #endcall
    }
    workgroupBarrier();
    for (var nth = thread; nth < 2u * BINS; nth += THREADS) {
        let tally = atomicLoad(&tallies[nth]);
        if tally > 0u { atomicAdd(&{{ counts }}[row * COUNTS + nth], tally); }
    }
    #elif round == "noise"
    let at = row * COUNTS + 2u * thread;
    tallies[thread] = vec2(f32(atomicLoad(&{{ counts }}[at])), f32(atomicLoad(&{{ counts }}[at + 1u])) / UNIT * top_of(thread));
    workgroupBarrier();
    var leader = NO_LEADER;
    if is_drawn {
        var bins = vec2(BINS);
        var listed = 0u;
        if is_filtered(draw) { listed = listed_bins(draw); }
        if is_filtered(draw) && listed == 0u { bins = bracket(draw); }
        #call each_token()
        if bin < listed {
            let list = row * COUNTS + 2u * BINS;
            let nth = atomicAdd(&{{ counts }}[list], 1u);
            if nth < SHARES { atomicStore(&{{ counts }}[list + 1u + nth], column); }
        } else if listed == 0u && bin < bins.y && score >= draw.min_score - MARGIN {
            let is_kept = column == peak.y || (bin < bins.x && score >= draw.min_score + MARGIN);
            leader = leading(leader, candidate(draw, column, score, is_kept));
        }
        #endcall
    }
    leader = leader_of(thread, leader);
    if thread == 0u { {{ leaders }}[row * SHARES + group.y] = leader; }
    #elif round == "verdict"
    let length = {{ counts }}[row * COUNTS + 2u * BINS];
    let own = ranked(row, draw, select(0u, peak.y, is_drawn), select(0u, length, length <= SHARES), thread);
    let leader = leader_of(thread, select({{ leaders }}[row * SHARES + thread], own, length > 0u));
    var token = NO_TOKEN;
    if draw.temperature == 0.0 && peak.x > MINUS_INFINITY { token = peak.y; }
    if is_drawn && leader.w == 1.0 && leader.x - leader.y > MARGIN { token = u32(leader.z); }
    if thread == 0u { {{ choices }}[row] = token; }
    #endif
}
