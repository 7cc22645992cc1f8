"""Uses the page in Chromium, each check from an empty start, and saves screenshots of every view."""

import argparse
from pathlib import Path

from clients.page import answers, keeping, library, messages, sizes
from clients.page.browser import Browser
from clients.page.stage import Stage


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("binary", "scratch", "checkpoint", "shots"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--thorough", action="store_true")
    args = parser.parse_args()
    browser = Browser(args.scratch, args.shots)
    stage = Stage(browser, args.binary, args.scratch, args.checkpoint, args.thorough)
    try:
        for check in answers.CHECKS + messages.CHECKS + keeping.CHECKS + library.CHECKS + sizes.CHECKS:
            check(stage)
            assert not (faults := browser.faults()), faults
            print(f"  {check.__name__.replace('_', ' ')}", flush=True)
    finally:
        stage.stop()
        browser.driver.quit()
    print(f"  screenshots are in {args.shots}")


if __name__ == "__main__":
    main()
