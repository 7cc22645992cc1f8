//! Block types: layout, encoding and decoding.
