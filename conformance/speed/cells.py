"""The rows that a script hands to `cargo xtask`, as a line of JSON each."""

import json
import time
from collections.abc import Callable, Sequence


def print_cell(name: str, bar: float, rounds: Sequence[Sequence[float]], note: str = "") -> None:
    """Each round has our speed and the other. `bar` is the least ratio that is wanted."""
    print(json.dumps({"name": name, "bar": bar, "rounds": rounds, "note": note}), flush=True)


def seconds(work: Callable[[], object]) -> float:
    start = time.monotonic()
    work()
    return time.monotonic() - start
