//! Keeps part of a model on the CPU.
