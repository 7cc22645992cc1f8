//! Runs a graph through wgpu.
