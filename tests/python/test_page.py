"""Conversations on the page."""

import json
import signal
import subprocess

from browsing import PACED, inspect, press
from harness import BINARY, ROOT, Server, millrace, wait_until
from playwright.sync_api import expect

LISTS = "Which entry differs?\nLedger: fuel 45, rent 900\nBank: fuel 54, rent 900"
DIFFERS = "The entry fuel differs: 45 and 54."
TAXI = "Label this expense: Taxi to Leeds, 34.20"
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script> <b>bold</b>"
REPORT = f"""The totals **differ** by 9.00:

| Entry | Ledger | Bank |
|---|--:|--:|
| fuel | 45.00 | 54.00 |

```python
print("<b>" * 2)
```

- [x] [Terms](http://elsewhere.invalid/a) ![chart](http://elsewhere.invalid/b.png) [c](javascript:alert(3))

{MARKUP}
"""


def box(page):
    return page.get_by_label("Your message", exact=True)


def ask(page, text):
    box(page).fill(text)
    page.keyboard.press("Enter")
    expect(box(page)).to_have_value("")


def answer(page):
    return page.locator(".assistant .text").last


def finished(page, text):
    expect(answer(page)).to_have_text(text)
    expect(page.locator("#stop")).to_be_hidden()


def kept(tmp_path):
    files = sorted(path for path in tmp_path.glob("home/chat/*.json") if not path.is_symlink())
    return [json.loads(path.read_text()) for path in files]


def said(conversation):
    return [message["content"] for message in conversation["messages"]]


def keep(tmp_path, name, texts):
    roles = ["user", "assistant"]
    messages = [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]
    (tmp_path / "home/chat").mkdir(parents=True, exist_ok=True)
    stored = {"millrace_chat": 1, "reasoning_effort": "none", "messages": messages}
    (tmp_path / f"home/chat/{name}.json").write_text(json.dumps(stored))


def test_a_slow_answer_outlasts_a_reload_a_closed_tab_a_stop_and_a_restart(serve, page, tmp_path):
    whole = f"fuel 45 and 54: differs. rent 900 and 900: same.\n{DIFFERS}"
    server = serve(*PACED)
    page.goto(server.url)
    page.get_by_label("Thinking").select_option("none")
    ask(page, LISTS)
    expect(page.locator(".activity")).to_contain_text("Reading")
    expect(box(page)).to_be_focused()
    expect(answer(page)).to_contain_text("fuel")
    box(page).fill("A draft")
    page.reload()
    expect(page.locator(".activity")).to_contain_text("Answering")
    expect(box(page)).to_have_value("A draft")

    press(page, "Stop")
    expect(page.locator(".mark")).to_have_text("Stopped")
    page.reload()
    expect(page.locator(".mark")).to_have_text("Stopped")
    expect(page.get_by_label("Thinking")).to_have_value("none")
    press(page, "Continue")
    expect(page.locator(".activity")).to_contain_text("Answering")

    server.kill()
    expect(page.locator("#offline")).to_contain_text("The server does not answer")
    expect(page.locator(".activity")).to_have_text("Waiting for the server…")
    assert said(kept(tmp_path)[0])[1] != whole
    tab = page.context.new_page()
    page.close()
    server = serve(port=server.port)
    wait_until(lambda: "answering" not in kept(tmp_path)[0])
    tab.goto(server.url)
    finished(tab, whole.replace("\n", ""))
    assert said(kept(tmp_path)[0]) == [LISTS, whole]


def test_a_selection_and_a_scroll_hold_and_an_open_page_follows_a_restart(serve, page, tmp_path):
    keep(tmp_path, "long", ["Hi", "Hello.\n\n" * 30])
    server = serve(*PACED)
    page.goto(f"{server.url}/#chat/long")
    expect(page.locator("article")).to_have_count(2)
    ask(page, LISTS)
    expect(answer(page)).to_contain_text("fuel")
    answer(page).evaluate("it => getSelection().selectAllChildren(it.firstChild)")
    selected = page.evaluate("String(getSelection())")
    page.locator("#scroller").evaluate("it => it.scrollTop -= 30")
    top = page.locator("#scroller").evaluate("it => it.scrollTop")
    generated = server.metric("generated_tokens")
    wait_until(lambda: server.metric("generated_tokens") >= generated + 2)
    assert page.evaluate("String(getSelection())") == selected != ""
    page.evaluate("getSelection().empty()")
    expect(answer(page)).not_to_have_text(selected)
    assert page.locator("#scroller").evaluate("it => it.scrollTop") == top

    server.process.send_signal(signal.SIGSTOP)
    expect(page.locator("#offline")).to_be_visible()
    server.process.send_signal(signal.SIGCONT)
    expect(page.locator("#offline")).to_be_hidden()
    server.stop()
    begun = said(kept(tmp_path)[0])[-1]
    serve(port=server.port)
    expect(page.locator(".usage")).to_be_visible()
    assert answer(page).inner_text().startswith(begun) and len(answer(page).inner_text()) > len(
        begun
    )


