"""The tools of a Responses request, as the flat list of functions that a chat template takes."""

from collections.abc import Iterable, Iterator
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationInfo

from okazu.api.bodies import Fields
from okazu.api.chats import FEW_ENOUGH, MAX_TOOLS
from okazu.api.ignored import ignore
from okazu.engines.schemas.limits import Schema
from okazu.generation import Tool

_Name = Annotated[str, Field(min_length=1, max_length=256)]
_OURS = ("function", "namespace")
# The client runs these, and waits for calls in a form that okazu does not write.
_CLIENTS = ("custom", "apply_patch", "computer", "computer_use_preview", "local_shell", "shell")


def flat_name(namespace: str | None, name: str) -> str:
    """What the model calls it. vLLM spells it in the same way."""
    return f"{namespace}__{name}" if namespace else name


def _without_hosted(tools: object, info: ValidationInfo) -> object:
    """Any other type is a tool that OpenAI's servers would run, such as web_search."""
    if not isinstance(tools, list):
        return tools
    kept = []
    for tool in tools:
        kind = tool.get("type") if isinstance(tool, dict) else None
        if kind in _CLIENTS:
            raise ValueError(f"the tool {kind} is not supported. Declare it as a function")
        if isinstance(kind, str) and kind not in _OURS:
            ignore(kind, _OURS, info)
        else:
            kept.append(tool)
    return kept


class _Function(Fields):
    unsupported: ClassVar = {"function": None, "input_schema": None}

    type: Literal["function"]
    name: _Name
    description: str = ""
    parameters: Schema = Field({"type": "object", "properties": {}})
    strict: bool = False


class _Namespace(Fields):
    type: Literal["namespace"]
    name: _Name
    description: str = ""
    tools: Annotated[list[_Function], BeforeValidator(_without_hosted)] = Field(
        max_length=MAX_TOOLS, fail_fast=True
    )


Tools = Annotated[
    list[Annotated[_Function | _Namespace, Field(discriminator="type")]],
    Field(max_length=MAX_TOOLS, fail_fast=True),
    BeforeValidator(_without_hosted),
    FEW_ENOUGH,
]


def functions(tools: Iterable[_Function | _Namespace]) -> Iterator[tuple[str | None, str, Tool]]:
    """Each with its namespace and its own name. A namespace's first has its description too."""
    for tool in tools:
        if isinstance(tool, _Function):
            yield None, tool.name, Tool(tool.name, tool.description, tool.parameters, tool.strict)
            continue
        for index, inner in enumerate(tool.tools):
            about = tool.description if index == 0 else ""
            text = "\n\n".join(filter(None, (about, inner.description)))
            name = flat_name(tool.name, inner.name)
            yield tool.name, inner.name, Tool(name, text, inner.parameters, inner.strict)
