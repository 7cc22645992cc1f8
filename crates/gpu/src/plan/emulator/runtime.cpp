// Runs a kernel's threads as fibers, each until its next barrier. Threadgroups take their threads forwards and
// backwards by turns, and start with NaNs in their memory, so that a missing barrier gives a wrong result.
#include "runtime.h"

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

namespace runtime {
namespace {

const unsigned MOST_THREADS = 512;
const unsigned long STACK_BYTES = 1 << 20;

enum Status { READY, AT_SIMDGROUP_BARRIER, AT_THREADGROUP_BARRIER, ENDED };

struct Fiber {
    jmp_buf resume;
    Place place;
    Status status;
    // What it offers to the other lanes.
    unsigned offered;
};

struct Machine {
    Fiber fibers[MOST_THREADS];
    char* stacks;
    jmp_buf scheduler;
    Fiber* running;
    void (*entry)(Dispatch*, Place*);
    Dispatch* dispatch;
    const char* fault;
};

thread_local Machine* machine;

// `swapcontext` would make a system call at each barrier.
void pause(Status status) {
    Machine* own = machine;
    own->running->status = status;
    if (!_setjmp(own->running->resume)) _longjmp(own->scheduler, 1);
}

void resume(Fiber* fiber) {
    Machine* own = machine;
    own->running = fiber;
    if (!_setjmp(own->scheduler)) _longjmp(fiber->resume, 1);
}

void fiber_main() {
    for (;;) {
        pause(ENDED);
        machine->entry(machine->dispatch, &machine->running->place);
    }
}

void start_fiber(unsigned nth) {
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = machine->stacks + nth * STACK_BYTES;
    // Stacks a power of two apart would share their places in the cache.
    context.uc_stack.ss_size = STACK_BYTES - nth * 320;
    makecontext(&context, fiber_main, 0);
    machine->running = &machine->fibers[nth];
    if (!_setjmp(machine->scheduler)) setcontext(&context);
}

void start_machine() {
    machine = (Machine*)calloc(1, sizeof(Machine));
    machine->stacks = (char*)malloc(MOST_THREADS * STACK_BYTES);
    for (unsigned nth = 0; nth < MOST_THREADS; nth++) start_fiber(nth);
}

// Runs these lanes until all have ended or wait for the threadgroup, and returns which.
Status run_simdgroup(Fiber* lanes, unsigned count, bool is_backwards) {
    for (;;) {
        for (unsigned nth = 0; nth < count && !machine->fault; nth++) resume(&lanes[is_backwards ? count - 1 - nth : nth]);
        for (unsigned nth = 1; nth < count && !machine->fault; nth++) {
            if (lanes[nth].status != lanes[0].status) machine->fault = "the lanes of a SIMD group reach different barriers";
        }
        if (machine->fault || lanes[0].status != AT_SIMDGROUP_BARRIER) return lanes[0].status;
    }
}

void run_threadgroup(const Dispatch& dispatch, bool is_backwards) {
    unsigned simdgroups = (dispatch.threads + dispatch.lanes - 1) / dispatch.lanes;
    for (unsigned ended = 0; ended == 0 && !machine->fault;) {
        for (unsigned nth = 0; nth < simdgroups; nth++) {
            unsigned first = (is_backwards ? simdgroups - 1 - nth : nth) * dispatch.lanes;
            unsigned count = dispatch.threads - first < dispatch.lanes ? dispatch.threads - first : dispatch.lanes;
            ended += run_simdgroup(&machine->fibers[first], count, is_backwards) == ENDED;
        }
        if (ended != 0 && ended != simdgroups && !machine->fault) machine->fault = "some threads end while others wait for them";
    }
}

template <class T> void require_inside(const T* first, int size, int stride) {
    const Dispatch& dispatch = *machine->dispatch;
    const char* end = (const char*)(first + (size - 1) * stride + size);
    for (unsigned nth = 0; nth < dispatch.buffers + dispatch.variables; nth++) {
        const char* start = (const char*)dispatch.regions[nth].start;
        if (start <= (const char*)first && end <= start + dispatch.regions[nth].bytes) return;
    }
    fail("a matrix reaches past the end of its array");
}

template <class T> void load(float* cells, int size, const T* from, int stride, bool transposes) {
    require_inside(from, size, stride);
    for (int i = 0; i < size; i++) {
        for (int j = 0; j < size; j++) cells[transposes ? j * size + i : i * size + j] = from[i * stride + j];
    }
}

Fiber* first_lane() { return machine->running - machine->running->place.thread_index_in_simdgroup; }

} // namespace

const char* run(void (*entry)(Dispatch*, Place*), Dispatch* dispatch) {
    if (dispatch->threads > MOST_THREADS) return "a threadgroup has too many threads";
    if (!machine) start_machine();
    machine->entry = entry;
    machine->dispatch = dispatch;
    const unsigned* counts = dispatch->threadgroups;
    for (unsigned nth = 0; nth < counts[0] * counts[1] * counts[2] && !machine->fault; nth++) {
        for (unsigned variable = 0; variable < dispatch->variables; variable++) {
            Region region = dispatch->regions[dispatch->buffers + variable];
            memset(region.start, 0xff, region.bytes);
        }
        for (unsigned thread = 0; thread < dispatch->threads; thread++) {
            machine->fibers[thread].place = {
                {nth % counts[0], nth / counts[0] % counts[1], nth / counts[0] / counts[1]},
                {counts[0], counts[1], counts[2]},
                thread, thread / dispatch->lanes, thread % dispatch->lanes, dispatch->lanes,
            };
        }
        run_threadgroup(*dispatch, nth % 2);
    }
    const char* fault = machine->fault;
    if (fault) {
        // Its fibers stopped in the middle of the kernel.
        free(machine->stacks);
        free(machine);
        machine = nullptr;
    }
    return fault;
}

void fail(const char* why) {
    machine->fault = why;
    _longjmp(machine->scheduler, 1);
}

void wait_for_threadgroup() { pause(AT_THREADGROUP_BARRIER); }
void wait_for_simdgroup() { pause(AT_SIMDGROUP_BARRIER); }

unsigned shuffle_xor(unsigned own, unsigned mask) {
    machine->running->offered = own;
    wait_for_simdgroup();
    unsigned other = first_lane()[machine->running->place.thread_index_in_simdgroup ^ mask].offered;
    wait_for_simdgroup();
    return other;
}

bool any(bool own) {
    machine->running->offered = own;
    wait_for_simdgroup();
    bool found = false;
    for (unsigned lane = 0; lane < machine->dispatch->lanes; lane++) found |= first_lane()[lane].offered;
    wait_for_simdgroup();
    return found;
}

bool holds_matrices() { return machine->running->place.thread_index_in_simdgroup == 0; }

void load_matrix(float* cells, int size, const _Float16* from, int stride, bool transposes) { load(cells, size, from, stride, transposes); }
void load_matrix(float* cells, int size, const float* from, int stride, bool transposes) { load(cells, size, from, stride, transposes); }

void store_matrix(const float* cells, int size, float* to, int stride, bool transposes) {
    require_inside(to, size, stride);
    for (int i = 0; i < size; i++) {
        for (int j = 0; j < size; j++) to[i * stride + j] = cells[transposes ? j * size + i : i * size + j];
    }
}

void multiply_matrices(float* result, int size, const float* a, const float* b, const float* c) {
    for (int i = 0; i < size; i++) {
        for (int j = 0; j < size; j++) {
            float sum = c[i * size + j];
            for (int k = 0; k < size; k++) sum += a[i * size + k] * b[k * size + j];
            result[i * size + j] = sum;
        }
    }
}

} // namespace runtime

// What `-fsanitize=array-bounds` calls.
extern "C" void __ubsan_handle_out_of_bounds_minimal_abort() { runtime::fail("an index is past the end of an array"); }
