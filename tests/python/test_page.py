"""The page in headless Chromium. With MILLRACE_SCREENSHOTS set to a directory, it leaves pictures."""

import json
import os
import shutil
from pathlib import Path

import pytest
from harness import LETTERS, wait_until
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script> <b>bold</b> &amp;"
QUIET = ["gpu", "quic", "background-networking", "component-update", "sync"]


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        flags = [f"--disable-{part}" for part in QUIET]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        yield browser.new_page(viewport={"width": 1100, "height": 640})
        browser.close()


def steer(page, **fields):
    """Adds fields to the page's requests, since made-up weights say nothing by themselves."""
    page.unroute_all()
    page.route(
        "**/completions",
        lambda route: route.continue_(post_data=json.dumps(route.request.post_data_json | fields)),
    )


def ask(page, text):
    page.get_by_label("Your message").fill(text)
    page.keyboard.press("Enter")


def picture(page, name):
    if directory := os.environ.get("MILLRACE_SCREENSHOTS"):
        page.screenshot(path=Path(directory) / f"{name}.png")


def test_markup_stays_text_and_stop_stops(start, page):
    server = start("--api-key=k3y", "--max-read-rate=model/k3-experts=3MB/s")
    urls, problems = [], []
    page.on("request", lambda request: urls.append(request.url))
    page.on("dialog", lambda dialog: problems.append(dialog.message))
    page.on("pageerror", problems.append)
    page.goto(server.url)
    page.get_by_label("API key").fill("k3y")
    expect(page.locator("#drives")).to_contain_text("k3-experts")

    schema = {"type": "json_schema", "json_schema": {"schema": {"const": MARKUP}}}
    steer(page, response_format=schema, thinking_budget=30, logit_bias=LETTERS)
    ask(page, f"Repeat {MARKUP}")
    expect(page.get_by_text("Reading the prompt")).to_be_visible(timeout=30_000)
    picture(page, "prompt")
    expect(page.locator(".assistant small")).to_contain_text(
        "tokens after a prompt", timeout=60_000
    )
    assert json.loads(page.locator(".assistant .content").text_content()) == MARKUP
    assert page.locator(".user .content").text_content() == f"Repeat {MARKUP}"
    expect(page.locator(".assistant details .text")).to_be_hidden()
    page.locator(".assistant summary").click()
    expect(page.locator(".assistant details .text")).to_be_visible()

    steer(page, thinking_budget=0, logit_bias=LETTERS)
    ask(page, "Go on for ever")
    expect(page.get_by_text("Answering…")).to_be_visible(timeout=60_000)
    expect(page.locator("#rate")).not_to_have_text("0.00")
    expect(page.locator("#hits")).to_contain_text("%")
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_text("Stopped.")).to_be_visible()
    picture(page, "reply")
    wait_until(lambda: "the client left" in server.log())

    page.reload()
    expect(page.locator("article")).to_have_count(4)
    assert page.locator("#messages :is(img, script, b)").count() == 0 and not problems
    assert all(url.startswith(server.url) for url in urls)
