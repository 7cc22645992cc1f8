"""Conversations that last: across reloads, tabs, files, releases and a full store."""

import json
import os
from pathlib import Path

from selenium.webdriver import Keys

from clients.page.answers import ANSWER
from clients.page.stage import Stage

STORED = Path(__file__).parents[3] / "tests/stored/conversations-1.json"
TITLES = "#chats a > span"
# Writes a file's records as version 1 of the database has them, with none of the page's code.
WRITE_DATABASE = """
const [{conversations}, version] = arguments;
return new Promise((resolve) => {
  indexedDB.deleteDatabase("hf2q");
  const request = indexedDB.open("hf2q", version);
  request.onupgradeneeded = () => {
    const [records, all, drafts] = ["conversations", "messages", "drafts"].map((name) => request.result.createObjectStore(name));
    for (const {messages, ...record} of conversations) {
      records.put(record, record.id);
      drafts.put("an old draft", [record.id, "text"]);
      for (const message of messages) all.put(message, [record.id, message.id]);
    }
  };
  request.onsuccess = () => resolve(request.result.close());
});
"""


def chats_and_drafts_survive_a_reload_and_a_new_chat(stage: Stage) -> None:
    browser = stage.start("short", "--ctx", 2048)
    browser.ask("Apples")
    browser.type("a draft")
    browser.reload()
    browser.expect_all("#message, .bubble", ["Apples", "a draft"])
    browser.press("New chat")
    browser.ask("Pears")
    browser.ask("Are they (ripe)?")
    browser.expect_all(TITLES, ["Pears", "Apples"])

    browser.type("k", holding=Keys.CONTROL)
    browser.type("(RIPE")
    browser.expect_all("#chats a > *", ["Pears", "Are they (ripe)?"])
    browser.type("a", holding=Keys.CONTROL)
    browser.type(Keys.BACKSPACE)
    browser.press("Apples")
    browser.expect_all("#message, .bubble", ["Apples", "a draft"])
    browser.tab_to("Apples")
    browser.type(Keys.TAB, Keys.ENTER, "Fruit", Keys.ENTER)
    browser.expect_all(TITLES, ["Pears", "Fruit"])
    browser.shoot("list")

    browser.tab_to("Fruit")
    browser.press("Delete")
    browser.expect_all(TITLES, ["Pears"])
    browser.press("Undo")
    browser.expect(ANSWER, "Hello there")
    browser.tab_to("Pears")
    browser.type(Keys.TAB * 3, Keys.ENTER)
    browser.expect(".notice", "Deleted “Pears”")
    browser.reload()
    browser.expect_all(f"{TITLES}, #message, .bubble", ["Fruit", "Apples", "a draft"])


def two_tabs_do_not_overwrite_each_other(stage: Stage) -> None:
    browser = stage.start("short", "--ctx", 2048)
    browser.ask("Shared")
    browser.type("first draft")
    first, address = browser.driver.current_window_handle, browser.driver.current_url
    browser.driver.switch_to.new_window("tab")
    # This tab hears nothing of the other, as when a browser has put it to sleep.
    browser.cdp(
        "Page.addScriptToEvaluateOnNewDocument", source="window.BroadcastChannel = class { postMessage() {} }"
    )
    browser.open(address)
    browser.expect("#message", "first draft")
    browser.type("a", holding=Keys.CONTROL)
    browser.ask("From the second")
    browser.configure(system="Second's.")
    browser.type(Keys.TAB)
    browser.find("#message").send_keys("second draft")

    browser.driver.switch_to.window(first)
    browser.reload()
    browser.expect_all("#message, .bubble", ["Shared", "From the second", "first draft"])
    browser.ask("!")
    browser.driver.switch_to.window(browser.driver.window_handles[1])
    browser.ask("?")
    browser.driver.switch_to.new_window("tab")
    browser.open(address)
    browser.expect_all(".bubble", ["Shared", "From the second", "second draft?"])
    browser.press("Previous version")
    browser.expect(".bubble", "first draft")
    browser.new_chat()
    browser.ask("From the third")
    browser.driver.switch_to.window(first)
    browser.expect_all(TITLES, ["From the third", "Shared"])
    browser.press("System prompt")
    assert browser.text("#system") == "Second's."


def version_1_opens_and_exports_whole(stage: Stage) -> None:
    browser = stage.start("short", "--ctx", 2048)
    stored = json.loads(STORED.read_text())
    browser.run(WRITE_DATABASE, stored, 1)
    browser.reload()
    browser.press("Lighthouses")
    browser.expect_all(ANSWER, ["A note about a lamp, and a dot.", "At dusk."])
    assert browser.text("#message") == "an old draft" and "notes.txt" in browser.text(".user .file")
    browser.press("Export")
    browser.wait(lambda: list(stage.scratch.glob("hf2q-chats-*.json")))
    [exported] = stage.scratch.glob("hf2q-chats-*.json")
    assert json.loads(exported.read_text()) == stored

    browser.start_empty(stage.url)
    text = STORED.read_text()
    for content, words in [
        (text[:-99].encode(), "not a whole file"),
        (text.replace('"version": 1', '"version": 2').encode(), "a newer hf2q"),
        (text.replace('"parent": "a"', '"parent": "d"').encode(), "does not follow its parent"),
        (text.replace("data:image/png", "http://localhost/").encode(), "an image is not inside"),
        (text.replace("\n", "\r\n").encode("utf-8-sig"), "Imported 1 chat."),
        (exported.read_bytes(), "already here"),
    ]:
        browser.find("#import-file").send_keys(stage.file("import.json", content))
        browser.expect(".notice", words)
    browser.reload()
    browser.expect_all(TITLES, ["Lighthouses"])

    browser.run(WRITE_DATABASE, stored, 2)
    browser.reload()
    browser.expect("#store-fault", "A newer hf2q")
    browser.ask("Still here?")


def a_full_store_says_so_and_loses_nothing(stage: Stage) -> None:
    browser = stage.start("short", "--ctx", 2048)
    # The browser remembers what was free at the first write, so the quota comes before that.
    browser.cdp("Storage.overrideQuotaForOrigin", origin=stage.url, quotaSize=300_000)
    browser.start_empty(stage.url)
    browser.ask("Old")
    browser.new_chat()
    browser.find("#files").send_keys(stage.file("large.txt", os.urandom(500_000).hex().encode()))
    browser.expect("#store-fault", "storage is full")
    browser.ask("Too much")
    assert browser.texts("#store-fault") and browser.texts(TITLES) == ["Too much", "Old"]
    browser.cdp("Storage.overrideQuotaForOrigin", origin=stage.url)
    browser.tab_to("Old")
    browser.type(Keys.TAB * 3, Keys.ENTER)
    browser.wait(lambda: not browser.texts("#store-fault"))
    browser.reload()
    browser.expect_all(f"{TITLES}, .user .file span", ["Too much", "large.txt"])


CHECKS = [
    chats_and_drafts_survive_a_reload_and_a_new_chat,
    two_tabs_do_not_overwrite_each_other,
    version_1_opens_and_exports_whole,
    a_full_store_says_so_and_loses_nothing,
]
