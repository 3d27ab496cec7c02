"""The chart of quality against size, from the stored evidence."""

from pathlib import Path

from okazu.catalog.project import Catalog
from okazu.errors import OkazuError
from okazu.prepare.inventory import inventory
from okazu.prepare.workspace import open_workspace
from okazu.settings import Settings


def draw_chart(catalog: Catalog, file: Path, settings: Settings) -> None:
    proofs = [found.evidence for item in inventory(catalog, settings) for found in item.evidence]
    points = [
        {"name": each.model, "passed": each.passed, **each.figures}
        for each in proofs
        if not each.adapter and "kl" in each.figures
    ]
    if not points:
        raise OkazuError("No model has a measured KL to draw. Run `okazu verify` first.")
    with open_workspace(catalog.folder, settings) as space:
        fix = "Check that its folder is there, and may be written."
        space.workshop.run(f"Drawing {file}", "chart.draw", fix=fix, points=points, file=file)
