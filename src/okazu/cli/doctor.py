"""The doctor command."""

from dataclasses import asdict

import click

from okazu.cli.options import json_option, print_json, print_table, this_project
from okazu.progress import size_text
from okazu.settings import load_settings


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Explain this machine, and what will fit on it.

    It installs nothing, and exits with 1 if it finds a problem.
    """
    from okazu.project.doctor import diagnose

    found = diagnose(this_project(), load_settings())
    gpus = [
        f"{gpu.name} ({size_text(gpu.free)} free of {size_text(gpu.memory)}, compute capability "
        f"{gpu.capability[0]}.{gpu.capability[1]})"
        for gpu in found.gpus
    ]
    driver = found.driver
    rows = [
        ("CPU", f"{found.cores} core(s), {size_text(found.memory)} of memory"),
        *(("GPU", gpu) for gpu in gpus or ["none"]),
        *([("Driver", f"{driver.version}, for CUDA up to {driver.cuda}")] if driver else []),
        ("Store", f"{found.store} ({size_text(found.free_disk)} free)"),
    ]
    for engine in found.engines:
        state = str(engine.program or "not installed yet; its first use installs it")
        rows.append((engine.name, state + " (the default here)" * engine.default))
        if engine.vector_instructions:
            rows.append(("", f"uses {' '.join(engine.vector_instructions)}"))
    sizes = ", ".join(f"{count / 1e9:.1f}B in {kind}" for kind, count in found.fits.items())
    rows.append(("Fits", f"parameters up to about {sizes}"))
    for model in found.models:
        cache = f"{model.slots} slots of up to {model.context_length} tokens"
        if model.rank:
            cache += f", {model.batch_adapters} adapter(s) in a batch, up to rank {model.rank}"
        rows.append((model.name, f"{size_text(model.size)} on {model.engine}, {cache}"))
    rows += [("Note", note) for note in found.notes]
    rows += [("Problem", problem) for problem in found.problems]
    if as_json:
        print_json(asdict(found))
    else:
        print_table(rows)
    if found.problems:
        raise click.exceptions.Exit(1)
