"""The machine's own Chromium, held to loopback."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright
from serving import PATIENCE_S

PHONE, DESK, WIDE = 360, 1200, 1440
# Each would run or break the page, were it taken for markup.
HOSTILE = "<script>alert(1)<\\script><img src=x onerror=alert(2)>\"'&amp;{{7*7}}"

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    names = [os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"]
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium: install it, or name the program in $CHROMIUM")
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=_QUIET)


@contextmanager
def opened(browser, url, width=DESK, scheme="light"):
    """A page that must raise no error or dialog, and ask for nothing beyond its own address."""
    faults = []

    def on_console(message):
        if "Content Security Policy" in message.text:
            faults.append(message.text)

    size = {"width": width, "height": 800}
    with browser.new_context(viewport=size, color_scheme=scheme) as context:
        context.set_default_timeout(PATIENCE_S * 1000)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("dialog", lambda dialog: (faults.append("a dialog"), dialog.dismiss()))
        page.on("console", on_console)
        page.on("request", lambda asked: asked.url.startswith(url) or faults.append(asked.url))
        page.goto(url)
        yield page
    assert not faults


def ask_greedily(page):
    """The dashboard's prompt box samples with no seed, so its answers would differ by run."""

    def amend(route):
        route.continue_(post_data=route.request.post_data_json | {"temperature": 0})

    page.route("**/completions", amend)


def scrolls_sideways(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")
