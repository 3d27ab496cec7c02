"""The chart of quality against size, from the stored evidence."""

from pathlib import Path

from okazu.catalog.project import Catalog
from okazu.errors import OkazuError
from okazu.prepare.context import open_context
from okazu.project.inventory import inventory
from okazu.settings import Settings


def draw_chart(catalog: Catalog, file: Path, settings: Settings) -> None:
    runs = [run for item in inventory(catalog, settings) for run in item.evidence]
    points = [
        {"name": run.evidence.model, "passed": run.verdict != "failed", **run.evidence.figures}
        for run in runs
        if not run.evidence.adapter and "kl" in run.evidence.figures
    ]
    if not points:
        raise OkazuError("No model has a measured KL to draw. Run `okazu verify` first.")
    with open_context(catalog.folder, settings) as context:
        fix = "Check that its folder is there, and may be written."
        context.jobs.run(f"Drawing {file}", "chart.draw", fix=fix, points=points, file=file)
