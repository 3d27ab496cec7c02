"""A model's own tokenizer, which reads a control token in a user's text as plain text.

Such a token gets an escape after its first character, so that it is not found. The tokenizer drops
the escape before it reads the text between tokens: see `prepare/jobs/vocabulary.py`.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import Any, Self, TypeVar

from tokenizers import AddedToken, Tokenizer

from okazu.generation import Chat, Message
from okazu.store.manifest import Ends

CONFIG, TOKENIZER = "tokenizer_config.json", "tokenizer.json"
ESCAPE, CUT = "\ufdd0", "\ufdd1"
"""Unicode keeps these for a program's own use. A token that would be found even once the first is
dropped takes the second, at which the text is cut."""
ESCAPES = re.compile(f"[{ESCAPE}{CUT}]")
_WITH_BARS = re.compile(r"<[|\uff5c].*|.*[|\uff5c]>")
# These open no turn, and clients that write tool calls themselves send them on purpose.
_MARKER = re.compile(r"(?!</?(think|tool|function|param|arg))[<[].+[]>]")
_GGUF_NAMES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Vocabulary:
    config: Mapping[str, Any] = field(default_factory=dict)
    """As transformers spells it."""
    tokenizer: Tokenizer | None = None
    """Without one, the engine's is the model's own: it has a GGUF source, or code for that."""

    @classmethod
    def of_entry(cls, folder: Path) -> Self:
        file, config = folder / TOKENIZER, json.loads((folder / CONFIG).read_bytes())
        return cls(config, Tokenizer.from_file(str(file)) if file.exists() else None)

    @classmethod
    def of_weights(cls, weights: Path) -> Self:
        """From a GGUF file or a transformers folder, for the engine's own tokenizer."""
        if weights.is_file():
            return cls(_gguf_config(weights))
        files = weights / CONFIG, weights / TOKENIZER
        config, own = [json.loads(file.read_bytes() if file.exists() else "{}") for file in files]
        added = {each["id"]: each for each in own.get("added_tokens", ())}
        return cls({"added_tokens_decoder": added} | config)

    @property
    def variables(self) -> dict[str, str]:
        """Those of a chat template, such as `bos_token`."""
        named = {key: value for key, value in self.config.items() if key.endswith("_token")}
        named = {key: v.get("content") if isinstance(v, dict) else v for key, v in named.items()}
        return {key: value for key, value in named.items() if isinstance(value, str)}

    def plain(self, value: Value, template: str | None) -> Value:
        """With each control token escaped, in a text or anywhere in a JSON value."""
        found, controls = _controls(self, template or "")

        def escaped(match: re.Match[str]) -> str:
            return match[0] + (CUT if controls[match[1]].get("normalized") else ESCAPE)

        def walked(part: Any) -> Any:
            if isinstance(part, str):
                return found.sub(escaped, ESCAPES.sub("", part))
            if isinstance(part, dict):
                return {walked(key): walked(item) for key, item in part.items()}
            return list(map(walked, part)) if isinstance(part, list | tuple) else part

        return walked(value)  # type: ignore[no-any-return]

    def plain_chat(self, chat: Chat, template: str | None) -> Chat:
        """Only a system message may hold control tokens."""

        def message(given: Message) -> Message:
            calls = []
            for call in given.tool_calls:
                id, name, values = self.plain(
                    [call.id, call.name, json.loads(call.arguments)], template
                )
                calls.append(
                    replace(
                        call, id=id, name=name, arguments=json.dumps(values, ensure_ascii=False)
                    )
                )
            texts = {
                key: getattr(given, key) for key in ("content", "name", "tool_call_id", "reasoning")
            }
            return replace(given, tool_calls=tuple(calls), **self.plain(texts, template))

        parts: list[dict[str, Any]] = [
            {"name": t.name, "description": t.description, "parameters": t.parameters}
            for t in chat.tools
        ]
        tools = zip(chat.tools, self.plain(parts, template), strict=True)
        return replace(
            chat,
            messages=tuple(m if m.role == "system" else message(m) for m in chat.messages),
            tools=tuple(replace(tool, **changes) for tool, changes in tools),
            template_variables=self.plain(chat.template_variables, template),
        )

    def parts(self, text: str) -> list[str | int]:
        """The ids of its special tokens, and the texts between them, which hold none."""
        added = self.config.get("added_tokens_decoder", {}).items()
        ids = {token["content"]: int(id) for id, token in added if token["special"]}
        pieces = re.split(f"({_any_of(ids)})", text)
        parts: list[str | int] = []
        for index, piece in enumerate(pieces):
            parts += (
                [ids[piece]] if index % 2 else filter(None, piece.replace(ESCAPE, "").split(CUT))
            )
        return parts


@lru_cache(maxsize=32)
def with_tokens(base: Vocabulary, ends: Ends) -> Vocabulary:
    """That of an adapter which adds tokens."""
    assert base.tokenizer
    own, given = Tokenizer.from_str(base.tokenizer.to_str()), [dict(t) for t in ends.tokens]
    own.add_tokens([AddedToken(**token) for token in given])
    added = {str(own.token_to_id(token["content"])): token for token in given}
    added |= base.config["added_tokens_decoder"]
    return Vocabulary({**base.config, **dict(ends.roles), "added_tokens_decoder": added}, own)


@lru_cache(maxsize=64)
def _controls(vocabulary: Vocabulary, template: str) -> tuple[re.Pattern[str], dict[str, Any]]:
    """A pattern for the first character of each, and the tokens by their text."""
    controls = {
        text: token
        for token in vocabulary.config.get("added_tokens_decoder", {}).values()
        if len(text := token["content"]) > 1
        and (
            token["special"]
            or _WITH_BARS.fullmatch(text)
            or (_MARKER.fullmatch(text) and text in template)
        )
    }
    return re.compile(f"(?=({_any_of(controls)})).", re.DOTALL), controls


def _any_of(words: Iterable[str]) -> str:
    """A pattern for the longest that fits. As a tree, it takes no longer for thousands of them."""
    branches = [
        re.escape(first) + _any_of(word[1:] for word in group) if first else ""
        for first, group in groupby(sorted(words, reverse=True), lambda word: word[:1])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches or ['(?!)'])})"


def _gguf_config(file: Path) -> dict[str, Any]:
    import gguf

    reader = gguf.GGUFReader(file)

    def value(key: str) -> Any:
        return found.contents() if (found := reader.get_field(f"tokenizer.ggml.{key}")) else None

    tokens, kinds = value("tokens"), gguf.TokenType
    ids = {f"{name}_token": value(f"{key}_token_id") for name, key in _GGUF_NAMES.items()}
    # llama.cpp finds a user-defined token in any text.
    added = {
        id: {
            "content": tokens[id],
            "special": kind == kinds.CONTROL,
            "normalized": kind != kinds.CONTROL,
        }
        for id, kind in enumerate(value("token_type") or ())
        if kind in (kinds.CONTROL, kinds.USER_DEFINED) and tokens[id]
    }
    named = {name: tokens[id] for name, id in ids.items() if id is not None and id < len(tokens)}
    return named | {"added_tokens_decoder": added}
