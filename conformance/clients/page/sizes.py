"""Long conversations and long answers. Their times are held to a limit only in a thorough run, on a quiet machine."""

import json
import re

from selenium.webdriver import Keys

from clients.page.answers import ANSWER
from clients.page.stage import Stage

MARKDOWN = """Here is **one way** to do it, with `sorted` and [a link](https://example.com).

1. Read the file, and split it into lines.
   - Skip the empty ones.
2. Count each word, and sort by the count.

```python
def top(words, count=10):  # The commonest first.
    totals = Counter(word.lower() for word in words)
    return sorted(totals.items(), key=lambda pair: -pair[1])[:count]
```

| step | time |
| --- | --- |
| counting | O(n) |
| sorting | O(k log k) |
"""
# From the next Enter until a frame has been drawn in which a selector has so many matches.
TIME_UNTIL = """
const [selector, count] = arguments;
window.took = null;
addEventListener("keydown", ({timeStamp}) => {
  const look = () => {
    if (document.querySelectorAll(selector).length < count) requestAnimationFrame(look);
    else setTimeout(() => (took = (performance.now() - timeStamp) / 1000));
  };
  requestAnimationFrame(look);
}, {once: true, capture: true});
"""


def seconds_after_enter(stage: Stage, selector: str, count: int) -> float:
    browser = stage.browser
    browser.run(TIME_UNTIL, selector, count)
    browser.type(Keys.ENTER)
    browser.wait(lambda: browser.run("return took"))
    return float(browser.run("return took"))


def five_hundred_messages_open(stage: Stage) -> None:
    browser = stage.start("short", "--ctx", 2048)
    messages = [
        {"id": f"{n + 1}", "parent": f"{n or ''}", "role": "assistant", "text": f"{MARKDOWN}\nAnswer {n}."}
        if n % 2
        else {
            "id": f"{n + 1}",
            "parent": f"{n or ''}",
            "role": "user",
            "text": f"How do I count the words, take {n}?",
        }
        for n in range(500)
    ]
    archive = {
        "format": "hf2q-conversations",
        "version": 1,
        "conversations": [{"title": "Long", "messages": messages}],
    }
    browser.find("#import-file").send_keys(stage.file("long.json", json.dumps(archive).encode()))
    browser.expect(".notice", "Imported")
    browser.reload()
    browser.tab_to("Long")
    seconds = seconds_after_enter(stage, "table", 250)
    assert len(browser.texts("article")) == 500 and browser.text(ANSWER).endswith("Answer 499.")
    assert browser.run("return log.scrollHeight - log.scrollTop - log.clientHeight") < 2
    print(f"  500 messages open in {seconds:.2f} s")
    assert seconds < 1 or not stage.is_thorough


def twenty_thousand_tokens_stream(stage: Stage) -> None:
    browser = stage.start("endless", "--ctx", 21_000)
    browser.configure(max_tokens=20_000)
    browser.tab_to("Message")
    browser.paste("Go on.")
    seconds = seconds_after_enter(stage, "#messages > [aria-busy=false]", 1)
    found = re.search(r"([\d.]+) tokens/s · 20,000 tokens", browser.text(".caption"))
    assert found, browser.text(".caption")
    # The server never waits for its reader, so its own speed says when it had written the last token.
    speed = float(found[1])
    behind = seconds - 20_000 / speed
    streamed = browser.text(ANSWER)
    browser.reload()
    browser.wait(lambda: browser.text(ANSWER) == streamed)
    print(
        f"  20,000 tokens ({len(streamed):,} characters) at {speed:.0f} a second: drawn {behind:.2f} s after the last"
    )
    assert (speed > 300 and behind < 1) or not stage.is_thorough


CHECKS = [five_hundred_messages_open, twenty_thousand_tokens_stream]
