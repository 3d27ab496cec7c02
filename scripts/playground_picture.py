"""Retake docs/playground.png on the real engine. It shows speeds, so the machine must be idle.

Run it from the repository's root: .venv/bin/python -m scripts.playground_picture [FILE]
"""

import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.harness.browser import choose, chromium, send, set_settings
from tests.harness.processes import okazu, serving
from tests.harness.projects import ROOT, TICKET_PROMPT, example_project

MODEL, ADAPTERS, ENGINE = "smollm2-q8", ("cron", "support"), ("--engine", "llamacpp")


def take_picture(url: str, file: Path) -> None:
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1100, "height": 600}, device_scale_factor=1.5)
        page.goto(url)
        set_settings(page, temperature="0", length="48")
        choose(page, MODEL, *ADAPTERS)
        send(page, TICKET_PROMPT)
        expect(page.locator(".figures", has_text="tokens/s")).to_have_count(3)
        expect(page.locator("#columns summary.passed")).to_have_count(3)
        height = page.evaluate("document.documentElement.scrollHeight")
        page.set_viewport_size({"width": 1100, "height": height})
        page.screenshot(path=file)


def main(file: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        project = example_project(Path(folder))
        okazu(project, "verify", MODEL, *(f"{MODEL}:{name}" for name in ADAPTERS), *ENGINE)
        with serving(project, MODEL, *ENGINE) as server:
            take_picture(server.url, file)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else ROOT / "docs/playground.png")
