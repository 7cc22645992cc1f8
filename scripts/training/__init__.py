"""The parts of train_drafters.py."""
