import re
import shlex
from itertools import takewhile
from typing import get_args

import click
import pytest

from okazu.catalog.declarations import AdapterDeclaration, ModelDeclaration
from okazu.catalog.sections import AdapterChecks, ModelChecks, Training
from okazu.cli import main
from okazu.engines.engine import Need
from okazu.engines.table import ENGINES
from okazu.settings import Settings
from tests.harness.projects import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def first_cells(page, pattern):
    return set(re.findall(rf"^\| `{pattern}", (ROOT / "docs" / page).read_text(), re.MULTILINE))


@pytest.mark.parametrize(
    ("page", "pattern", "names"),
    [
        ("commands.md", r"okazu (\w+)", main.commands),
        ("commands.md", r"OKAZU_(\w+)", [*map(str.upper, Settings.model_fields), "URL"]),
        (
            "declarations.md",
            r"(\w+)",
            ModelDeclaration.model_fields | AdapterDeclaration.model_fields,
        ),
        ("training.md", r"(\w+)` \|", Training.model_fields),
        ("verifying.md", r"verify\.(\w+)", ModelChecks.model_fields | AdapterChecks.model_fields),
    ],
    ids=["commands", "settings", "keys", "train", "verify"],
)
def test_the_docs_list_what_exists(page, pattern, names):
    assert first_cells(page, pattern) == set(names)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_relative_link_and_anchor_resolves(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def okazu_commands(page):
    """The arguments of each `okazu ...` in the page's shell blocks."""
    for language, code in CODE_BLOCK.findall(page.read_text()):
        if language == "sh":
            lines = re.sub(r"\\\n|(?<!\S)#.*", " ", code)  # Joined, and without comments.
            pattern = r"(?:^|[&|;(]) *(?:\w+=\S* +)*(?:\S*/)?okazu +(.*)"
            for line in re.findall(pattern, lines, re.MULTILINE):
                words = shlex.shlex(line, posix=True, punctuation_chars=True)
                words.whitespace_split = True
                yield list(takewhile(lambda word: word.strip("();<>|&"), words))


def parse(command, arguments):
    """Raise if a command or a flag does not exist, or an argument is extra. Run nothing."""
    context = click.Context(command, **main.context_settings)
    _, rest, _ = command.make_parser(context).parse_args(arguments)
    if rest:
        assert rest[0] in getattr(command, "commands", ()), f"{command.name} takes no {rest[0]}"
        parse(command.commands[rest[0]], rest[1:])


def test_every_okazu_command_in_the_docs_parses():
    commands = [(page.name, each) for page in PAGES for each in okazu_commands(page)]
    assert commands
    for page, arguments in commands:
        print(page, "okazu", *arguments)
        parse(main, arguments)


def test_the_docs_table_of_engines_is_the_codes():
    def cell(row, need):
        on_gpu, on_cpu = row.runs.get(need, ("no", "no"))
        return on_gpu if on_gpu == on_cpu else f"GPU: {on_gpu}; CPU: {on_cpu}"

    rows = [[need, *(cell(row, need) for row in ENGINES.values())] for need in get_args(Need)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    assert (
        f"| {' | '.join(ENGINES)} |\n|---|---|---|---|\n{table}\n"
        in (ROOT / "docs/engines.md").read_text()
    )
