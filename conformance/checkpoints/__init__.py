"""The generators of small seeded checkpoints and drafters."""
