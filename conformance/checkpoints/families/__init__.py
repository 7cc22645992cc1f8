"""Small seeded checkpoints in the published layout of each family.

A family has a module named as its folder in `crates/models/src`, with a table `CHECKPOINTS`.
"""

import importlib

from .checkpoint import Checkpoint, Generators


def fill(c: Checkpoint, family: str) -> None:
    """Fills it as the variant that its folder is named after."""
    generators: Generators = importlib.import_module(f"{__name__}.{family}").CHECKPOINTS
    generators[c.out.name](c)
