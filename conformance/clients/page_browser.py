"""Uses the page in Chromium, by keyboard alone, and saves screenshots of it."""

import io
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from PIL import Image
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.remote.webelement import WebElement
from selenium.webdriver.support.wait import WebDriverWait

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --no-proxy-server --disable-sync
--disable-background-networking --disable-component-update --disable-dev-shm-usage --window-size=1000,760"""


class Browser:
    def __init__(self, shots: Path) -> None:
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium") or sys.exit("Chromium is not installed")
        for flag in [*FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]:
            options.add_argument(flag)
        if os.geteuid() == 0:
            options.add_argument("--no-sandbox")
        options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))
        self.shots = shots
        shots.mkdir(exist_ok=True)

    def all(self, selector: str) -> list[WebElement]:
        return list(self.driver.find_elements("css selector", selector))

    def text(self, selector: str) -> str:
        """That of the last match, read in one step, since the page replaces what it streams into."""
        script = "return [...document.querySelectorAll(arguments[0])].at(-1)?.textContent ?? ''"
        return str(self.driver.execute_script(script, selector))

    def type(self, *keys: str) -> None:
        ActionChains(self.driver).send_keys(*keys).perform()

    def wait(self, holds: Callable[[], object]) -> None:
        WebDriverWait(self.driver, 120, 0.02).until(lambda _: holds())

    def shoot(self, name: str) -> None:
        self.driver.save_screenshot(self.shots / f"{name}.png")

    def requests(self) -> list[str]:
        events = (json.loads(entry["message"])["message"] for entry in self.driver.get_log("performance"))
        sent = (event for event in events if event["method"] == "Network.requestWillBeSent")
        return [event["params"]["request"]["url"] for event in sent]


def streams_and_stops(browser: Browser, url: str) -> None:
    browser.driver.get(url)
    browser.wait(lambda: browser.all("#model option") and "up to" in browser.text("#memory"))

    def has_gone_on(begun: str) -> bool:
        return browser.text(".assistant > div") != begun or "cached" in browser.text(".summary")

    browser.type("Write a very long story about a lighthouse, in twenty chapters.", Keys.ENTER)
    browser.wait(lambda: browser.text(".assistant > div"))
    begun = browser.text(".assistant > div")
    browser.wait(partial(has_gone_on, begun))
    browser.type(Keys.ESCAPE)
    browser.wait(lambda: browser.text("#send") == "Send")
    assert browser.text(".summary") == "Stopped" and len(browser.text(".assistant > div")) > len(begun)
    browser.wait(lambda: browser.text("#speed") == "idle")
    browser.type("Thank you. Answer in one word: what is the capital of France?", Keys.ENTER)
    browser.wait(lambda: "cached" in browser.text(".summary") and browser.text("#cache") not in ("–", "0%"))

    with tempfile.NamedTemporaryFile(suffix=".png") as file:
        picture = io.BytesIO()
        Image.radial_gradient("L").save(picture, "PNG")
        Path(file.name).write_bytes(picture.getvalue())
        browser.all("#files")[0].send_keys(file.name)
        browser.wait(lambda: browser.all("#attachments img"))
    browser.type("What is this?", Keys.ENTER)
    browser.wait(lambda: "reads only text" in browser.text("#notice"))
    assert browser.all("#message")[0].get_property("value") == "What is this?" and browser.all(
        "#attachments img"
    )
    browser.shoot("desktop")


def markup_stays_text(browser: Browser, url: str) -> None:
    phone = {"width": 375, "height": 740, "deviceScaleFactor": 2, "mobile": True}
    browser.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    dark = {"features": [{"name": "prefers-color-scheme", "value": "dark"}]}
    browser.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", dark)
    browser.driver.get(url)
    browser.wait(lambda: browser.all("#key")[0].is_displayed())
    browser.type("sesame", Keys.ENTER)
    browser.wait(lambda: not browser.all("#key")[0].is_displayed())
    browser.type("<i>Show me</i>", Keys.TAB, Keys.TAB, Keys.ENTER)
    browser.wait(lambda: "cached" in browser.text(".summary"))
    assert "<script>document.title = 'ran'</script>" in browser.text(".assistant > div")
    assert browser.text("pre code").startswith("<script>alert(") and browser.text("td") == "2"
    assert browser.text(".user") == "<i>Show me</i>" and browser.text("details div") == "I will be careful."
    assert (
        not browser.all("main :is(script, img, b, i, a[href^=javascript])") and browser.driver.title == "hf2q"
    )
    assert browser.driver.execute_script("return log.scrollWidth <= innerWidth && innerWidth == 375")
    browser.shoot("phone-dark")


def main() -> None:
    real, hostile, shots = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    browser = Browser(shots)
    try:
        streams_and_stops(browser, real)
        markup_stays_text(browser, hostile)
        requests = browser.requests()
        assert requests and all(url.startswith((real, hostile, "data:")) for url in requests), requests
        faults = [entry for entry in browser.driver.get_log("browser") if entry["source"] != "network"]
        assert not faults, faults
    finally:
        browser.driver.quit()
    print(f"  a reply streams and stops, and markup stays text; screenshots are in {shots}")


if __name__ == "__main__":
    main()
