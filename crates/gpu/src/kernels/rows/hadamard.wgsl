// The Walsh-Hadamard transform of a run that is at least as long as the workgroup. A thread first adds up its place
// in each of the run's parts, with the signs of the workgroup's own part. Butterflies within the workgroup do the rest.

const RUN = {{ hadamard.run }}u;
var<workgroup> turned: array<array<f32, THREADS>, 2>;

// Every thread calls this together.
fn turn(at: At) {
    let own_part = at.column % RUN / THREADS;
    var sum = 0.0;
    for (var part = 0u; part < bound(RUN / THREADS); part++) {
        let column = at.column - at.column % RUN + part * THREADS + at.cell;
        var x = {{ hadamard.x }}(at_of(at.row, column));
        #if hadamard.signs
        x *= {{ hadamard.signs }}[column % {{ hadamard.sign_count }}u];
        #endif
        sum += select(x, -x, countOneBits(own_part & part) % 2u == 1u);
    }
    // The two halves of `turned` take turns, so that a level needs one barrier.
    var side = 1u;
    for (var distance = 1u; distance < THREADS; distance *= 2u) {
        turned[side][at.cell] = sum;
        workgroupBarrier();
        sum = turned[side][at.cell ^ distance] + select(sum, -sum, (at.cell & distance) != 0u);
        side ^= 1u;
    }
    workgroupBarrier();
    turned[0][at.cell] = sum * {{ hadamard.gain }};
    workgroupBarrier();
}

fn source(at: At) -> f32 { return turned[0][at.cell]; }
