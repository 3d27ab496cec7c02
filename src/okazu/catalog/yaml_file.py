"""Read one YAML file into a declaration, or say what is wrong with it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from okazu.catalog.fields import key_spelling
from okazu.errors import OkazuError

MAX_BYTES = 1_000_000
Declared = TypeVar("Declared", bound=BaseModel)


class _Loader(yaml.BaseLoader):
    """Leaves every value as text, so that a revision such as 0123456 does not become a number."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key_spelling(key.value) in seen:
                    line = key.start_mark.line + 1
                    raise OkazuError(f"line {line} sets {key.value} again. Keep one of the two.")
                seen.add(key_spelling(key.value))
        return super().construct_mapping(node, deep)


def read_declaration(path: Path, kind: type[Declared]) -> Declared:
    if path.stat().st_size > MAX_BYTES:
        raise OkazuError("it is over 1 MB, too large for a declaration. Move it to another folder.")
    return parse_declaration(path.read_bytes(), kind)


def with_keys(content: bytes, changes: Mapping[str, object]) -> str:
    """A declaration's text with these top-level keys set, or with None, removed."""
    reader = yaml.reader.Reader(content)  # It knows the encodings that YAML allows.
    text = content.decode(reader.encoding or "utf-8").lstrip("\ufeff").replace("\r\n", "\n")
    root = next(each for each in yaml.compose_all(text, _Loader) if each.value)

    def written(values: Mapping[str, object]) -> str:
        given = {key: value for key, value in values.items() if value is not None}
        return yaml.safe_dump(given, sort_keys=False, allow_unicode=True) if given else ""

    if getattr(root, "flow_style", True) or root.start_mark.column:
        old = next(filter(None, yaml.load_all(text, _Loader)))
        return written({key_spelling(key): value for key, value in old.items()} | dict(changes))
    lines, left = text.rstrip("\n").split("\n"), dict(changes)
    end = min(root.end_mark.line + bool(root.end_mark.column), len(lines))
    for key, _ in reversed(root.value):
        start, name = key.start_mark.line, key_spelling(key.value)
        while end - 1 > start and lines[end - 1][:1] in ("#", ""):  # They head the next key.
            end -= 1
        if name in left:
            lines[start:end] = written({name: left.pop(name)}).splitlines()
        end = start
    lines[end:end] = written(left).splitlines()
    return "\n".join(lines) + "\n"


def parse_declaration(content: bytes, kind: type[Declared]) -> Declared:
    try:
        documents = [each for each in yaml.load_all(content, _Loader) if each]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise OkazuError(
            f"line {line} is not valid YAML ({error.problem}). Write one `key: value` a line, "
            "indent with spaces, and start comments with #."
        ) from None
    except yaml.YAMLError:
        raise OkazuError("it is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise OkazuError("it is nested too deeply. Write one `key: value` a line.") from None
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise OkazuError(
            "it must hold one set of `key: value` lines, with a space after each colon, "
            "such as `source: HuggingFaceTB/SmolLM2-135M-Instruct`."
        )
    return validated(documents[0], kind)


def validated(values: dict[str, Any], kind: type[Declared]) -> Declared:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise OkazuError(_explained(error.errors()[0])) from None


def _explained(problem: ErrorDetails) -> str:
    key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    match problem["type"]:
        case "missing":
            return f"{key} is missing. Add a line `{problem['loc'][-1]}: ...`."
        case "value_error":
            return f"{key}: " * bool(key) + str(problem["ctx"]["error"])
        case "model_type":
            return f"{key} takes keys of its own. Put them on indented lines below it."
    given = (
        repr(problem["input"])[:60] if isinstance(problem["input"], str) else "a list or mapping"
    )
    return f"{key} is {given}, but {problem['msg'].removeprefix('Input ')}.".replace(
        "but should", "but it should"
    )
