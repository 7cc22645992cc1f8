"""The library view, from a server with no model to a first answer."""

from selenium.webdriver import Keys

from clients.folder_hub import start_hub
from clients.page.answers import ANSWER
from clients.page.stage import Stage

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def a_new_user_gets_to_a_first_answer(stage: Stage) -> None:
    browser = stage.start("", "--max-tokens", 12, hub=start_hub({NAME: stage.checkpoint}))
    browser.expect("#first-model", "Get your first model")
    browser.shoot("first-run")
    browser.find("#pull-name").send_keys("nobody/nothing", Keys.ENTER)
    browser.expect("#pulls .fault", "nobody/nothing")
    browser.press("Dismiss")
    with stage.hanging():
        browser.type("nobody/later", Keys.ENTER)
        browser.press("Cancel")
        assert not browser.texts("#pulls li")

    browser.run(
        "window.seen = []; setInterval(() => seen.push(document.querySelector('#pulls progress')?.value), 10)"
    )
    browser.press("SmolLM2 135M")
    browser.press("Explain how")
    assert browser.run("return seen.some((share) => share > 0 && share < 1)")
    browser.expect(".caption", "Cut at the token limit")
    assert browser.text(".model").startswith(NAME) and len(browser.text(ANSWER)) > 12

    browser.press("Models")
    browser.reload()
    browser.expect("#models .loaded", "Loaded, up to")
    assert "MB on disk" in browser.text("#models .facts") and "Chat" in browser.texts(".tags span")
    browser.shoot("library")
    browser.press("Unload")
    browser.expect("#health", "Nothing loaded")
    browser.press("Remove:")
    browser.shoot("remove")
    browser.type(Keys.ENTER)
    assert browser.texts("#models h3") and any(stage.scratch.glob(".cache/hf2q/**/*.gguf")), "Enter keeps it"
    browser.press("Remove:")
    browser.type(Keys.TAB, Keys.ENTER)
    browser.expect("#first-model", "Get your first model")
    assert not any(stage.scratch.glob(".cache/hf2q/**/*.gguf"))


def a_fixed_library_offers_only_what_works(stage: Stage) -> None:
    browser = stage.start("seeing short", "--ctx", 512)
    browser.press("Models")
    browser.expect_all("#models h3", ["seeing", "short"])
    assert browser.texts("#fixed") and not browser.texts("#pull, [data-key^=remove]")
    assert {"Images", "Reasoning"} <= set(browser.texts(".tags span"))
    browser.press("Chat: short")
    browser.ask("Hi")
    assert browser.text(".model") == "short"


CHECKS = [a_new_user_gets_to_a_first_answer, a_fixed_library_offers_only_what_works]
