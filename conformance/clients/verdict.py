"""Says what a client found, and ends the script if that is wrong."""

import sys


def require(holds: object, what: str, got: object = None) -> None:
    finding = what if got is None else f"{what}: {got!r}"
    if not holds:
        sys.exit(f"wrong: {finding}")
    print(f"  {finding}")
