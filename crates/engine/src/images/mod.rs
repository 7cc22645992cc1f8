//! Turns images into rows.
