"""Tiny checkpoints that see, and the pictures to show them."""
