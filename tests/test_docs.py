import re
from typing import get_args

import pytest

from okazu.catalog.declarations import AdapterDeclaration, ModelDeclaration
from okazu.catalog.sections import AdapterChecks, ModelChecks, Training
from okazu.cli import main
from okazu.engines.table import ENGINES, Need
from okazu.settings import Settings
from tests.harness.projects import ROOT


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
