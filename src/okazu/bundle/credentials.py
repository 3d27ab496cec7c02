"""The secrets that a Bento's settings must not hold, because anyone with it could read them."""

import re
from collections.abc import Iterable

from okazu.errors import OkazuError

_SECRET_NAME = re.compile(
    r"(.*_)?((API|ACCESS|SECRET|PRIVATE)?KEY|(AUTH)?TOKEN|SECRET|PASS(PHRASE)?|PWD|PAT|AUTH"
    r"|AUTHORIZATION|CREDENTIALS?|CONNECTION_STRING)(_?\d+|_JSON|_B(ASE)?64)?|.*PASSW(OR)?D"
    r"|(.*_)?(API_?KEYS|SECRET_KEY_\w+)",
    re.IGNORECASE,
)
_PLAIN_NAME = re.compile(
    r"(.*_)?((BOS|EOS|PAD|UNK|SEP|STOP)_TOKEN|(SORT|CACHE|PARTITION|PRIMARY)_KEY)", re.IGNORECASE
)
_SWITCH = re.compile(r"|0|1|true|false|yes|no|on|off|none", re.IGNORECASE)
# A value that starts with $ names a variable, which is read when the image is built.
_SECRET_TEXT = re.compile(
    r"://[^/\s:@]*:(?!\$\{?\w+\}?@)[^/\s]+@|https?://[-\w.~%]{16,}:?@"
    r"|(?i:(^|[?&;\s])(sig|x-\w+-signature|(access_)?token|password|api_?key|accountkey)=[^$&;\s])"
    r"|(?i:\bbearer[ %]+[^$\s]{8}|authorization[=:] ?basic[ %])|PRIVATE KEY-----"
    r"|\b(hf_[A-Za-z0-9]{30}|gh[opsu]_\w{30}|github_pat_\w{30}|(glpat|sk|xox[bp])-[-\w]{20})"
)
_EXPOSED = "which everyone with the Bento or its image could read"


def holds_secret(text: str) -> bool:
    """A URL's password or signature, a private key, or a token of a well-known shape."""
    return bool(_SECRET_TEXT.search(text))


def is_secret(name: str, value: str) -> bool:
    is_path = name.upper().endswith("CREDENTIALS") and value.startswith(("/", "./"))
    is_named = _SECRET_NAME.fullmatch(name) and not _SWITCH.fullmatch(value) and not is_path
    return bool(is_named and not _PLAIN_NAME.fullmatch(name)) or holds_secret(value)


def check_variables(where: str, variables: Iterable[tuple[str, str]]) -> None:
    for name, value in variables:
        if is_secret(name, value):
            raise OkazuError(
                f"{where} gives {name} a value that looks like a secret, {_EXPOSED}. Remove it, "
                "and set the variable where the Bento runs."
            )


def check_install_steps(steps: Iterable[str]) -> None:
    """The image's requirements and commands."""
    if any(map(holds_secret, steps)):
        raise OkazuError(
            f"A package, an index or a command of the image has a password or a token, {_EXPOSED}. "
            "Write ${NAME} in its place, and add {name: NAME, stage: build} to envs."
        )
