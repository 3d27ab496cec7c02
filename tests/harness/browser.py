"""Chromium, which asks no other host for anything."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.harness.tools import program

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
expect.set_options(timeout=30_000)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET)


@contextmanager
def phone_page(url):
    """On a phone's screen. The page may raise no error, open no dialog and overflow nowhere."""
    with chromium() as browser:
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


def set_settings(page, **values):
    """Fill the playground's settings, by their ids, and go back to the prompt box."""
    page.locator("#settings summary").click()
    for name, value in values.items():
        page.locator(f"#{name}").fill(value)
    page.locator("#settings summary").click()
    page.locator("#prompt").focus()


def choose(page, *models):
    """Open the playground's Compare with only these models ticked."""
    page.get_by_text("Compare", exact=True).click()
    for box in page.locator("#choices input").all():
        box.set_checked(box.input_value() in models)
    page.locator("#prompt").focus()


def is_uncovered(locator):
    return locator.evaluate("""(it) => {
        const { left, top, bottom } = it.getBoundingClientRect();
        const isIts = (y) => it.contains(document.elementFromPoint(left + 20, y));
        return [top + 3, bottom - 3].every(isIts);
    }""")