def test_a_stopped_or_refused_question_is_not_sent_with_the_next(serve, page, tmp_path):
    server = serve(*PACED)
    page.goto(server.url)
    box(page).fill("Who are you?")
    page.get_by_role("button", name="Send").dblclick()
    expect(page.locator(".activity")).to_be_visible()
    press(page, "Stop")
    expect(page.locator(".mark")).to_have_text("Stopped")
    server.stop()
    box(page).fill(TAXI)
    press(page, "Send")
    expect(page.locator("#problem")).to_contain_text("The server does not answer")

    serve("--memory=400MB", port=server.port)
    expect(page.locator("#offline")).to_be_hidden()
    paste = "7 " * 400_000
    box(page).fill(paste)
    page.keyboard.press("Enter")
    expect(page.locator("#problem")).to_contain_text("the model's context is")
    assert box(page).input_value() == paste
    ask(page, TAXI)
    finished(page, "travel")
    (conversation,) = kept(tmp_path)
    assert said(conversation) == [TAXI, "travel"]
    press(page, "Earlier version")
    expect(page.locator(".user .text")).to_have_text("Who are you?")
    press(page, "Try again")
    expect(answer(page)).to_contain_text("demo")


def test_conversations_are_edited_listed_exported_and_shared_with_chat(serve, page, tmp_path):
    server = serve()
    page.goto(server.url)
    expect(page.locator(".welcome")).to_contain_text("kept on its disk")
    inspect(page, "welcome")
    ask(page, LISTS)
    finished(page, DIFFERS)
    thought = page.locator("article details .plain")
    expect(thought).to_be_hidden()
    page.locator("article summary").click()
    expect(thought).to_contain_text("fuel 45 and 54")
    press(page, "Edit")
    page.get_by_label("Your message, edited").fill(TAXI)
    press(page, "Send again")
    finished(page, "travel")
    press(page, "Earlier version")
    finished(page, DIFFERS)

    press(page, "Settings")
    page.get_by_label("Name").fill("Fuel check")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Most tokens").fill("3")
    inspect(page, "settings")
    press(page, "Save")
    press(page, "Regenerate")
    expect(page.locator(".mark")).to_have_text("Cut off")
    assert kept(tmp_path)[0]["messages"][0] == {"role": "system", "content": "Be brief."}
    press(page, "Earlier version")
    finished(page, DIFFERS)

    page.get_by_role("link", name="New chat").click()
    ask(page, "Who are you?")
    expect(page.locator("#conversations a")).to_have_count(2)
    page.get_by_label("Search the conversations").fill("TAXI to leeds")
    expect(page.locator("#conversations a")).to_have_count(1)
    page.get_by_role("link", name="Fuel check").click()
    finished(page, DIFFERS)

    (file, _) = sorted((tmp_path / "home/chat").glob("2*.json"))
    command = [BINARY, "chat", "--model-root=demo", f"--load={file}"]
    home = {"MILLRACE_HOME": str(tmp_path / "home")}
    subprocess.run(command, input=TAXI, text=True, cwd=tmp_path, env=home, check=True)
    page.reload()
    expect(page.locator("article")).to_have_count(4)
    expect(page.get_by_role("button", name="Later version")).to_have_count(2)
    press(page, "Settings")
    with page.expect_download() as download:
        press(page, "Export as Markdown")
    assert download.value.suggested_filename == "Fuel check.md"
    assert f"{DIFFERS}\n\n## You\n\n{TAXI}" in download.value.path().read_text()
    press(page, "Delete")
    press(page, "Delete it")
    expect(page.locator("#conversations a")).to_have_count(1)
    assert not file.exists()


