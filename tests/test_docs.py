import re

import pytest

from okazu.catalog.declarations import AdapterDeclaration, ModelDeclaration
from okazu.cli import main
from okazu.engines.table import ENGINES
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
            r"(?!support|cron)(\w+)",
            ModelDeclaration.model_fields | AdapterDeclaration.model_fields,
        ),
    ],
    ids=["commands", "settings", "keys"],
)
def test_the_docs_list_what_exists(page, pattern, names):
    assert first_cells(page, pattern) == set(names)


def test_the_docs_table_of_engines_is_the_codes():
    rows = [
        f"| {name} | {kind} | {row.on_gpu.get(kind, 'no')} | {row.on_cpu.get(kind, 'no')} |"
        for name, row in ENGINES.items()
        for kind in {**row.on_gpu, **row.on_cpu}
    ]
    assert "---|\n" + "\n".join(rows) + "\n\n" in (ROOT / "docs/engines.md").read_text()
