"""An answer's Markdown as safe HTML, in which code outside backticks keeps its characters."""

from markdown_it import MarkdownIt
from markdown_it.rules_core import StateCore
from markdown_it.token import Token


def _keep_code_as_written(state: StateCore) -> None:
    for block in state.tokens:
        if block.type == "list_item_open" and block.info:  # A browser would count by itself.
            block.attrSet("value", block.info)
        _undo_emphasis(block.children or [])


def _undo_emphasis(tokens: list[Token]) -> None:
    """Only stars around whole words are emphasis. The marks in a*b*c and __init__ are text."""
    opened = []
    for index, token in enumerate(tokens):
        if token.type in ("em_open", "strong_open"):
            opened.append(index)
        elif token.type in ("em_close", "strong_close"):
            start = opened.pop()
            before = tokens[start - 1].content[-1:] if start else ""
            after = tokens[index + 1].content[:1] if index + 1 < len(tokens) else ""
            is_in_word = any(char.isascii() and char.isalnum() for char in before + after)
            if "_" in token.markup or is_in_word or before in (")", "]", "/", "."):
                for place in (start, index):
                    tokens[place] = Token("text", "", 0, content=token.markup)


# It escapes HTML and drops unsafe links. An image would ask another host. The other three rules
# would take away backslashes, entities and lines such as `[1]: source`.
_RENDERER = MarkdownIt("js-default", {"breaks": True, "maxNesting": 20})
_RENDERER.disable(["image", "escape", "entity", "reference"])
_RENDERER.core.ruler.push("keep_code_as_written", _keep_code_as_written)


def as_html(text: str) -> str:
    return str(_RENDERER.render(text))
