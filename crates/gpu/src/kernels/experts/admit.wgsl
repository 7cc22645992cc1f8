// Gives each expert that a step chose, or with no route every one, a slot of the expert cache, and lists those that
// `fetch.wgsl` must copy. `weights/expert_cache` describes `index` and `tenants`.
//
// An expert's uses are counted with a half-life. Its *merit* is the time until which that count stays above one, so
// merits compare without being decayed. Slots of low merit are taken. A step of decoding looks for them in a moving
// sample, since it waits for this kernel in every layer.
//
// With `sharing` it writes orders for `misses.wgsl` in place of that list. The card takes the misses of most merit.
// One that it does not read in full only borrows its slot, and leaves it empty.
#include "picks.wgsl"

const SLOTS = {{ slots }}u;
const HEAD = {{ head }}u;
// The slots that each thread looks at. Together they are all the slots, or at least one for each expert.
const LOOKS = {{ looks }}u;
const OWN_EXPERTS = (EXPERTS + THREADS - 1u) / THREADS;
// The clock's ticks in a step, and in a half-life.
const STEP_TICKS = 4u;
const HALF_LIFE = 256.0;
// Marks a tenant whose copy has not begun, so that a step which fails before it leaves no false hit.
const PROMISED = 0x80000000u;
const UNCHOSEN = 0xffffffffu;
const HOMELESS = 0xfffffffeu;
// A bid is a staleness, with its thread's number in the low byte.
const STALEST = 0xffffff;

var<workgroup> places: array<atomic<u32>, EXPERTS>;
var<workgroup> misses: array<u32, EXPERTS>;
var<workgroup> miss_count: atomic<u32>;
var<workgroup> agreed: u32;
var<workgroup> best_bids: array<atomic<u32>, EXPERTS>;

#if sharing
const PARTS = {{ sharing.parts }}u;
// The lead of an expert whose count of uses is about 3.4.
const WORTHY_LEAD = 450;
// How far each miss's merit is ahead of the clock.
var<workgroup> leads: array<i32, {{ sharing.most_picks }}>;

// The parts of a miss that are the host's, if it is to have `share` parts of each on average.
fn host_parts(miss: u32, count: u32, share: u32) -> u32 {
    var rank = 0u;
    for (var other = 0u; other < count; other++) {
        rank += u32(leads[other] + i32(misses[other] < misses[miss]) > leads[miss]);
    }
    // Where misses come singly, the cache would otherwise never learn.
    if rank == 0u && leads[miss] > WORTHY_LEAD { return 0u; }
    let card_parts = count * (PARTS - share);
    return PARTS - min(card_parts - min(card_parts, rank * PARTS), PARTS);
}
#endif

fn merit_after_use(merit: u32, now: u32) -> u32 {
    let count = exp2(clamp(f32(bitcast<i32>(merit - now)) / HALF_LIFE, -16.0, 16.0));
    return now + u32(HALF_LIFE * log2(count + 1.0));
}

// A slot, its tenant and that one's merit.
fn look_at(first: u32, nth: u32, thread: u32) -> vec3<u32> {
    let slot = (first + nth * THREADS + thread) % SLOTS;
    return vec3(slot, {{ tenants }}[2u * slot] & ~PROMISED, {{ tenants }}[2u * slot + 1u]);
}

