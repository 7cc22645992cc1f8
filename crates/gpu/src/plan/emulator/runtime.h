// What `runtime.cpp` gives a kernel.
#pragma once

namespace runtime {

struct Region { void* start; unsigned long bytes; };

// What a thread knows of its place. The names are Metal's attributes.
struct Place {
    alignas(16) unsigned threadgroup_position_in_grid[4];
    alignas(16) unsigned threadgroups_per_grid[4];
    unsigned thread_index_in_threadgroup;
    unsigned simdgroup_index_in_threadgroup;
    unsigned thread_index_in_simdgroup;
    unsigned threads_per_simdgroup;
};

// `compiler.rs` has the same fields.
struct Dispatch {
    // The buffers, and then the threadgroup's variables.
    Region* regions;
    unsigned buffers, variables;
    unsigned threadgroups[3];
    unsigned threads, lanes, first_across;
};

// Returns what went wrong, or null.
const char* run(void (*entry)(Dispatch*, Place*), Dispatch* dispatch);
[[noreturn]] void fail(const char* why);

void wait_for_threadgroup();
void wait_for_simdgroup();
bool any(bool own);
unsigned shuffle_xor(unsigned own, unsigned mask);

bool holds_matrices();
void load_matrix(float* cells, int size, const _Float16* from, int stride, bool transposes);
void load_matrix(float* cells, int size, const float* from, int stride, bool transposes);
void store_matrix(const float* cells, int size, float* to, int stride, bool transposes);
void multiply_matrices(float* result, int size, const float* a, const float* b, const float* c);

} // namespace runtime
