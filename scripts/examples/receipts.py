"""Draw small made-up receipts, with what they say: `python receipts.py FOLDER`.

It writes train.jsonl, test.jsonl and the images that they name.
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

PROMPT = "Read this receipt."
_PLACES = ["Harbour", "Corner", "Maple", "Station", "River", "Garden", "Market", "Hill", "Old Town"]
_TRADES = ["Bakery", "Books", "Cafe", "Deli", "Hardware", "Grocer", "Pharmacy", "Florist"]
_GOODS = ["Bread", "Coffee", "Tape", "Soap", "Apples", "Paper", "Candles", "Tea", "Rice", "Twine"]


def receipt(draw: random.Random) -> tuple[Image.Image, dict[str, str]]:
    prices = {
        name: draw.randint(80, 2400) / 100 for name in draw.sample(_GOODS, draw.randint(1, 3))
    }
    fields = {
        "shop": f"{draw.choice(_PLACES)} {draw.choice(_TRADES)}",
        "date": f"{draw.randint(2019, 2026)}-{draw.randint(1, 12):02}-{draw.randint(1, 28):02}",
        "total": f"{sum(prices.values()):.2f}",
    }
    paper = Image.new("RGB", (340, 400), tuple(draw.randint(235, 255) for _ in range(3)))
    pen, font = ImageDraw.Draw(paper), ImageFont.load_default(draw.randint(24, 28))
    left, top = draw.randint(15, 30), draw.randint(15, 40)
    lines = [(fields["shop"], ""), (fields["date"], ""), ("", "")]
    lines += [*((name, f"{price:.2f}") for name, price in prices.items()), ("", "")]
    for index, (name, amount) in enumerate([*lines, ("TOTAL", fields["total"])]):
        pen.text((left, top + 42 * index), name, "black", font)
        pen.text((340 - left, top + 42 * index), amount, "black", font, anchor="ra")
    return paper.rotate(draw.uniform(-2, 2), Image.Resampling.BICUBIC, fillcolor="white"), fields


def write(folder: Path, counts: dict[str, int]) -> None:
    draw = random.Random(0)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for part, count in counts.items():
        with (folder / f"{part}.jsonl").open("w") as records:
            for number in range(count):
                paper, fields = receipt(draw)
                paper.save(folder / (name := f"images/{part}-{number}.jpg"), quality=85)
                record = {"image": name, "prompt": PROMPT, "completion": json.dumps(fields)}
                print(json.dumps(record), file=records)


if __name__ == "__main__":
    write(Path(sys.argv[1]), {"train": 80, "test": 20})
