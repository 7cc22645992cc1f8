//! The vision towers.
