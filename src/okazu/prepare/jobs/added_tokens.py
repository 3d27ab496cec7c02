"""How the tokenizer that was saved with an adapter differs from its base's."""

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from .checkpoints import chat_template, read_json
from .loading import load_tokenizer
from .lora_config import Reach

_FLAGS = ("normalized", "single_word", "lstrip", "rstrip")
_LONGEST_BYTES = 1000


def read_tokenizer(folder: Path, base: str, trusted: bool, reach: Reach) -> dict[str, Any] | None:
    """The `tokens` and `roles` of the adapter's Ends, if it adds any token but one for padding."""
    config = read_json(folder / "tokenizer_config.json")
    listed = read_json(folder / "tokenizer.json").get("added_tokens", [])
    listed += config.get("added_tokens_decoder", {}).values()
    added = {each["content"] for each in listed} | read_json(folder / "added_tokens.json").keys()
    if not added and not config:
        return None
    gguf = Path(base, "model.gguf")
    tokenizer = load_tokenizer(str(gguf.resolve()) if gguf.exists() else base, trusted)
    pad, end = (config.get(f"{role}_token") for role in ("pad", "eos"))
    pad, end = (token["content"] if isinstance(token, dict) else token for token in (pad, end))
    vocabulary, found = tokenizer.get_vocab(), None
    if new := sorted(added - vocabulary.keys() - {pad}):
        own = None if gguf.exists() else _own_tokenizer(folder, trusted)
        if not own or not (found := _added(own, tokenizer, chat_template(folder) or "")):
            reach.merge_only = f"its tokenizer is not its base's with more tokens, such as {new[0]}"
            return None
        vocabulary = own.get_vocab()
    ends = read_json(Path(base, "generation_config.json")).get("eos_token_id")
    if end and vocabulary.get(end, -1) not in (
        *(ends if isinstance(ends, list) else [ends]),
        tokenizer.eos_token_id,
    ):
        reach.end_token = vocabulary.get(end)
        if reach.end_token is None:
            reach.merge_only = f"it ends its answers with {end}, which the base does not have"
    return found


def _own_tokenizer(folder: Path, trusted: bool) -> Any:
    return load_tokenizer(str(folder), trusted) if (folder / "tokenizer.json").exists() else None


def _added(own: Any, base: Any, template: str) -> dict[str, Any] | None:
    """Only a token that frames a turn counts as special, and so is escaped in a user's text."""
    known, roles = (
        base.get_vocab(),
        {k: v for k, v in own.special_tokens_map.items() if k.endswith("_token")},
    )
    new = {id: t for id, t in sorted(own.added_tokens_decoder.items()) if t.content not in known}
    tokens: list[dict[str, Any]] = [
        {flag: getattr(token, flag) for flag in _FLAGS}
        | {"content": token.content}
        | {
            "special": token.special
            and (token.content in roles.values() or token.content in template)
        }
        for token in new.values()
    ]
    if not hasattr(base, "backend_tokenizer") or any(
        len(token.content.encode()) > _LONGEST_BYTES for token in new.values()
    ):
        return None
    rebuilt = Tokenizer.from_str(base.backend_tokenizer.to_str())
    rebuilt.add_tokens([AddedToken(**token) for token in tokens])
    if rebuilt.get_vocab() != own.get_vocab():
        return None
    return {"tokens": tokens, "roles": sorted(roles.items()), "ids": list(new)}


def gguf_texts(folder: Path, tokens: list[str], end: int | None) -> dict[str, str]:
    """For llama-server. As in the base, a token that opens, ends or pads a text is not shown."""
    if not tokens:
        return {}
    own = load_tokenizer(str(folder), False)
    shown = set(tokens) - {own.bos_token, own.eos_token, own.pad_token}
    texts = {f"adapter.token.{own.convert_tokens_to_ids(text)}": text for text in sorted(shown)}
    return texts | ({"adapter.end_token": str(end)} if own.eos_token in tokens else {})
