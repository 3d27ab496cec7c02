"""The bench command."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from okazu.catalog.declarations import name_from
from okazu.cli.home import key_for, key_option
from okazu.cli.options import LOCAL_URL, json_option, print_json, print_table
from okazu.settings import load_settings

if TYPE_CHECKING:
    from okazu.bench.figures import Row

_SECONDS = click.FloatRange(0, min_open=True)
_MOST_LEVEL = 10_000


def _levels(_: click.Context, option: click.Parameter, text: str | None) -> list[float]:
    kind: Any = (
        click.IntRange(1, _MOST_LEVEL)
        if option.name == "concurrency"
        else click.FloatRange(0.001, _MOST_LEVEL)
    )
    return sorted(
        {kind.convert(word, option, None) for word in (text or "").replace(",", " ").split()}
    )


def _spread(_: click.Context, __: click.Parameter, text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"\s*([1-9]\d{0,5})\s*(?:(?:±|\+/?-|,)\s*(\d{1,5}))?\s*", text)):
        raise click.BadParameter("give a mean and a standard deviation, such as 200+-40.")
    return int(found[1]), int(found[2] or 0)


@click.command(context_settings={"show_default": True})
@click.argument("url", default=LOCAL_URL, envvar="OKAZU_URL")
@key_option
@click.option(
    "--model",
    "-m",
    "models",
    multiple=True,
    help="The model to ask. Repeat the option for a mix. Default: the first one served.",
)
@click.option(
    "--mix",
    type=click.Choice(["uniform", "zipf"], case_sensitive=False),
    help="How to spread requests over the named models, or else over all the adapters.",
)
@click.option(
    "--concurrency",
    "-c",
    callback=_levels,
    help="The numbers of simultaneous users to test. Default: 1,2,4,8,16,32.",
)
@click.option(
    "--rate",
    callback=_levels,
    help="Requests per second, such as 0.5,1,2, in place of --concurrency.",
)
@click.option(
    "--requests",
    "-n",
    type=click.IntRange(1, 10**5),
    help="The requests to send at each level, at least one for each user. Default: 8 or more.",
)
@click.option("--input", "input_", default="200+-40", callback=_spread, help="Tokens in a prompt.")
@click.option("--output", default="100+-10", callback=_spread, help="Tokens in an answer.")
@click.option("--seed", default=0)
@click.option("--chat", is_flag=True, help="Use /v1/chat/completions.")
@click.option(
    "--ignore-eos/--no-ignore-eos", default=True, help="Make each answer as long as --output says."
)
@click.option(
    "--max-latency", type=_SECONDS, help="The target for a request's p95 latency, in seconds."
)
@click.option(
    "--max-ttft", type=_SECONDS, help="The target for the p95 time to the first token, in seconds."
)
@click.option("--label", help="The run's name in files and plots. Default: the model's.")
@click.option("--out", default="bench", type=click.Path(file_okay=False, path_type=Path))
@click.option("--plot/--no-plot", default=True, help="Draw all the runs in --out in one plot.")
@json_option
def bench(url: str, out: Path, as_json: bool, **given: Any) -> None:
    """Measure any OpenAI-compatible server.

    It exits with 1 if no level meets a given target.
    """
    from okazu.bench import results, running
    from okazu.bench.figures import highest_within
    from okazu.bench.load import Load, Spread
    from okazu.bench.sending import Target

    if given["rate"] and given["concurrency"]:
        raise click.UsageError("Give --rate or --concurrency, not both.")
    settings, url = load_settings(), (url if "://" in url else f"http://{url}").rstrip("/")
    url = url if re.search(r"[^/]/v\d", url) else f"{url}/v1"
    fields = {"ignore_eos": given["ignore_eos"] or None}
    target = Target(url, key_for(url, given["key_env"]), given["chat"], fields)
    models = running.models_to_ask(target, given["models"], mixed=bool(given["mix"]))
    spreads = Spread(*given["input_"]), Spread(*given["output"])
    load = Load(models, 0, None, None, given["mix"] or "uniform", *spreads, given["seed"])
    loads = running.levels_of(load, given["concurrency"], given["rate"], given["requests"])
    label = results.free_label(
        out, name_from(given["label"] or models[0] + "-mix" * (len(models) > 1))
    )
    levels = []
    for level in running.measure(target, loads):
        levels.append(level)
        results.save(out, label, levels)
    rows = [level.row(label) for level in levels]
    limits = {"latency_s": given["max_latency"], "ttft_s": given["max_ttft"]}
    limits = {name: most for name, most in limits.items() if most}
    best = highest_within(rows, limits) if limits else None
    highest = best and (best["rate"] or best["concurrency"])
    if as_json:
        print_json({"levels": rows, "highest_within_target": highest})
    else:
        _print(rows)
        if limits:
            click.echo(f"The highest level that meets the target: {highest or 'none'}.")
        click.echo(f"Wrote {out / label}.csv, and LLMPerf's summaries beside it.")
    if given["plot"]:
        click.echo(f"Drew {results.draw(out, settings)}.", err=as_json)
    if limits and not best:
        raise click.exceptions.Exit(1)


def _print(rows: "list[Row]") -> None:
    def figures(row: "Row", name: str, scale: int) -> str:
        values = (row[f"{name}_p{each}"] for each in (50, 95, 99))
        return " / ".join(
            "-" if v is None else f"{v * scale:.{2 if scale == 1 else 0}f}" for v in values
        )

    head = [
        "RATE" if rows[0]["rate"] else "USERS",
        "TOKENS/S",
        "EACH",
        "FIRST TOKEN, MS",
        "NEXT, MS",
        "END, S",
        "ERRORS",
    ]
    lines = [
        [
            f"{row['rate'] or row['concurrency']:g}",
            f"{row['tokens_per_s']:.1f}",
            f"{row['request_tokens_per_s_p50'] or 0:.1f}",
            *(
                figures(row, *each)
                for each in (("ttft_s", 1000), ("itl_s", 1000), ("latency_s", 1))
            ),
            f"{row['errors']} of {row['requests']}",
        ]
        for row in rows
    ]
    print_table([head, *lines])
    click.echo("Times are p50 / p95 / p99.")
