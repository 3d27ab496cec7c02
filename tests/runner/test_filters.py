import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

from okazu.catalog.behaviour import Behaviour
from okazu.runner.filters import Filters

PATTERNS = [
    *("ab(cd)?", "abc|b", r"\d+\b", r"-\ba", r"a\B", "a(?!$)", "a$", "^ab", "a(?=bc)", "a(?!bc)"),
    *(
        "(?<=a)b+",
        "(?<!a)b",
        "a.*c",
        "a.*?c",
        "(?s)a.*?c",
        r"(a|b)\1",
        r"\S+-\S+",
        "(?i)AB",
        "🦊狐?",
    ),
    *(r"a\s+b", r"a\Z", r"[$\]]+", r"\Aa", "(?x) a b # two"),
]
CODE = "def mark(text):\n    return f'<{text}>'"
FILTERS = st.one_of(
    st.just({"trim": True}),
    st.builds(lambda by: {"function": "f.py:mark", "by": by}, st.sampled_from(["answer", "line"])),
    st.builds(
        lambda *p: dict([p]),
        st.sampled_from(["cut", "redact", "redact", "block"]),
        st.sampled_from(PATTERNS),
    ),
)


def filters_of(*output):
    return Filters(Behaviour(output=output, code={"f.py:mark": CODE}))


def at_once(text, declared):
    """The plain meaning of one filter."""
    match declared:
        case {"trim": _}:
            return text.strip()
        case {"by": "answer"}:
            return f"<{text}>"
        case {"by": "line"}:
            return regex.sub(r"(?m)^(?!\Z)(.*)", r"<\1>", text)
        case {"redact": pattern}:
            return regex.sub(pattern, "[redacted]", text, flags=regex.MULTILINE)
    found = regex.search(*declared.values(), text, flags=regex.MULTILINE)
    return text[: found.start()] if found else text


@settings(max_examples=1500)
@given(
    st.lists(st.text("aabbcd1- \n$🦊狐", max_size=4), max_size=8),
    st.lists(FILTERS, min_size=1, max_size=3),
)
def test_any_pieces_give_what_the_whole_text_would(pieces, output):
    expected, filters, streamed = "".join(pieces), filters_of(*output), ""
    for each in output:
        expected = at_once(expected, each)
    for index, piece in enumerate([*pieces, ""]):
        streamed += filters.feed(piece, last=index == len(pieces))
        if filters.ended:
            break
    assert streamed == expected


@pytest.mark.parametrize(
    ("declared", "pieces", "sent"),
    [
        ({"redact": r"\d{4}"}, ["Pin 12", "34 or 5", "!"], ["Pin ", "[redacted] or ", "5!"]),
        ({"redact": "a.", "literal": True, "with": ""}, ["a", "b a", ".c"], ["", "ab ", "c"]),
        ({"trim": True}, [" a ", " b"], ["a", "  b"]),
    ],
)
def test_only_what_may_yet_match_is_held_back(declared, pieces, sent):
    filters = filters_of(declared)
    assert [filters.feed(piece, last=False) for piece in pieces] == sent
