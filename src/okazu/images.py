"""An image in a message, and how a model's processor resizes and cuts one."""

import base64
import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict

from okazu.pixels import BadImage, size_of

MOST_IMAGES, MOST_IMAGE_BYTES = 100, 64 * 2**20
IMAGE_MARK = "\ufdd3"
"""It stands for an image in a message's text. Unicode keeps it for a program's own use."""
_KINDS = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"RIFF": "webp"}
_INLINE = ("data:", "iVBOR", "/9j/", "UklGR")
_TOO_LONG = f"is over {MOST_IMAGE_BYTES // 2**20} MB. Make it smaller"


@dataclass(frozen=True, slots=True)
class Image:
    """Its header has been checked. A file is read only when its pixels are needed."""

    source: bytes | Path = field(repr=False)
    width: int
    height: int

    @classmethod
    def of(cls, source: bytes | Path) -> Self:
        if isinstance(source, Path) and not source.is_file():
            raise BadImage("does not exist. Check its path")
        if (len(source) if isinstance(source, bytes) else source.stat().st_size) > MOST_IMAGE_BYTES:
            raise BadImage(_TOO_LONG)
        return cls(source, *size_of(source))

    @classmethod
    def of_text(cls, text: str) -> Self:
        """From a data URL, or from base64 alone."""
        text = text.strip()
        if text[:5].lower() == "data:":
            text = text.partition(",")[2]
        elif len(text) < 4096 and not is_inline(text):
            raise BadImage(
                "is not given as data, and okazu fetches no URL and opens no path for a caller. "
                "Send the file's bytes, as in data:image/png;base64,iVBOR"
            )
        try:
            data = base64.b64decode(f"{text}==", altchars=b"-_")
        except ValueError:
            raise BadImage("is not whole base64. Encode the file again") from None
        return cls.of(data)

    @property
    def data(self) -> bytes:
        return self.source if isinstance(self.source, bytes) else self.source.read_bytes()

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()

    @property
    def url(self) -> str:
        return data_url(self.data) or ""


def data_url(data: bytes) -> str | None:
    """None for bytes that are no image."""
    kind = next((kind for start, kind in _KINDS.items() if data.startswith(start)), None)
    return kind and f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def is_inline(text: str) -> bool:
    return text.startswith(_INLINE)


def with_marks(parts: Iterable[str | Image]) -> tuple[str, tuple[Image, ...]]:
    """A message's text and its images. Only two texts have a line end between them."""
    given, pieces = list(parts), list[str]()
    images = tuple(part for part in given if isinstance(part, Image))
    for before, part in zip([None, *given], given, strict=False):
        if isinstance(part, Image):
            pieces.append(IMAGE_MARK)
        else:
            pieces += "\n" * isinstance(before, str), part.replace(IMAGE_MARK, "")
    return "".join(pieces), images


class Tiling(BaseModel):
    """What a processor does with an image. `engines/tiles.py` follows it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    layout: Literal["tiles", "square", "grid", "rows"]
    """As in SmolVLM, Gemma 3, Qwen3-VL and Mistral 3."""
    resample: int
    """Pillow's filter."""
    unit: int
    """The side of a tile or of the square. In a grid or in rows, that of one token's pixels."""
    tokens: int = 1
    """For one unit."""
    most: int
    """The longest side, or for a grid, the area."""
    least: int = 0
    splits: bool = True
    placeholder: str
    """What a chat template writes for an image, and the processor replaces."""
    token: str
    """Each of these stands for one of the encoder's outputs."""
    marks: tuple[str, ...]
    """The other tokens that go with them."""

    def within(self, side: int | None) -> Self:
        """For `image_size`. A square has only its one size."""
        if side is None or self.layout == "square":
            return self
        side = math.ceil(side / self.unit) * self.unit
        most = side * side if self.layout == "grid" else side
        return self.model_copy(update={"most": most, "least": min(self.least, most)})

    @property
    def processor_size(self) -> dict[str, int] | None:
        """As transformers spells it."""
        least = {"shortest_edge": self.least} if self.layout == "grid" else {}
        return None if self.layout == "square" else least | {"longest_edge": self.most}


@dataclass(frozen=True, slots=True)
class Pictures:
    """The images of one prompt."""

    images: tuple[Image, ...]
    tiling: Tiling
    text: str
    """The prompt as its template wrote it, with a placeholder for each."""
    length: int
    """The prompt's tokens, with those of the images."""
