"""An answer: its Markdown, its progress, stopping it, and what it says when the server cannot give one."""

from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.actions.wheel_input import ScrollOrigin

from clients.page.stage import Stage

ANSWER = ".assistant > .markdown"
RECORD = """
window.seen = [];
const note = () => {
  const bar = document.querySelector(".assistant progress:not([hidden])");
  if (bar) seen.push(bar.value);
};
new MutationObserver(note).observe(document.body, {subtree: true, attributes: true, childList: true});
"""


def markdown_is_shown_and_markup_stays_text(stage: Stage) -> None:
    browser = stage.start("markup", "--ctx", 2048)
    browser.shoot("welcome")
    browser.ask("<i>Show me</i>")
    for _ in ("as it streamed", "as it was stored"):
        browser.expect_all(f"{ANSWER} > ol > li > ul > li", ["flour", "water", "knead", "rest"])
        assert len(browser.texts(f"{ANSWER} > ol > li")) == 2
        assert browser.texts("td") == ["a | b", "<b>1</b>"]
        assert browser.texts("li pre") == ["ls -l\n"] and "After the fence" in browser.texts(f"{ANSWER} > p")
        assert browser.texts("em") == ["italic"] and len(browser.texts("hr")) == 1
        assert "indented()\n" in browser.texts("pre") and browser.texts(".keyword") == ["def", "return"]
        links = browser.run("return [...document.querySelectorAll('.markdown a')].map((link) => link.href)")
        assert links == ["https://example.com/a_b", "http://localhost/picture.png"], links
        for text in (
            "<script>document.title = 'ran'</script>",
            "<img src=x",
            "[a link](javascript:alert(1))",
        ):
            assert text in browser.text(ANSWER)
        assert not browser.run("return document.querySelector('main :is(script, img, b, i)')")
        assert browser.text(".bubble") == "<i>Show me</i>" and browser.driver.title == "<i>Show me</i> · hf2q"
        assert browser.text(".model") == "markup" and not browser.texts("details[open]")
        browser.reload()
    browser.press("Reasoning")
    browser.expect("details strong", "careful")
    browser.shoot("chat")
    assert all(request["url"].startswith((stage.url, "data:")) for request in browser.requests())


def a_full_context_drops_the_oldest_turns(stage: Stage) -> None:
    browser = stage.start("short", "--ctx", 512)
    for text in ("a" * 150, "b" * 150, "c" * 150, "hi"):
        browser.ask(text)
        assert browser.text(ANSWER) == "Hello there"
    assert "did not see the first 4 messages" in browser.text(".omission"), browser.text(".omission")
    browser.ask("d" * 600)
    assert "This message is too long" in browser.text(".assistant .fault") and "512" in browser.text(
        ".assistant .fault"
    )
    browser.shoot("faults")
    browser.ask("hi")
    browser.reload()
    browser.expect(ANSWER, "Hello there")
    assert len(browser.texts(".user")) == 6 and "context is full" in browser.text(".omission")


def a_long_prompt_shows_its_progress(stage: Stage) -> None:
    browser = stage.start("short", "--ctx", 40000)
    browser.run(RECORD)
    browser.find("#files").send_keys(stage.file("long.txt", b"word " * 6000))
    browser.expect("#attachments", "long.txt")
    browser.ask("Read it.")
    shares = browser.run("return seen")
    assert shares == sorted(shares) and any(0 < share < 1 for share in shares), shares


def reasoning_is_shown_as_it_comes_and_can_be_turned_off(stage: Stage) -> None:
    browser = stage.start("pondering", "--ctx", 200_000)
    with stage.slowed():
        browser.send("Think.")
        browser.expect("details[open]", "perhaps")
        browser.type(Keys.ESCAPE)
        browser.expect(".caption", "Stopped")
    stage.serve("short", "--ctx", 512)
    browser.new_chat()
    browser.press("System prompt")
    browser.find("#thinking").send_keys(Keys.SPACE, Keys.ESCAPE)
    browser.ask("Do not think.")
    assert browser.last_question()["reasoning_effort"] == "none"


def a_double_click_a_scroll_and_a_hang(stage: Stage) -> None:
    browser = stage.start("endless", "--ctx", 200_000)

    def grows() -> None:
        height = browser.run("return log.scrollHeight")
        browser.wait(lambda: browser.run("return log.scrollHeight") > height + 1000)

    with stage.slowed():
        browser.paste("Go on for ever.")
        ActionChains(browser.driver).double_click(browser.find("#send")).perform()
        grows()
        grows()
        assert browser.text(".caption").startswith("Writing…") and browser.texts("#stop")

        ActionChains(browser.driver).scroll_from_origin(
            ScrollOrigin.from_element(browser.find("#log")), 0, -5
        ).perform()
        browser.wait(lambda: browser.texts("#to-end"))
        grows()
        top = browser.run("return log.scrollTop")
        grows()
        assert browser.run("return log.scrollTop") == top
        browser.press("Go to the end")
        grows()
        assert browser.run("return log.scrollTop") > top + 1000
        # As a finger or the scroll bar does it, with no wheel.
        top = browser.run("return log.scrollTop -= 3")
        grows()
        assert browser.run("return log.scrollTop") == top

        with stage.hanging():
            browser.expect(".caption", "The server has not responded")
            assert "tokens/s" not in browser.text("main") and "not responding" in browser.text("#outage")
        browser.expect(".caption", "Writing…")
        browser.reload()
        browser.expect(".caption", "Unfinished")
        assert browser.texts("td")

        browser.press("Answer again")
        browser.expect(".caption", "Writing…")
        browser.find("#message").send_keys("a draft")
        ActionChains(browser.driver).double_click(browser.find("#stop")).perform()
        browser.expect(".caption", "Stopped")
        assert browser.text("#message") == "a draft" and len(browser.texts(".user")) == 1


def the_page_follows_a_server_that_restarts(stage: Stage) -> None:
    browser = stage.start("markup", "--ctx", 2048)
    browser.ask("One")
    stage.stop()
    browser.expect("#outage", "cannot be reached")
    browser.ask("Two")
    assert "cannot be reached" in browser.text(".assistant .fault")
    stage.serve("short", "--ctx", 2048)
    browser.expect("#model", "short")
    browser.press("Answer again")
    browser.expect(ANSWER, "Hello there")
    assert browser.texts(".model") == ["markup", "short"] and not browser.texts("#outage")


def any_wrong_key_is_called_wrong(stage: Stage) -> None:
    browser = stage.start("short", "--ctx", 512, "--auth-token", "sésame猫")
    for wrong in ("ключ", "sesame"):
        browser.paste(wrong)
        browser.type(Keys.ENTER)
        browser.expect("#key-fault", "That is not the server's key.")
        assert not browser.texts("#outage")
        browser.reload()
        assert browser.texts("#key") == [""]
    browser.shoot("key")
    browser.paste("sésame猫")
    browser.type(Keys.ENTER)
    browser.ask("Hi")
    browser.reload()
    browser.expect(ANSWER, "Hello there")
    stage.serve("short", "--ctx", 512, "--auth-token", "another")
    browser.wait(lambda: browser.texts("#key"))


CHECKS = [
    markdown_is_shown_and_markup_stays_text,
    a_full_context_drops_the_oldest_turns,
    a_long_prompt_shows_its_progress,
    reasoning_is_shown_as_it_comes_and_can_be_turned_off,
    a_double_click_a_scroll_and_a_hang,
    the_page_follows_a_server_that_restarts,
    any_wrong_key_is_called_wrong,
]
