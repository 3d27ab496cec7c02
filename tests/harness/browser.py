"""Chromium, which asks no other host for anything."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.harness.tools import program

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
expect.set_options(timeout=30_000)


@contextmanager
def phone_page(url):
    """On a phone's screen. The page may raise no error, open no dialog and overflow nowhere."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)
        size, rights = {"width": 360, "height": 700}, ["clipboard-read", "clipboard-write"]
        page, faults, urls = browser.new_page(viewport=size, permissions=rights), [], []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on("request", lambda request: urls.append(request.url))
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert not faults and all(each.startswith(url) for each in urls)


def send(page, text):
    page.keyboard.type(text)
    page.keyboard.press("Enter")