// Zero if the step needs the slot.
fn staleness(seen: vec3<u32>, first_id: u32, now: u32) -> u32 {
    let expert = seen.y - first_id;
    if expert < EXPERTS && atomicLoad(&places[min(expert, EXPERTS - 1u)]) == seen.x { return 0u; }
    let age = clamp(bitcast<i32>(now - seen.z), -0xffff, STALEST - 0x20000) + 0x10000;
    return u32(select(age, STALEST, seen.y == 0u));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    // These loads need nothing of the route, so they are in flight together with it.
    let first_id = {{ index }}[0];
    let now = {{ index }}[1];
    let first = {{ "(now / STEP_TICKS + first_id / EXPERTS) * LOOKS * THREADS % SLOTS" if is_decoding else "0u" }};
    var sample: array<vec3<u32>, LOOKS>;
    for (var nth = 0u; nth < LOOKS; nth++) { sample[nth] = look_at(first, nth, thread); }
    // Each of this thread's experts' last slot, the tenant there, and its own merit.
    var known: array<vec3<u32>, OWN_EXPERTS>;
    for (var nth = 0u; nth < OWN_EXPERTS; nth++) {
        let expert = min(nth * THREADS + thread, EXPERTS - 1u);
        let slot = {{ index }}[HEAD + expert];
        known[nth] = vec3(slot, {{ tenants }}[2u * slot], {{ index }}[HEAD + EXPERTS + expert]);
        atomicStore(&places[expert], {{ "UNCHOSEN" if routed.route else "HOMELESS" }});
        atomicStore(&best_bids[expert], 0u);
    }
    if thread == 0u { atomicStore(&miss_count, 0u); }
    #if sharing
    let share = {{ sharing.orders }}[{{ sharing.share_at }}];
    if thread < {{ sharing.most_picks }}u { {{ sharing.orders }}[{{ sharing.orders_at }}u + thread] = 0u; }
    if thread == 0u {
        {{ sharing.orders }}[{{ sharing.asks_at }}] = 0u;
        // The low bits leave room for a weight's number, and keep a stamp from zero.
        {{ sharing.orders }}[{{ sharing.stamp_at }}] = ({{ sharing.orders }}[{{ sharing.stamp_at }}] + 8u) | 4u;
    }
    #endif
    #if routed.route
    workgroupBarrier();
    for (var pick = thread; pick < row_count() * CHOSEN; pick += THREADS) { atomicStore(&places[expert_of(pick)], HOMELESS); }
    #endif
    storageBarrier();
    workgroupBarrier();

    for (var nth = 0u; nth < OWN_EXPERTS; nth++) {
        let expert = nth * THREADS + thread;
        if expert >= EXPERTS || atomicLoad(&places[min(expert, EXPERTS - 1u)]) == UNCHOSEN { continue; }
        var merit = known[nth].z;
        // A prompt chooses nearly every expert. Counting those would have each layer evict the next one's.
        #if is_decoding
        merit = merit_after_use(merit, now);
        {{ index }}[HEAD + EXPERTS + expert] = merit;
        #endif
        if known[nth].y == first_id + expert {
            atomicStore(&places[expert], known[nth].x);
            {{ tenants }}[2u * known[nth].x + 1u] = merit;
        } else {
            let miss = atomicAdd(&miss_count, 1u);
            misses[miss] = expert;
            #if sharing
            leads[miss] = bitcast<i32>(merit - now);
            #endif
        }
    }
    storageBarrier();
    workgroupBarrier();
    if thread == 0u {
        agreed = atomicLoad(&miss_count);
        #if fetches
        {{ fetches }}[0] = agreed;
        #endif
        #if is_decoding
        {{ index }}[1] = now + STEP_TICKS;
        #endif
    }
    let count = workgroupUniformLoad(&agreed);
    if count == 0u { return; }

    // From here on, each look is a slot and its staleness. The threads bid their stalest for each miss in turn.
    for (var nth = 0u; nth < LOOKS; nth++) {
        sample[nth].y = select(0u, staleness(sample[nth], first_id, now), nth * THREADS + thread < SLOTS);
    }
    for (var miss = 0u; miss < count; miss++) {
        var own = vec2(0u);
        for (var nth = 0u; nth < LOOKS; nth++) { own = select(own, sample[nth].xy, sample[nth].y > own.y); }
        let bid = (own.y << 8u) | thread;
        atomicMax(&best_bids[miss], bid);
        workgroupBarrier();
        if atomicLoad(&best_bids[miss]) == bid {
            for (var nth = 0u; nth < LOOKS; nth++) { sample[nth].y = select(sample[nth].y, 0u, sample[nth].x == own.x); }
            atomicStore(&places[misses[miss]], own.x);
        }
    }
    workgroupBarrier();
    for (var miss = thread; miss < count; miss += THREADS) {
        let expert = misses[miss];
        let slot = atomicLoad(&places[expert]);
        {{ index }}[HEAD + expert] = slot;
        #if sharing
        {{ tenants }}[2u * slot] = select(0u, (first_id + expert) | PROMISED, host_parts(miss, count, share) == 0u);
        {{ tenants }}[2u * slot + 1u] = now + bitcast<u32>(leads[miss]);
        #else
        {{ tenants }}[2u * slot] = (first_id + expert) | PROMISED;
        {{ tenants }}[2u * slot + 1u] = {{ index }}[HEAD + EXPERTS + expert];
        {{ fetches }}[1u + 2u * miss] = expert;
        {{ fetches }}[2u + 2u * miss] = slot;
        #endif
    }
    #if sharing
    if thread < row_count() * CHOSEN {
        let expert = expert_of(thread);
        var miss = 0u;
        while miss < count && misses[miss] != expert { miss++; }
        if miss < count {
            let parts = host_parts(miss, count, share);
            {{ sharing.orders }}[{{ sharing.orders_at }}u + thread] = 0x80u | parts;
            if parts > 0u { {{ sharing.orders }}[{{ sharing.asks_at }}] = 1u; }
        }
    }
    #endif
}
