//! The operations, the graph builder, the device interface and the scalar interpreter.
