"""Pictures for the tests, and chats that hold them."""

import io
import json
import random
import struct
import zlib
from pathlib import Path

import pytest
from PIL import Image, ImageDraw

from okazu.images import data_url
from tests.harness.kept import kept
from tests.harness.warm import with_torch


def picture(seed=0, size=(150, 90)):
    draw, image = random.Random(seed), Image.new("RGB", size, "white")
    for _ in range(12):
        x, y = (draw.randrange(side) for side in size)
        box = x, y, x + draw.randrange(size[0] // 2), y + draw.randrange(size[1] // 2)
        ImageDraw.Draw(image).ellipse(box, tuple(draw.randrange(256) for _ in range(3)))
    return image


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def part(data):
    return {"type": "image_url", "image_url": {"url": data_url(data)}}


def chat(*parts):
    """One message, of texts, bytes and files."""

    def spelt(each):
        if isinstance(each, str):
            return {"type": "text", "text": each}
        return part(each.read_bytes() if isinstance(each, Path) else each)

    return [{"role": "user", "content": list(map(spelt, parts))}]


def image_models(entries, kind):
    """The folder of torch_image_models.py."""
    sources = ["tests/harness/torch_image_models.py", "src/okazu/engines/installs/pins/tools.*"]
    return kept(
        f"{kind}-images",
        sources,
        lambda folder: with_torch("torch_image_models.py", entries["smollm2"], folder, kind),
    )


def peft_steps(model, cases):
    """For pairs of an adapter's folder and the texts and files of one message."""

    def spelt(each):
        is_text = isinstance(each, str)
        return {"type": "text", "text": each} if is_text else {"type": "image", "path": each}

    given = [[a, [{"role": "user", "content": list(map(spelt, parts))}]] for a, parts in cases]
    printed = with_torch("torch_image_reference.py", model, stdin=json.dumps(given, default=str))
    return json.loads(printed.splitlines()[-1])


def served_steps(server, model, parts):
    options = {"max_tokens": 4, "temperature": 0, "logprobs": True, "top_logprobs": 5}
    reply = server.post("/v1/chat/completions", model=model, messages=chat(*parts), **options)
    steps = reply.json()["choices"][0]["logprobs"]["content"]
    tops = [[each["logprob"] for each in step["top_logprobs"]] for step in steps]
    return {"prompt_tokens": reply.json()["usage"]["prompt_tokens"], "logprobs": tops}


def gap(one, other):
    """The largest, in nats."""
    if one["prompt_tokens"] != other["prompt_tokens"]:
        pytest.fail(f"{one['prompt_tokens']} prompt tokens against {other['prompt_tokens']}")
    steps = zip(one["logprobs"], other["logprobs"], strict=False)  # One may leave out the end.
    return max(abs(a - b) for pair in steps for a, b in zip(*pair, strict=True))


def broken_files():
    """For each name, the file's bytes and a pattern of the cause."""

    def claiming(width, height):
        png, header = saved(picture()), b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)
        return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]

    whole = {kind: saved(picture(), kind) for kind in ("PNG", "JPEG", "WEBP")}
    return {
        **{f"half-{kind}": (data[: len(data) // 2], "cut short") for kind, data in whole.items()},
        "noise": (random.Random(0).randbytes(5000), "is no PNG"),
        "gif": (saved(picture(), "GIF"), "is no PNG"),
        "large": (claiming(9000, 9000), "over 64 megapixels"),
        "vast": (claiming(10**6, 10**6), "over 64 megapixels"),
        "thin": (claiming(1, 60000), "200 times as long"),
    }
