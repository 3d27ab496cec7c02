"""A message's content as a list of parts, as OpenAI, Anthropic, Bedrock and Vertex write it."""

import json
from dataclasses import dataclass, field
from typing import Any

from okazu.errors import OkazuError
from okazu.images import Image, with_marks
from okazu.records.images import named_image

_TEXT_TYPES = {"text", "input_text", "output_text"}
_SILENT = {"cachepoint", "thoughtsignature", "redacted_thinking"}
_CALLS, _RESULTS = {"tool_use", "tooluse", "functioncall"}, {"tool_result", "toolresult"}
_IMAGES = {"image", "image_url", "input_image"}
_OTHER_TYPES = {
    *(*_IMAGES, "audio", "audio_url", "input_audio", "video"),
    *("video_url", "file", "input_file", "document", "refusal", "server_tool_use"),
}
_TYPES = _TEXT_TYPES | _OTHER_TYPES | {"tool_use", "tool_result", "thinking", "redacted_thinking"}
# Bedrock and Vertex give a part no type. The name of its one field says what it is.
_MEDIA = {"image", "video", "audio", "document", "inlinedata", "filedata", "executablecode"}
_WRAPPED = {"tooluse", "toolresult", "reasoningcontent", "functioncall", "functionresponse"}
_WRAPPED |= {"guardcontent", "citationscontent"}
_MEDIA |= {"searchresult", "tooladdition", "toolremoval"}
_BESIDE = {"thought", "thoughtsignature", "cachecontrol", "videometadata", "mediaresolution"}


@dataclass
class Content:
    shown: list[str | Image] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[tuple[object, "Content"]] = field(default_factory=list)
    """Each with the id of its call, if it gives one."""

    @property
    def joined(self) -> tuple[str, tuple[Image, ...]]:
        if all(isinstance(each, str) for each in self.shown):
            return "\n".join(map(str, self.shown)), ()
        return with_marks(self.shown)

    def text_alone(self, whose: str) -> str:
        text, images = self.joined
        if images:
            raise OkazuError(f"{whose} has an image outside a user's message. Move it there.")
        return text


def are_parts(value: object) -> bool:
    """Anything else, such as [{"text": "Oslo", "label": "city"}], is JSON to be learnt."""
    if not isinstance(value, list) or not value:
        return False
    return value == [{"text": None}] or all(map(_kind, value)) or any(map(_is_typed_text, value))


def read_parts(parts: list[Any], whose: str) -> Content:
    content = Content()
    for given in parts:
        kind, part = ("text", {"text": given}) if isinstance(given, str) else (_kind(given), given)
        part = _fields(part)
        inner = _fields(part.get(kind)) if kind in _WRAPPED else part
        id = inner.get("tooluseid", inner.get("id"))
        if kind in _TEXT_TYPES and part.get("thought"):
            content.thoughts.append(part["text"])
        elif kind in _TEXT_TYPES:
            content.shown.append(part["text"])
        elif kind in _IMAGES or str(_fields(part.get("inlinedata")).get("mimetype")).startswith(
            "image/"
        ):
            content.shown.append(named_image(part))
        elif kind == "thinking":
            content.thoughts.append(str(part.get("thinking", "")))
        elif kind == "reasoningcontent":
            content.thoughts.append(str(_fields(inner.get("reasoningtext")).get("text", "")))
        elif kind == "guardcontent" and "text" in _fields(inner.get("text")):
            content.shown.append(str(_fields(inner["text"])["text"]))
        elif kind == "citationscontent":
            content.shown += _result(inner.get("content", ""), whose).shown
        elif kind in _CALLS:
            arguments = inner.get("input", inner.get("args"))
            content.calls.append({"id": id, "name": inner.get("name"), "arguments": arguments})
        elif kind in _RESULTS:
            content.results.append((id, _result(inner.get("content", ""), whose)))
        elif kind == "functionresponse":
            content.results.append((id, Content([_as_json(inner.get("response", {}))])))
        elif not kind and isinstance(part.get("text"), str):
            raise OkazuError(
                f"{whose} has a part with unknown fields beside its text. Remove them, or write "
                "the JSON as a string if it is to be learnt."
            )
        elif kind not in _SILENT and (part or not isinstance(given, dict)):
            raise OkazuError(f"{whose} holds more than text and images. Remove its other parts.")
    return content


def _result(given: object, whose: str) -> Content:
    if not isinstance(given, list):
        return Content([given if isinstance(given, str) else _as_json(given)])
    parts = [_as_json(each["json"]) if "json" in _fields(each) else each for each in given]
    return read_parts(parts, whose)


def _kind(given: object) -> str:
    """Empty for what is no part."""
    part = _fields(given)
    if "type" in part:
        kind = str(part["type"])
        is_whole = kind not in _TEXT_TYPES or isinstance(part.get("text"), str)
        return kind if kind in _TYPES and is_whole else ""
    if len(names := part.keys() - _BESIDE or part.keys() & _SILENT) != 1:
        return ""
    [name] = names
    if name == "text":
        return name if isinstance(part[name], str) else ""
    is_wrapped = name in _MEDIA | _WRAPPED and isinstance(part[name], dict)
    return name if is_wrapped or name in _SILENT else ""


def _is_typed_text(given: object) -> bool:
    return "type" in _fields(given) and _kind(given) in _TEXT_TYPES


def _fields(given: object) -> dict[str, Any]:
    """Vertex takes both `functionCall` and `function_call`. A table gives absent fields a null."""
    pairs = given.items() if isinstance(given, dict) else ()
    return {str(name).replace("_", "").lower(): value for name, value in pairs if value is not None}


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
