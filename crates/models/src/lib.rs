//! The model families: config, tensor description and forward graph.