def test_markdown_is_shown_and_markup_stays_text_on_any_screen(serve, page, tmp_path):
    keep(tmp_path, "report", [f"Compare **these** {MARKUP}", REPORT])
    page.goto(f"{serve().url}/#chat/report")
    expect(page.locator(".user .text")).to_have_text(f"Compare **these** {MARKUP}")
    expect(page.locator("#messages td")).to_have_text(["fuel", "45.00", "54.00"])
    expect(answer(page)).to_contain_text(MARKUP)
    expect(answer(page)).to_contain_text("Terms (http://elsewhere.invalid/a)")
    assert page.locator("#frame :is(img, script, b), #messages :is(a, input)").count() == 0
    page.locator(".code button").click()
    assert page.evaluate("navigator.clipboard.readText()") == 'print("<b>" * 2)\n'
    page.locator(".assistant footer").get_by_text("Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == REPORT
    inspect(page, "chat")

    page.set_viewport_size({"width": 667, "height": 375})
    assert page.locator("#scroller").bounding_box()["height"] > 270
    press(page, "Conversations")
    page.get_by_role("link", name="New chat").click()
    expect(page.locator("#sidebar")).to_be_hidden()


def test_a_long_conversation_draws_only_its_end_and_redraws_only_its_reply(serve, page, tmp_path):
    keep(tmp_path, "long", [text for turn in range(500) for text in (f"Turn {turn}", "**Yes**")])
    page.goto(f"{serve(*PACED).url}/#chat/long")
    expect(page.get_by_text("Turn 499")).to_be_in_viewport()
    expect(page.locator("article")).to_have_count(100)
    press(page, "Show earlier messages")
    expect(page.locator("article")).to_have_count(200)
    expect(page.get_by_text("Turn 450")).to_be_in_viewport()
    ask(page, "Hi")
    expect(page.locator(".activity")).to_be_visible()
    watch = """it => new Promise(done => new MutationObserver(changes => done(
        changes.every(change => it.lastChild.contains(change.target))
    )).observe(it, {subtree: true, childList: true, attributes: true, characterData: true}))"""
    assert page.locator("#messages").evaluate(watch)


def test_attachments_show_their_cost_before_they_are_sent(page, tmp_path):
    config = ROOT / "tests/data/vision/seeing.config.json"
    millrace("synth", "--vision", f"--config={config}", "model", cwd=tmp_path)
    server = Server(tmp_path)
    (tmp_path / "cut.pdf").write_bytes(b"%PDF-1.4 cut")
    files = [
        ROOT / "demo/samples/invoices/norvel.pdf",
        ROOT / "tests/data/vision/pictures/badge.png",
    ]
    try:
        page.goto(server.url)
        press(page, "Settings")
        page.get_by_label("Most tokens").fill("2")
        press(page, "Save")
        page.locator("#picker").set_input_files([tmp_path / "cut.pdf", *files])
        expect(page.locator("#attachments li")).to_contain_text(["tokens, about"] * 2)
        expect(page.locator("#problem")).to_contain_text("cut.pdf: The file is damaged")
        inspect(page, "attachments")
        ask(page, "Check these.")
        expect(page.locator(".user .chips")).to_contain_text("norvel.pdf")
        expect(page.locator(".user img")).to_be_visible()
        expect(page.locator("#stop")).to_be_hidden()
        press(page, "Edit")
        page.get_by_label("Your message, edited").fill("Again.")
        press(page, "Send again")
        expect(page.locator(".user .text")).to_have_text("Again.")
        document, picture, typed = said(kept(tmp_path)[0])[0]
        assert "Norvel" in document["text"] and "image_url" in picture and typed["text"] == "Again."
    finally:
        server.stop()


def test_the_key_is_asked_for_and_nothing_private_reaches_a_disk(serve, page, tmp_path):
    server = serve("--api-key=k3y", "--states=memory")
    assert server.call("/app/conversations")[0] == server.call("/app/jobs")[0] == 401
    page.goto(server.url)
    for typed, cause in ("“k3y”", "the character “"), ("key", "not this server's key"):
        page.get_by_label("API key").fill(typed)
        page.keyboard.press("Enter")
        expect(page.locator("#lock-problem")).to_contain_text(cause)
    inspect(page, "key")
    page.get_by_label("API key").fill(" k3y ")
    page.keyboard.press("Enter")
    expect(page.locator(".welcome")).to_contain_text("forgotten when it stops")
    ask(page, TAXI)
    box(page).fill("A draft")
    page.reload()
    finished(page, "travel")
    expect(box(page)).to_have_value("A draft")
    assert page.evaluate("Object.keys(localStorage)") == ["millrace key"]
    assert kept(tmp_path) == [] and "Taxi" not in server.log()

    page.get_by_role("link", name="Machine").click()
    expect(page.locator("#machine")).to_contain_text("% of those needed")
    expect(page.locator("#machine")).to_contain_text("0 running, 0 waiting")
    expect(page.locator("#machine svg")).to_have_count(2)
    inspect(page, "machine")
