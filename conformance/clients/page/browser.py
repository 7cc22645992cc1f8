"""Chromium, used by keyboard unless a check is about the pointer."""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.remote.webelement import WebElement

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --no-proxy-server --disable-sync
--disable-background-networking --disable-component-update --disable-dev-shm-usage --disable-smooth-scrolling"""
PATIENCE_SECONDS = 180
SCREENS = {"desktop": (1200, 780), "phone": (375, 740)}
# Which way Tab must go to reach the last control of a name, or 0 if it has the focus.
WAY_TO = """
const named = (control) => (control.ariaLabel ?? control.innerText).trim().startsWith(arguments[0]);
const controls = [...document.querySelectorAll("button, a, summary, select, textarea, input")];
const goal = controls.findLast((control) => control.checkVisibility({visibilityProperty: true}) && named(control));
const way = goal && document.activeElement.compareDocumentPosition(goal);
return way && (way & Node.DOCUMENT_POSITION_FOLLOWING ? 1 : -1);
"""


class Browser:
    def __init__(self, downloads: Path, shots: Path) -> None:
        options = webdriver.ChromeOptions()
        options.binary_location = shutil.which("chromium") or sys.exit("Chromium is not installed")
        for flag in [*FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]:
            options.add_argument(flag)
        if os.geteuid() == 0:
            options.add_argument("--no-sandbox")
        options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))
        self.cdp("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(downloads))
        self.shots = shots
        shots.mkdir(exist_ok=True)

    def cdp(self, command: str, **fields: object) -> None:
        self.driver.execute_cdp_cmd(command, fields)

    def run(self, script: str, *values: object) -> Any:  # noqa: ANN401
        return self.driver.execute_script(script, *values)

    def start_empty(self, url: str) -> None:
        """Opens the page in the only tab, with nothing stored."""
        for tab in self.driver.window_handles[1:]:
            self.driver.switch_to.window(tab)
            self.driver.close()
        self.driver.switch_to.window(self.driver.window_handles[0])
        self.driver.get(f"{url}/health")
        self.run("sessionStorage.clear()")
        self.cdp("Storage.clearDataForOrigin", origin=url, storageTypes="all")
        self.use_screen("desktop")
        self.open(url)

    def open(self, url: str) -> None:
        self.driver.get(url)
        self.wait(lambda: self.text("#health"))

    def reload(self) -> None:
        self.driver.refresh()
        self.wait(lambda: self.text("#health"))

    def use_screen(self, name: str) -> None:
        width, height = SCREENS[name]
        is_phone = name == "phone"
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": is_phone}
        self.cdp("Emulation.setDeviceMetricsOverride", **size)
        self.cdp("Emulation.setTouchEmulationEnabled", enabled=is_phone)

    def find(self, selector: str) -> WebElement:
        return self.driver.find_element("css selector", selector)

    def texts(self, selector: str) -> list[str]:
        """Those of the visible matches, read in one step, since the page replaces what it streams into."""
        script = """return [...document.querySelectorAll(arguments[0])].filter((found) => found.checkVisibility())
            .map((found) => found.matches("input, textarea, select") ? found.value : found.textContent)"""
        return list(self.run(script, selector))

    def text(self, selector: str) -> str:
        return "".join(self.texts(selector)[-1:])

    def wait(self, holds: Callable[[], object]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not holds():
            assert time.monotonic() < deadline, (
                f"it never happened. The page has:\n{self.find('body').text[-1500:]}"
            )
            time.sleep(0.03)

    def expect(self, selector: str, words: str) -> None:
        self.wait(lambda: words in self.text(selector))

    def expect_all(self, selector: str, texts: list[str]) -> None:
        self.wait(lambda: self.texts(selector) == texts)

    def type(self, *keys: str, holding: str = "") -> None:
        chain = ActionChains(self.driver)
        for key in holding:
            chain.key_down(key)
        chain.send_keys(*keys)
        for key in holding:
            chain.key_up(key)
        chain.perform()

    def paste(self, text: str) -> None:
        self.cdp("Input.insertText", text=text)

    def tab_to(self, name: str) -> None:
        self.wait(lambda: self.run(WAY_TO, name) is not None)
        for _ in range(60):
            if (way := self.run(WAY_TO, name)) == 0:
                return
            self.type(Keys.TAB, holding=Keys.SHIFT if way < 0 else "")
        raise AssertionError(f"Tab does not reach {name}")

    def press(self, name: str) -> None:
        self.tab_to(name)
        self.type(Keys.ENTER)

    def send(self, text: str) -> None:
        self.tab_to("Message")
        self.paste(text)
        self.type(Keys.ENTER)

    def ask(self, text: str) -> None:
        answers = len(self.texts(".assistant"))
        self.send(text)
        self.wait(lambda: len(self.texts(".assistant[aria-busy=false]")) == answers + 1)

    def new_chat(self) -> None:
        self.type("o", holding=Keys.CONTROL + Keys.SHIFT)
        self.wait(lambda: self.texts("#welcome"))

    def configure(self, **values: object) -> None:
        self.press("System prompt")
        for name, value in values.items():
            self.find("#system" if name == "system" else f"[name={name}]").send_keys(str(value))
        self.type(Keys.ESCAPE)

    def shoot(self, name: str) -> None:
        """On each screen and in each scheme. Nothing may be wider than the screen."""
        for screen in ("phone", "desktop"):
            self.use_screen(screen)
            if name == "list" and screen == "phone":
                self.press("Conversations")
            for scheme in ("dark", "light"):
                self.cdp(
                    "Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}]
                )
                self.driver.save_screenshot(self.shots / f"{name}-{screen}-{scheme}.png")
            wide = """return [...document.querySelectorAll("html, main, #log, #library, #compose, dialog")]
                .filter((part) => part.scrollWidth > Math.min(part.clientWidth + 1, arguments[0])).map((part) => part.id)"""
            assert self.run(wide, SCREENS[screen][0]) == [], f"{name} is too wide for a {screen}"

    def requests(self) -> list[dict[str, Any]]:
        """Those since the last call."""
        events = (json.loads(entry["message"])["message"] for entry in self.driver.get_log("performance"))
        return [
            event["params"]["request"] for event in events if event["method"] == "Network.requestWillBeSent"
        ]

    def last_question(self) -> dict[str, Any]:
        asked = [request for request in self.requests() if request["url"].endswith("/page/answer")]
        return dict(json.loads(asked[-1]["postData"]))

    def faults(self) -> list[object]:
        """Script errors and breaches of the page's policy, since the last call."""
        return [entry for entry in self.driver.get_log("browser") if entry["source"] != "network"]
