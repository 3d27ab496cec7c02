"""A prompt's images as vLLM takes them.

Beside an image, it ignores the tokens that it is given. So it gets our text, through a template
that only repeats that, and each image at the size at which its processor leaves it as it is.
"""

import asyncio
import io
import json
import re
from typing import Any

import PIL.Image

from okazu.engines.contract import ServedModel
from okazu.engines.tiles import resized
from okazu.engines.vocabulary import CUT, ESCAPE
from okazu.generation import RequestError
from okazu.images import MOST_IMAGES, Image, Pictures
from okazu.store.digests import digest_of

WITH_ENCODER_LORA = (
    "Idefics3ForConditionalGeneration",
    "Qwen3VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration",
)  # fmt: skip
_SWITCHES = ("enable_thinking", "thinking")


def adapts_encoder(model: ServedModel) -> bool:
    return bool(model.encoder) and model.facts.architecture in WITH_ENCODER_LORA


def image_args(model: ServedModel) -> list[str]:
    if not model.encoder:
        return ["--language-model-only"]  # So the encoder takes no memory.
    return [
        *("--limit-mm-per-prompt", json.dumps({"image": MOST_IMAGES, "video": 0})),
        *("--mm-processor-cache-gb", "0"),
        *("--trust-request-chat-template", "--trust-request-mm-kwargs"),
    ]


async def image_fields(model: ServedModel, shown: Pictures, owner: object) -> dict[str, Any]:
    """Of a chat request. vLLM keeps what it has encoded by an id, which only `owner` can name."""
    assert model.encoder
    if found := re.search(f"(.)[{ESCAPE}{CUT}](\\S{{0,30}})", shown.text):
        raise RequestError(
            f"Beside an image, vLLM cannot read the control token in {found[1]}{found[2]} as plain "
            "text. Take it out, or use the engine llamacpp.",
            param="messages",
        )
    tiling, pixels = shown.tiling, await resized(shown.tiling, shown.images)
    parts = [await asyncio.to_thread(_part, each, [owner, tiling.most]) for each in pixels]
    fields: dict[str, Any] = {"messages": [{"role": "user", "content": parts}]}
    fields |= {"chat_template": "{{ okazu_prompt }}", "continue_final_message": False}
    if tiling.layout == "tiles":
        size = {"longest_edge": max(pixels[0].size)}
        fields["mm_processor_kwargs"] = {"size": size, "do_image_splitting": True}
    elif tiling != model.encoder.tiling:
        fields["mm_processor_kwargs"] = {"size": tiling.processor_size}
    return fields


def with_text(body: dict[str, Any], text: str) -> dict[str, Any]:
    """Of the caller's variables, it keeps those by which vLLM reads the answer."""
    given = body.get("chat_template_kwargs") or {}
    kept = {name: given[name] for name in _SWITCHES if name in given}
    return body | {"chat_template_kwargs": kept | {"okazu_prompt": text}}


def _part(pixels: PIL.Image.Image, owner: object) -> dict[str, object]:
    pixels.info.clear()  # Or it would be turned by its EXIF again.
    pixels.save(file := io.BytesIO(), "PNG", compress_level=1)
    image = Image(file.getvalue(), *pixels.size)
    id = digest_of([owner, image.digest])
    return {"type": "image_url", "image_url": {"url": image.url}, "uuid": id}
