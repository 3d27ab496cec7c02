"""A message's content with images, in each dialect's spelling."""

from typing import Annotated, Any, NamedTuple

from pydantic import PlainValidator, ValidationInfo

from okazu.api.ignored import Validation, ignore
from okazu.images import MOST_IMAGES, Image, with_marks
from okazu.pixels import BadImage

_IMAGE_TYPES = ("image_url", "input_image", "image")


class Content(NamedTuple):
    text: str = ""
    images: tuple[Image, ...] = ()


def inline_image(given: object, info: ValidationInfo) -> Image:
    if isinstance(validation := info.context, Validation):
        validation.images += 1
        if validation.images > MOST_IMAGES:
            raise ValueError(f"the request has over {MOST_IMAGES} images. Send fewer")
    try:
        return Image.of_text(given if isinstance(given, str) else "")
    except BadImage as error:
        raise ValueError(f"the image {error}") from None


def _image_in(part: dict[str, Any], info: ValidationInfo) -> Image:
    inner = part.get("image_url", part.get("source"))
    fields = part | inner if isinstance(inner, dict) else part | {"url": inner}
    if fields.get("detail") not in (None, "auto"):
        ignore("detail", (), info)
    return inline_image(fields.get("url") or fields.get("data"), info)


def _source(given: object, info: ValidationInfo) -> Image:
    return _image_in({"source": given}, info)


def text_in(part: object, info: ValidationInfo) -> str | None:
    if not isinstance(part, dict) or not isinstance(text := part.get("text"), str):
        return None
    for name in part.keys() - {"type", "text"}:
        if part[name]:
            ignore(name, (), info)
    return text


def _content(given: object, info: ValidationInfo) -> Content:
    if isinstance(given, str):
        return Content(given)
    if not isinstance(given, list):
        raise ValueError("give a text, or a list of parts")
    parts: list[str | Image] = []
    for part in given:
        if isinstance(part, dict) and part.get("type") in _IMAGE_TYPES:
            parts.append(_image_in(part, info))
        elif (text := text_in(part, info)) is not None:
            parts.append(text)
        else:
            raise ValueError("only text and images are supported. Leave out audio and files")
    return Content(*with_marks(parts))


def check_role(role: str, has_images: bool) -> None:
    if has_images and role not in ("user", "tool"):
        raise ValueError("only a user's message or a tool's result can hold an image. Move it")


Mixed = Annotated[
    Content, PlainValidator(_content, json_schema_input_type=str | list[dict[str, Any]])
]
"""A text, or a list of parts that are texts and images."""
InlineImage = Annotated[Image, PlainValidator(inline_image, json_schema_input_type=str)]
ImageSource = Annotated[Image, PlainValidator(_source, json_schema_input_type=dict[str, Any])]
