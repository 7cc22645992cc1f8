//! Each family, from a config to logits. Agreement with transformers is in `cargo xtask conformance`.

mod claims;
mod coverage;
mod embedders;
mod every_family;
mod flash_next;
mod folded;
mod forms;
mod harness;
mod layouts;
mod llama;
mod real_shapes;
mod refusals;
mod saved;
mod table;
mod tiny;
mod towers;
