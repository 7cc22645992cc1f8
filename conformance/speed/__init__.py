"""Measurements beside the peers, for `cargo xtask compare-*`."""
