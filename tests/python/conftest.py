import os
import re

import pytest
from browsing import DESK, launch, serve_demo
from harness import Server, millrace
from playwright.sync_api import expect, sync_playwright

PATIENCE_MS = int(os.environ.get("PAGE_PATIENCE_MS", "90000"))


def make_model(directory):
    millrace("synth", "--preset=tiny", "--layout=deltafin", "model", cwd=directory)
    return directory


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    running = Server(make_model(tmp_path_factory.mktemp("shared")), "--states=memory")
    yield running
    running.stop()


@pytest.fixture
def start(tmp_path):
    """Starts servers of a test's own, on one model in `tmp_path`."""
    started = []
    make_model(tmp_path)

    def start_one(*flags, **options):
        started.append(Server(tmp_path, *flags, **options))
        return started[-1]

    yield start_one
    for running in started:
        running.stop()


@pytest.fixture
def serve(tmp_path):
    """Starts servers of the demo model, which keep their files in `tmp_path`."""
    started = []

    def start_one(*flags, **options):
        started.append(serve_demo(tmp_path, *flags, **options))
        return started[-1]

    yield start_one
    for running in started:
        running.stop()


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def page(browser):
    """No test passes if its page throws, opens a dialog, or asks another host for anything."""
    context = browser.new_context(viewport=DESK, permissions=["clipboard-read"])
    context.set_default_timeout(PATIENCE_MS)
    faults, hosts = [], set()
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("dialog", lambda dialog: faults.append(dialog.message))
    context.on(
        "request", lambda request: hosts.update(re.findall("^https?://([^:/]+)", request.url))
    )
    yield context.new_page()
    context.close()
    assert (faults, hosts) == ([], {"127.0.0.1"})
