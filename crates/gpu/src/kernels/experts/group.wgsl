// Sorts a wide step's picks by expert, and cuts each expert's into tiles. `groups` gets each tile's
// `Lines`, and then the picks. Their order within an expert varies, and changes no pick's sums.
#include "picks.wgsl"
#include "scan.wgsl"

const TILE_ROWS = {{ tile_rows }}u;
const MOST_TILES = {{ most_tiles }}u;
const EACH = (EXPERTS + THREADS - 1u) / THREADS;

// Each expert's count of picks, and then the place of its next pick.
var<workgroup> tallies: array<atomic<u32>, EACH * THREADS>;
var<workgroup> tile_count: u32;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    let picks = row_count() * CHOSEN;
    for (var i = 0u; i < EACH; i++) { atomicStore(&tallies[thread * EACH + i], 0u); }
    workgroupBarrier();
    for (var pick = thread; pick < picks; pick += THREADS) { atomicAdd(&tallies[expert_of(pick)], 1u); }
    workgroupBarrier();

    // Of picks, and of tiles.
    var counts = vec2(0u);
    for (var i = 0u; i < EACH; i++) {
        let count = atomicLoad(&tallies[thread * EACH + i]);
        counts += vec2(count, divide_up(count, TILE_ROWS));
    }
    var next = counts_before(thread, counts) + vec2(3u * MOST_TILES, 0u);
    for (var expert = thread * EACH; expert < (thread + 1u) * EACH; expert++) {
        let count = atomicExchange(&tallies[expert], next.x);
        for (var first = 0u; first < count; first += TILE_ROWS) {
            {{ groups }}[3u * next.y] = next.x + first;
            {{ groups }}[3u * next.y + 1u] = min(TILE_ROWS, count - first);
            {{ groups }}[3u * next.y + 2u] = expert;
            next.y++;
        }
        next.x += count;
    }
    if thread == THREADS - 1u { tile_count = next.y; }
    workgroupBarrier();

    for (var tile = tile_count + thread; tile < MOST_TILES; tile += THREADS) { {{ groups }}[3u * tile + 1u] = 0u; }
    for (var pick = thread; pick < picks; pick += THREADS) { {{ groups }}[atomicAdd(&tallies[expert_of(pick)], 1u)] = pick; }
}
