"""Small seeded checkpoints in the published layout of each family. `tiny_families.py` writes them."""
