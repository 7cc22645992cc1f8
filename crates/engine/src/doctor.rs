//! Checks this machine.
