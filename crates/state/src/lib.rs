//! Pages of state, and the sequences that hold them.
