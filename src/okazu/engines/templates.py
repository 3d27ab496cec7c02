"""An engine takes one chat template. Adapters with their own become branches of that one."""

import re
from collections.abc import Sequence

import jinja2

from okazu.errors import OkazuError

SWITCH = "okazu_template"
"""The template variable that picks a branch: 0 for the model's, and 1 for the first of the rest."""


def check_template(template: str) -> None:
    """One that does not parse would take the others down with it."""
    # `generation` is transformers' own tag.
    plain = re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", template)
    try:
        jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(plain)
    except (jinja2.TemplateSyntaxError, RecursionError) as error:
        raise OkazuError(f"The chat template is not valid Jinja ({error}). Correct it.") from None


def switching(usual: str, others: Sequence[str]) -> str:
    tests = [f"{SWITCH} is defined and {SWITCH} == {index + 1}" for index in range(len(others))]
    openers = [f"if {tests[0]}", *(f"elif {test}" for test in tests[1:]), "else"]
    # Jinja drops the line end after a tag, and the last one of a whole template.
    branches = (
        "{% " + opener + " %}\n" + template.removesuffix("\n")
        for opener, template in zip(openers, [*others, usual], strict=True)
    )
    return "".join(branches) + "{% endif %}"
