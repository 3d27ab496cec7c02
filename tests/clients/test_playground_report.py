"""The HTML report of `okazu compare`, on a phone's screen."""

import csv

import pytest

from tests.harness.browser import phone_page
from tests.harness.commands import okazu
from tests.harness.stubs import add_adapter

pytestmark = pytest.mark.suite("slow")  # It needs Chromium.
STORY = "The customer's parcel number {} was delayed, and a replacement is on its way."
KINDS = {
    "labels": (
        "labels: [billing, shipping]",
        ["billing", "shipping"] * 6,
        ["Confidence", "100.0%"],
    ),
    "text": ("", [STORY.format(number) for number in range(12)], ["overlap", "loss"]),
}
# Each word that is on two lines, or partly off the screen. A line may end after a hyphen.
BROKEN_WORDS = r"""() => {
    const broken = [], texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        for (const word of texts.currentNode.data.matchAll(/-?[^\s-]+/g)) {
            if (word[0].length > 25) continue;  // The fake engine's digests fit no column.
            const range = new Range();
            range.setStart(texts.currentNode, word.index + /^-\D/.test(word[0]));
            range.setEnd(texts.currentNode, word.index + word[0].length);
            const boxes = [...range.getClientRects()].filter((box) => box.width);
            if (boxes.length > 1 || boxes[0]?.right > innerWidth) broken.push(word[0]);
        }
    }
    return broken;
}"""


@pytest.mark.parametrize("kind", KINDS)
def test_the_report_has_whole_words_and_numbers_on_a_phone(stub, fake, kind):
    declared, answers, wanted = KINDS[kind]
    for name in ("customer_summaries", "ticket_router"):
        add_adapter(stub, name, declared if name == "ticket_router" else "")
    with (stub / "examples.csv").open("w") as file:
        rows = [(f"Message {number} is about {text}", text) for number, text in enumerate(answers)]
        csv.writer(file).writerows([("prompt", "completion"), *rows])
    options = "--examples", "examples.csv", "--report", "report.html"
    okazu(
        stub, "compare", "customer_summaries", "ticket_router", *options, status=(0, 1, 3), **fake
    )
    with phone_page(url := (stub / "report.html").as_uri()) as page:
        page.goto(url)
        assert all(word in page.locator("body").inner_text() for word in wanted)
        assert page.locator("[data-head=Prompt]").count() == len(answers)
        for width in (1200, 970, 800, 320, 360):
            page.set_viewport_size({"width": width, "height": 700})
            assert page.evaluate(BROKEN_WORDS) == [], width
