"""The `okazu` command. Commands import what they need when they run, so that it starts quickly."""

from typing import Any

import click

from okazu.cli import (
    batch,
    bench,
    compare,
    doctor,
    keys,
    live,
    project,
    query,
    reports,
    serve,
    shipping,
    storage,
    verify,
    versions,
    weights,
)
from okazu.errors import shown_plainly


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        with shown_plainly():
            return super().invoke(ctx)


@click.group(
    cls=_Commands,
    commands=[
        *(project.init, project.add, project.prepare, reports.list_, reports.show, project.remove),
        *(weights.train, weights.merge, verify.verify, weights.export),
        *(
            versions.history,
            compare.compare,
            versions.promote,
            versions.rollback,
            versions.dataset,
        ),
        *(storage.push, storage.pull, storage.prune, keys.keys, keys.usage),
        *(serve.serve, query.query, query.chat, batch.batch, live.live),
        *(shipping.build, shipping.containerize, shipping.deploy, bench.bench, doctor.doctor),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="okazu")
def main() -> None:
    """Serve one language model and its LoRA fine-tunes. Start with `okazu init`."""
