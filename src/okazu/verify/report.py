"""A comparison as one HTML file, which loads nothing and runs no script."""

from pathlib import Path

import jinja2

from okazu.store.private import write_private
from okazu.verify.comparison import Comparison


def write_report(comparison: Comparison, file: Path) -> None:
    template = Path(__file__).with_name("report.html").read_text("utf-8")
    page = jinja2.Environment(autoescape=True).from_string(template).render(found=comparison)
    write_private(file, page)
