//! Loads a model and generates from it: scheduler, sampler and evaluation.
