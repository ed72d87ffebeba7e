"""Takes the manual's screenshots again: `python tests/support/screenshots.py [plan] [dashboard]`.

The dashboard shows a real server, so run that on a quiet machine.
"""

import subprocess
import sys
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

from browser import DESK, WIDE, ask_greedily, chromium, opened
from PIL import Image
from playwright.sync_api import expect
from serving import MIXFLEET, ServeProcess

ROOT = Path(__file__).parents[2]
LOAD_S = 90


def save(page, name):
    picture = Image.open(BytesIO(page.screenshot(full_page=True))).convert("RGB")
    few_colours = picture.quantize(method=Image.Quantize.MAXCOVERAGE, kmeans=1)
    few_colours.save(ROOT / "docs" / name, optimize=True)


def plan(browser, folder):
    fleet, html = ROOT / "examples/support-desk.yaml", folder / "plan.html"
    targets = ["--ttft", "5s", "--tpot", "100ms"]
    subprocess.run([MIXFLEET, "plan", fleet, *targets, "--html", html], check=True)
    with opened(browser, html.as_uri(), WIDE) as page:
        page.locator("#memory, #notes, #terms").evaluate_all("all => all.forEach(e => e.remove())")
        save(page, "plan.png")


def dashboard(browser, folder):
    with (
        ServeProcess(folder, ROOT / "examples/two-cpus.yaml") as server,
        opened(browser, server.wait_until_ready().url, DESK) as page,
    ):
        ask_greedily(page)
        page.get_by_label("Prompt").fill("What is the capital of France?")
        page.get_by_label("Up to").fill("24")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#outcome")).to_contain_text("tokens in")
        with subprocess.Popen([MIXFLEET, "bench", server.url, "--requests", "1000"]) as load:
            try:
                page.wait_for_timeout(LOAD_S * 1000)
                save(page, "dashboard.png")
            finally:
                load.terminate()


if __name__ == "__main__":
    with chromium() as browser, TemporaryDirectory() as folder:
        for take in (plan, dashboard):
            if take.__name__ in sys.argv or not sys.argv[1:]:
                take(browser, Path(folder))
