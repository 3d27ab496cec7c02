"""A prompt's images as our build of llama-server takes them. See `server/server-images.h`."""

import asyncio
import hashlib
import os
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import PIL.Image

from okazu.engines.contract import ServedAdapter
from okazu.engines.session import Session
from okazu.engines.tiles import cut, resized, tiles_of
from okazu.generation import RequestError
from okazu.images import Pictures, Tiling

ENCODER_FILE = "encoder.gguf"
"""In a model's entry it is the encoder, and beside an adapter's file, the LoRA on that."""


@contextmanager
def image_fields(
    session: Session, adapter: ServedAdapter | None, tokens: Sequence[int], shown: Pictures | None
) -> Iterator[Callable[[], Awaitable[dict[str, Any]]]]:
    """A request's fields, made on first use. The pixels wait in a file, as JSON takes far more."""
    fields: dict[str, Any] = {}

    async def made() -> dict[str, Any]:
        if shown and not fields:
            pixels = await resized(shown.tiling, shown.images)
            try:
                handle, name = tempfile.mkstemp(dir=session.wire.folder)
                stack.callback(Path(name).unlink, missing_ok=True)
                ids = await asyncio.to_thread(_write, handle, shown.tiling, pixels)
            except OSError as error:
                message = f"The temporary folder cannot take the images ({error.strerror})."
                raise RequestError(message, status=507) from None
            [token] = await session.encode(adapter, shown.tiling.token, opened=False)
            tiles = _placed(shown, ids, tokens, token)
            fields["images"] = {"pixels": name, "tiles": tiles} | lora_of(adapter)
        return fields

    with ExitStack() as stack:
        yield made


def lora_of(adapter: ServedAdapter | None) -> dict[str, Path]:
    if adapter and adapter.adapts_encoder:
        return {"lora": adapter.path.with_name(ENCODER_FILE)}
    return {}


def _write(handle: int, tiling: Tiling, images: Sequence[PIL.Image.Image]) -> list[str]:
    """It returns each tile's id."""
    ids = []
    with os.fdopen(handle, "wb") as file:
        for tile in (tile for image in images for tile in cut(tiling, image)):
            file.write(data := tile.tobytes())
            ids.append(f"{tile.width} {hashlib.sha256(data).hexdigest()}")
    return ids


def _placed(shown: Pictures, ids: list[str], tokens: Sequence[int], token: int) -> list[object]:
    tiles = [tile for image in shown.images for tile in tiles_of(shown.tiling, image)]
    placed, end = list[object](), 0
    for tile, id in zip(tiles, ids, strict=True):
        start = tokens.index(token, end)
        end, sides = start + tile.tokens, {"width": tile.width, "height": tile.height}
        placed.append(sides | {"id": id, "start": start, "count": tile.tokens})
    return placed
