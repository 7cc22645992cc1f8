//! Runs a graph with SIMD kernels and threads.
