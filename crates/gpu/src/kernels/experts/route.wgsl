// Chooses a row's experts. An expert's place is the count of those that beat it. Only the few that fewer than
// `CHOSEN` of the groups' leaders beat need to count. No result depends on the number of threads.

const EXPERTS = {{ experts }}u;
const CHOSEN = {{ chosen }}u;
// An expert's group is its number modulo this, which is also its bit in a word of `contenders`.
const GROUPS = 32u;
#set words = (experts + 31) // 32
const WORDS = {{ words }}u;

var<workgroup> merits: array<u32, GROUPS * WORDS>;
var<workgroup> leaders: array<u32, GROUPS>;
var<workgroup> contenders: array<atomic<u32>, WORDS>;
var<workgroup> chosen: array<u32, CHOSEN>;
var<workgroup> scores: array<f32, CHOSEN>;

fn logit_of(row: u32, expert: u32) -> f32 { return {{ logits }}(at_of(row, expert)); }

#if score == "softmax"
var<private> highest: f32;
var<private> total = 1.0;
#endif

// Where the best experts' shares are normalised, the others' logits cancel out.
#set needs_total = score == "softmax" and (bias or fixed or runs or not normalise)
#if needs_total
var<workgroup> group_sums: array<vec2<f32>, GROUPS>;

fn measure(row: u32, thread: u32) {
    if thread < GROUPS {
        var own = vec2(-3e38, 0.0);
        for (var expert = thread; expert < EXPERTS; expert += GROUPS) { own.x = max(own.x, logit_of(row, expert)); }
        for (var expert = thread; expert < EXPERTS; expert += GROUPS) { own.y = exact(own.y + exp(logit_of(row, expert) - own.x)); }
        group_sums[thread] = own;
    }
    workgroupBarrier();
    highest = -3e38;
    for (var nth = 0u; nth < min(GROUPS, EXPERTS); nth++) { highest = max(highest, group_sums[nth].x); }
    total = 0.0;
    for (var nth = 0u; nth < min(GROUPS, EXPERTS); nth++) { total = fma(group_sums[nth].y, exp(group_sums[nth].x - highest), total); }
}
#endif

fn score_of(row: u32, expert: u32) -> f32 {
    let logit = logit_of(row, expert);
    return exact({{ {"softmax": "exp(logit - highest) / total", "sigmoid": "sigmoid(logit)", "sqrt_softplus": "sqrt(softplus(logit))"}[score] }});
}

#if runs
// The model's own groups are called runs here.
const RUNS = {{ runs.count }}u;
const RUN = EXPERTS / RUNS;
var<workgroup> run_merits: array<u32, RUNS>;

fn unordered(merit: u32) -> f32 {
    return select(-bitcast<f32>(0x80000000u - merit), bitcast<f32>(merit - 0x80000000u), merit >= 0x80000000u);
}

// The experts of the other runs lose their merits.
fn keep_best_runs(thread: u32) {
    for (var run = thread; run < rolled(RUNS); run += THREADS) {
        var best = vec2(0u);
        for (var nth = 0u; nth < rolled(RUN); nth++) {
            let merit = merits[run * RUN + nth];
            best = vec2(max(best.x, merit), max(best.y, min(best.x, merit)));
        }
        run_merits[run] = ordered(unordered(best.x) + unordered(best.y));
    }
    workgroupBarrier();
    for (var expert = thread; expert < rolled(EXPERTS); expert += THREADS) {
        let own = expert / RUN;
        var place = 0u;
        for (var run = 0u; run < rolled(RUNS); run++) { place += u32(run_merits[run] + u32(run < own) > run_merits[own]); }
        if place >= {{ runs.kept }}u { merits[expert] = 0u; }
    }
    workgroupBarrier();
}
#endif

#if not fixed
fn choose(row: u32, thread: u32) {
    for (var expert = thread; expert < rolled(GROUPS * WORDS); expert += THREADS) {
        let own = min(expert, EXPERTS - 1u);
        // Scores rise with logits, which rounding has not made equal.
        let merit = {{ "score_of(row, own) + " ~ bias ~ "[own]" if bias else "score_of(row, own)" if runs else "logit_of(row, own)" }};
        merits[expert] = select(0u, ordered(merit), expert < EXPERTS);
        if expert < WORDS { atomicStore(&contenders[expert], 0u); }
    }
    workgroupBarrier();
    #if runs
    keep_best_runs(thread);
    #endif
    if thread < GROUPS {
        var best = 0u;
        for (var word = 0u; word < bound(WORDS); word++) { best = max(best, merits[word * GROUPS + thread]); }
        leaders[thread] = best;
    }
    workgroupBarrier();
    for (var expert = thread; expert < rolled(EXPERTS); expert += THREADS) {
        var beaten = 0u;
        for (var nth = 0u; nth < bound(GROUPS); nth++) { beaten += u32(leaders[nth] > merits[expert]); }
        if beaten < CHOSEN { atomicOr(&contenders[expert / GROUPS], 1u << (expert % GROUPS)); }
    }
    workgroupBarrier();
    for (var expert = thread; expert < rolled(EXPERTS); expert += THREADS) {
        if (atomicLoad(&contenders[expert / GROUPS]) >> (expert % GROUPS) & 1u) == 0u { continue; }
        var place = 0u;
        for (var word = 0u; word < rolled(WORDS); word++) {
            for (var rest = atomicLoad(&contenders[word]); rest != 0u; rest &= rest - 1u) {
                let other = word * GROUPS + firstTrailingBit(rest);
                // An earlier expert also wins a tie. No merit is the largest integer.
                place += u32(merits[other] + u32(other < expert) > merits[expert]);
            }
        }
        if place < CHOSEN { chosen[place] = expert; }
    }
}
#endif

{{ entry() }} {
    let row = group.x * {{ rows_across }}u + group.y;
    if row >= row_count() { return; }
    #if needs_total
    measure(row, thread);
    #endif
    #if fixed
    for (var place = thread; place < CHOSEN; place += THREADS) { chosen[place] = number({{ fixed }}(at_of(row, place)), EXPERTS); }
    #else
    choose(row, thread);
    #endif
    workgroupBarrier();
    #if score == "softmax" and not needs_total
    highest = logit_of(row, chosen[0]);
    #endif
    for (var place = thread; place < CHOSEN; place += THREADS) { scores[place] = score_of(row, chosen[place]); }
    workgroupBarrier();

    for (var place = thread; place < CHOSEN; place += THREADS) {
        let expert = chosen[place];
        var share = scores[place];
        #if normalise
        var sum = 0.0;
        for (var other = 0u; other < CHOSEN; other++) { sum = exact(sum + scores[other]); }
        share = exact(share / (sum + {{ sum_floor }}));
        #endif
        {{ result }}[2u * CHOSEN * row + place] = f32(expert);
        {{ result }}[2u * CHOSEN * row + CHOSEN + place] = exact(share * {{ scale }}){{ " * " ~ expert_scales ~ "[expert]" if expert_scales else "" }};
    }
}
