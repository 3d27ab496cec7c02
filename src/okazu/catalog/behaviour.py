"""What a model or an adapter does around the engine: defaults, prompts, and output filters."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import regex
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from okazu.catalog.fields import Strict, key_spelling, lowered
from okazu.errors import OkazuError
from okazu.generation import Effort, Message

PLACEHOLDER = re.compile(
    r"\{\{? *\.?(?:(?P<prompt>prompt|instruction|input)|system(?:_prompt|_message)?) *\}\}?",
    re.IGNORECASE,
)
NONE, CHAT, ON, OFF = "none", "chat", "on", "off"
MOST_LABELS, LONGEST_LABEL = 1000, 200
_ACTIONS = ("trim", "cut", "redact", "block", "function")
_SPECIAL_TOKEN = re.compile(r"(?<!\\)(<\|[^|<>]+\|>|\[/?(INST|SYS|TOOL_CALLS)\])")


def _line_ends(text: str) -> str:
    """Outside double quotes, YAML leaves \\n as two characters."""
    return text if "\n" in text else text.replace("\\n", "\n")


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _keyword(text: str) -> str:
    return text.strip().lower() if text.strip().lower() in (NONE, CHAT) else text


def _template(text: str) -> str:
    places = sorted(
        {each["prompt"].lower() for each in PLACEHOLDER.finditer(text) if each["prompt"]}
    )
    if len(places) > 1:
        raise ValueError(f"a request has one prompt, not {' and '.join(places)}. Keep one place.")
    if text not in (NONE, CHAT) and not places:
        raise ValueError("it has no place for the prompt. Write {prompt} where that goes.")
    return _line_ends(text)


_Stop = Annotated[str, Field(min_length=1, max_length=1000), AfterValidator(_line_ends)]
_Text = Annotated[str, AfterValidator(_keyword)]


def _effort_spelling(value: object) -> object:
    return "none" if lowered(value) in ("off", "false", "no") else lowered(value)


def _switch(text: str) -> str:
    if text.strip().lower() in (OFF, NONE, "false", "no", "0", "disable", "disabled"):
        return OFF
    return ON if text.strip().lower() in (ON, "true", "yes", "1", "enable", "enabled") else text


class Generation(Strict):
    """For what a request leaves out."""

    synonyms: ClassVar = {"max_new_tokens": "max_tokens", "max_completion_tokens": "max_tokens"}

    max_tokens: int | None = Field(None, ge=1, lt=2**31)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=0, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    seed: int | None = Field(None, ge=0, lt=2**62)
    stop: Annotated[tuple[_Stop, ...] | None, BeforeValidator(_listed)] = Field(None, max_length=32)
    reasoning_effort: Annotated[Effort, BeforeValidator(_effort_spelling)] | None = None


class Filter(Strict):
    synonyms: ClassVar = {"with": "replacement", "replace": "replacement"}
    may_be_empty: ClassVar = ("replacement",)

    trim: bool | None = None
    cut: str | None = None
    redact: str | None = None
    block: str | None = None
    function: str | None = None
    replacement: str | None = None
    literal: bool | None = None
    by: Annotated[Literal["answer", "line"], BeforeValidator(lowered)] | None = None

    @property
    def pattern(self) -> str | None:
        text = self.cut or self.redact or self.block
        return regex.escape(text) if text and self.literal else text

    @model_validator(mode="after")
    def _one_action(self) -> Self:
        if sum(getattr(self, action) is not None for action in _ACTIONS) != 1:
            raise ValueError(f"give each filter one of {', '.join(_ACTIONS)}, after its own `-`.")
        for key, fits in (
            ("replacement", self.redact),
            ("literal", self.pattern),
            ("by", self.function),
        ):
            if getattr(self, key) is not None and not fits:
                raise ValueError(f"{key} does not apply to this filter. Remove it.")
        if self.function and not re.fullmatch(r".+:\w+", self.function):
            raise ValueError("name a function as FILE.py:NAME.")
        if self.pattern:
            _check_pattern(self.pattern)
        return self


def _check_pattern(pattern: str) -> None:
    fix = "Correct it, or add `literal: true` to take it as plain text."
    if token := _SPECIAL_TOKEN.search(pattern):
        raise ValueError(f"as a regular expression, {token[0]} matches single letters. {fix}")
    if "\b" in pattern:
        raise ValueError("in double quotes, YAML reads \\b as a backspace. Use single quotes.")
    try:
        compiled = regex.compile(pattern)
    except (regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{pattern} is not a regular expression ({error}). {fix}") from None
    if compiled.fullmatch(""):
        raise ValueError(f"{pattern} also matches empty text. {fix}")


def _filters(value: Any) -> Any:
    """A list, or the short forms `output: trim` and `output: {trim: true, cut: X}`."""
    if isinstance(value, dict) and all(key_spelling(key) in _ACTIONS for key in value):
        value = [{key: item} for key, each in value.items() for item in _items(each)]
    return [{"trim": True} if lowered(each) == "trim" else each for each in _items(value)]


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _label_list(value: object) -> object:
    """Accept one line with commas, or a line for each. `none` is no labels at all."""
    if not isinstance(value, str):
        return value
    parts = value.split("\n" if "\n" in value.strip() else ",")
    return [] if _switch(value) == OFF else [part for part in parts if part.strip()]


def _labels(given: tuple[str, ...]) -> tuple[str, ...]:
    labels = tuple(label.strip() for label in given)
    if len(labels) == 1 or len(labels) > MOST_LABELS:
        raise ValueError(f"give from 2 to {MOST_LABELS} of them, as in `labels: [yes, no]`.")
    if not all(0 < len(label) <= LONGEST_LABEL for label in labels):
        raise ValueError(f"one is empty, or over {LONGEST_LABEL} characters. Correct it.")
    if twice := [label for label, count in Counter(labels).items() if count > 1]:
        raise ValueError(f"{twice[0]} is there twice. Keep one.")
    return labels


def _schema_file(value: object) -> object:
    if not isinstance(value, str):
        raise ValueError("it names a file. Save the schema as JSON, and give that file's path.")
    return NONE if _switch(value) == OFF else value


class DeclaredBehaviour(Strict):
    generation: Generation = Generation()
    system_prompt: _Text | None = None
    prompt_template: Annotated[_Text, AfterValidator(_template)] | None = None
    output: Annotated[tuple[Filter, ...], BeforeValidator(_filters)] = ()
    reasoning: Annotated[Literal["apart", "inline"], BeforeValidator(lowered)] | None = None
    drafts: Annotated[str, AfterValidator(_switch)] | None = None
    """On, off, or for an adapter, the file of records to draft from. A Behaviour keeps only off."""
    labels: (
        Annotated[tuple[str, ...], BeforeValidator(_label_list), AfterValidator(_labels)] | None
    ) = None
    json_schema: Annotated[str, BeforeValidator(_schema_file)] | None = None
    """A file, or none. A Behaviour keeps only none."""

    @model_validator(mode="after")
    def _one_kind_of_answer(self) -> Self:
        if self.labels and self.json_schema not in (None, NONE):
            raise ValueError("it has both labels and a json_schema. Keep one of the two.")
        return self


_Phrases = dict[Annotated[str, Field(max_length=4000)], Annotated[int, Field(gt=0, lt=2**31)]]


class Behaviour(DeclaredBehaviour):
    phrases: _Phrases = Field(default_factory=dict, max_length=64, exclude_if=lambda it: not it)
    """Those common to many of a version's answers, with how often each comes."""
    code: dict[str, str] = Field(default_factory=dict)
    """The text of each `function`'s file, so that a Bento needs no other file."""
    answer_schema: str | None = None
    """The text of `json_schema`."""

    @classmethod
    def of(cls, declared: DeclaredBehaviour, folders: tuple[Path, ...]) -> "Behaviour":
        values = {key: getattr(declared, key) for key in DeclaredBehaviour.model_fields}
        values["drafts"] = OFF if declared.drafts == OFF else None
        if declared.json_schema not in (None, NONE):
            values["json_schema"] = None
            values["answer_schema"] = _schema(declared.json_schema or "", folders)
        code = {f.function: _code(f.function, folders) for f in declared.output if f.function}
        return cls(**values, code=code)

    def over(self, base: "Behaviour") -> "Behaviour":
        """What this leaves out comes from `base`, whose filters run after this one's."""
        given = self.generation.model_dump(exclude_none=True)
        if clash := next((k for k, v in self.code.items() if base.code.get(k, v) != v), None):
            raise OkazuError(
                f"its model uses a different file that is also named {clash}. Rename one."
            )
        says_what = self.labels is not None or self.json_schema or self.answer_schema
        answers = self if says_what else base
        return Behaviour.model_construct(
            labels=answers.labels,
            json_schema=answers.json_schema,
            answer_schema=answers.answer_schema,
            generation=base.generation.model_copy(update=given),
            system_prompt=self.system_prompt or base.system_prompt,
            prompt_template=self.prompt_template or base.prompt_template,
            output=(*(each for each in self.output if each not in base.output), *base.output),
            reasoning=self.reasoning or base.reasoning,
            drafts=self.drafts or base.drafts,
            phrases=self.phrases or base.phrases,
            code=base.code | self.code,
        )

    @property
    def system(self) -> str | None:
        return None if self.system_prompt == NONE else self.system_prompt

    @property
    def template(self) -> str | None:
        return None if self.prompt_template in (NONE, CHAT) else self.prompt_template

    @property
    def hides(self) -> bool:
        """Whether its filters may keep more than blanks from the client."""
        return any(each.trim is None for each in self.output)

    @property
    def withholds(self) -> bool:
        """Whether its filters may be there to keep something secret."""
        return any(each.redact or each.block or each.function for each in self.output)

    @property
    def has_place_for_system(self) -> bool:
        return any(not each["prompt"] for each in PLACEHOLDER.finditer(self.template or ""))

    def as_one_text(self, messages: Sequence[Message], plain: Callable[[str], str] = str) -> str:
        """In the template. A system prompt goes only where that has a place for it."""
        system = next((each.content for each in messages if each.role == "system"), None)
        prompt = "\n\n".join(each.content for each in messages if each.role != "system")
        return self.filled(plain(prompt), system)

    def filled(self, prompt: str, system: str | None = None) -> str:
        """The prompt in its template. Braces in either stay as they are."""
        system = system or self.system or ""
        return PLACEHOLDER.sub(
            lambda m: prompt if m["prompt"] else system, self.template or "{prompt}"
        )


def file_among(name: str, folders: tuple[Path, ...]) -> Path:
    paths = [folder / Path(name.replace("\\", "/")).expanduser() for folder in folders]
    return next(filter(Path.is_file, paths), paths[0])


def _schema(name: str, folders: tuple[Path, ...]) -> str:
    """It may be wrapped as OpenAI's `response_format` wraps it."""
    try:
        schema = json.loads(file_among(name.strip(), folders).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise OkazuError(
            f"cannot read the json_schema {name[:100]} ({error}). Give the path of a JSON file."
        ) from None
    for key in ("json_schema", "schema"):
        schema = schema.get(key, schema) if isinstance(schema, dict) else schema
    if not isinstance(schema, dict):
        raise OkazuError(f'{name} holds no JSON Schema. Write one, such as {{"type": "object"}}.')
    return json.dumps(schema)


def _code(function: str, folders: tuple[Path, ...]) -> str:
    path = file_among(function.rpartition(":")[0].removesuffix(".py") + ".py", folders)
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise OkazuError(
            f"cannot read the filter {function} ({error}). Put its file beside the declaration."
        ) from None
