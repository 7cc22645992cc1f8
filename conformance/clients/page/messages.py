"""Working on a conversation: edits, retries, copies, settings and attachments."""

import io

from PIL import Image
from selenium.webdriver import Keys

from clients.page.answers import ANSWER
from clients.page.stage import Stage


def picture(width: int, height: int) -> bytes:
    file = io.BytesIO()
    Image.radial_gradient("L").resize((width, height)).save(file, "PNG")
    return file.getvalue()


def edits_and_retries_keep_the_earlier_versions(stage: Stage) -> None:
    browser = stage.start("short", "--ctx", 2048)
    browser.ask("One")
    browser.ask("Two")
    browser.type(Keys.ARROW_UP, " and a half")
    browser.shoot("edit")
    browser.type(Keys.ENTER)
    browser.expect_all(".bubble", ["One", "Two and a half"])
    browser.expect(".caption", "tokens/s")
    assert [turn["content"] for turn in browser.last_question()["messages"]] == [
        "One",
        "**Hello** there",
        "Two and a half",
    ]
    browser.press("Answer again")
    browser.expect_all(".versions > span", ["2 / 2", "2 / 2"])
    browser.expect(".caption", "tokens/s")
    browser.reload()
    browser.expect_all(".versions > span", ["2 / 2", "2 / 2"])
    browser.find(".user [data-key=left]").send_keys(Keys.ENTER)
    browser.expect_all(".bubble", ["One", "Two"])

    for button, text in (("Copy the answer", "**Hello** there"), ("Copy the message", "Two")):
        browser.press(button)
        browser.wait(lambda: browser.texts("[aria-label=Copied]:focus"))
        browser.tab_to("Message")
        browser.type("av", holding=Keys.CONTROL)
        browser.expect_all("#message", [text])


def each_conversation_has_its_settings(stage: Stage) -> None:
    browser = stage.start("short", "--ctx", 2048)
    browser.configure(system="Be brief.", temperature=0.2, max_tokens=3, top_p=7)
    browser.reload()
    browser.ask("One")
    asked = browser.last_question()
    assert asked.pop("messages")[0] == {"role": "system", "content": "Be brief."}
    assert asked == {"model": "short", "temperature": 0.2, "max_tokens": 3}, asked
    assert browser.text(ANSWER) == "Hello" and "Cut at the token limit" in browser.text(".caption")
    browser.new_chat()
    browser.ask("Two")
    assert browser.last_question() == {"model": "short", "messages": [{"role": "user", "content": "Two"}]}
    browser.reload()
    browser.press("One")
    browser.press("System prompt")
    assert browser.text("#system") == "Be brief." and browser.text("[name=temperature]") == "0.2"
    browser.shoot("settings")


def text_files_are_read_as_they_were_saved(stage: Stage) -> None:
    browser = stage.start("short", "--ctx", 2048)
    files = [
        stage.file(f"{code}.txt", "café\r\n```\r\n".encode(code))
        for code in ("utf-8-sig", "utf-16", "cp1252")
    ]
    refused = [stage.file("a.pdf", b"%PDF-1.7"), stage.file("cut.png", b"\x89PNG")]
    browser.find("#files").send_keys("\n".join(files + refused))
    browser.wait(lambda: len(browser.texts(".notice.fault")) == 2)
    browser.reload()
    browser.press("Remove cp1252.txt")
    browser.find("#files").send_keys(files[2])
    browser.expect("#attachments", "cp1252.txt")
    browser.ask("Sum up.")
    content = browser.last_question()["messages"][0]["content"]
    assert content.count(".txt:\n````\ncafé\n```\n````") == 3 and content.endswith("Sum up."), content


def an_image_never_blocks_a_conversation(stage: Stage) -> None:
    browser = stage.start("seeing short", "--ctx", 2048, "--max-tokens", 4)
    browser.find("#files").send_keys(
        stage.file("thread.png", picture(70_000, 1)) + "\n" + stage.file("sun.png", picture(96, 96))
    )
    browser.tab_to("Remove sun.png")
    browser.ask("What are these?")
    fault = browser.text(".assistant .fault")
    assert fault.startswith("thread.png: The image is not usable") and "messages[" not in fault, fault
    browser.press("Edit the message")
    browser.press("Remove thread.png")
    browser.type(Keys.ENTER)
    browser.expect(".caption", "token")
    assert browser.last_question()["messages"][0]["content"][0]["type"] == "image_url"

    browser.tab_to("Model")
    browser.type(Keys.ARROW_DOWN)
    browser.ask("And now?")
    assert browser.text(ANSWER) == "Hello there" and "did not see 1 image" in browser.text(".omission")
    browser.reload()
    browser.expect_all(".model", ["seeing", "short"])
    assert browser.text("#model") == "short" and browser.find(".user img").get_property("naturalWidth") == 96


CHECKS = [
    edits_and_retries_keep_the_earlier_versions,
    each_conversation_has_its_settings,
    text_files_are_read_as_they_were_saved,
    an_image_never_blocks_a_conversation,
]
