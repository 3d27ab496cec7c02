"""What every part of a declaration shares."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator

from okazu.errors import did_you_mean


def lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


class Strict(BaseModel):
    model_config = ConfigDict(frozen=True)
    synonyms: ClassVar[Mapping[str, str]] = {}
    may_be_empty: ClassVar[Collection[str]] = ()

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        """Keys count in any case, and an empty value as none."""
        if not isinstance(values, dict):
            return values
        values = {key_spelling(key): value for key, value in values.items()}
        for synonym in values.keys() & cls.synonyms.keys():
            if cls.synonyms[synonym] in values:
                raise ValueError(
                    f"{synonym} is another name for {cls.synonyms[synonym]}. Keep one of the two."
                )
            values[cls.synonyms[synonym]] = values.pop(synonym)
        unknown = next((key for key in values if key not in cls.model_fields), None)
        if unknown is not None:
            raise ValueError(f"unknown key {unknown}. {did_you_mean(unknown, cls.model_fields)}")
        unset = ("", "~", "null", "Null", "NULL")
        return {
            key: value
            for key, value in values.items()
            if value not in unset or key in cls.may_be_empty
        }


def key_spelling(text: str) -> str:
    return text.strip().lower().replace("-", "_").replace(" ", "_")
