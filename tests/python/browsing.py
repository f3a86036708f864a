"""Headless Chromium on the page. With MILLRACE_SCREENSHOTS set to a directory, `inspect` leaves pictures."""

import os
import shutil
from pathlib import Path

from harness import ROOT, Server

DESK = {"width": 1200, "height": 760}
PHONE = {"width": 375, "height": 667}
QUIET = ["gpu", "quic", "background-networking", "component-update", "sync"]
# Each token then reads its 80 experts from the drive, which takes a second.
PACED = ["--max-read-rate=demo=2.2MB/s", "--expert-cache=1", "--draft=off"]


def launch(playwright):
    flags = [f"--disable-{part}" for part in QUIET]
    return playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


def serve_demo(directory, *flags, port=0):
    """The demo as an ordinary model, whose conversations are kept."""
    if not (directory / "demo").exists():
        shutil.copytree(ROOT / "demo/model", directory / "demo")
    return Server(directory, *flags, model="--model-root=demo", port=port)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def inspect(page, name):
    """Checks the screen as it stands with axe-core: light on a desk, and dark on a phone."""
    if not page.evaluate("'axe' in window"):
        page.evaluate((ROOT / "node_modules/axe-core/axe.min.js").read_text())
    for size, scheme in (PHONE, "dark"), (DESK, "light"):
        page.set_viewport_size(size)
        page.emulate_media(color_scheme=scheme)
        found = page.evaluate("axe.run({resultTypes: ['violations']}).then(it => it.violations)")
        grave = [it for it in found if it["impact"] in ("serious", "critical")]
        assert [(it["id"], it["nodes"][0]["html"]) for it in grave] == []
        overflows = "it => it.scrollWidth > it.clientWidth"
        assert not page.locator("html, #scroller, .sheet").evaluate_all(
            f"all => all.some({overflows})"
        )
        if directory := os.environ.get("MILLRACE_SCREENSHOTS"):
            page.screenshot(path=Path(directory) / f"{name}-{scheme}.png")
