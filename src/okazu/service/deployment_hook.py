"""What happens once, before the worker starts: check the set-up, and prepare what is missing."""

import errno
import ipaddress
import os
import socket
from pathlib import Path

import click

from okazu.api.anonymous import is_local_only
from okazu.bentoml_internals import BentoMLContainer, check_private_names
from okazu.errors import OkazuError, shown_plainly
from okazu.host.hardware import Hardware
from okazu.progress import note, warn
from okazu.project.start import ready_to_serve
from okazu.runner.opening import open_runner
from okazu.service.logs import format_logs
from okazu.service.parent_watch import accept_failure_reports
from okazu.service.scratch import use_writable_folders
from okazu.service.startup_state import hand_over
from okazu.settings import IMAGE_HOME, Settings, load_settings, refuse_empty_keys, unknown_variables
from okazu.store.captures import check_folder
from okazu.store.contents import Contents
from okazu.store.entries import Store
from okazu.store.keys import Keys
from okazu.store.lock import Lock


def deploy(project: Path, *, frozen: bool, workers: object) -> None:
    """A `frozen` project, as in a Bento, has its lock and no declarations."""
    with shown_plainly():
        check_private_names()
        if workers != 1:
            raise OkazuError(
                f"service.py sets workers={workers}, and each would load the model again. "
                "Remove it: one worker already serves many requests at once."
            )
        if IMAGE_HOME.exists():
            use_writable_folders()
        settings = load_settings()
        refuse_empty_keys(settings)
        format_logs(settings)
        for warning in unknown_variables():
            warn(warning)
        _check_address(settings)
        if settings.keys_file:
            Keys.of(settings.keys_file)
        if settings.capture:
            check_folder(settings.capture)
        served = served_by_bento(project, settings) if frozen else ready_to_serve(project, settings)
        # Here, a refusal ends the command with its message alone. A Bento's engines install now.
        open_runner(served, settings).follower.fetched.close()
    os.environ["OKAZU_MODELS"] = ",".join(served.models)
    hand_over(served)
    accept_failure_reports()


def served_by_bento(project: Path, settings: Settings) -> Lock:
    served = Lock.of(project).select(settings.models)
    for name, model in served.models.items():
        if settings.engine not in (None, model.engine):
            raise OkazuError(
                f"OKAZU_ENGINE is {settings.engine}, but this Bento holds {name} for "
                f"{model.engine}. Unset it, or build the Bento again for that engine."
            )
    contents = Contents.of(project)
    if contents.needs.gpus and IMAGE_HOME.exists() and not Hardware.detect().gpus:
        raise OkazuError(
            "This image needs a GPU, and sees none. Start it with `docker run --gpus all`, or "
            "build the Bento again with --engine llamacpp."
        )
    contents.check(Store.open())
    proofs = [model.evidence for model in served.models.values()]
    proofs += [each.evidence for model in served.models.values() for each in model.versions()]
    for proof in proofs:
        if proof and proof.verdict == "failed":
            warn(
                f"{proof.tag.partition('.proof:')[0]} failed `okazu verify`, and is served anyway."
            )
    return served


def _check_address(settings: Settings) -> None:
    # BentoML tells a hook nothing of its address, and binds it only after the preparing.
    command = click.get_current_context(silent=True)
    if not command or "port" not in command.params:
        return
    host = command.params.get("host") or BentoMLContainer.http.host.get()
    port = command.params["port"]
    port = BentoMLContainer.http.port.get() if port is None else port
    try:
        address = ipaddress.ip_address(host)
        family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except (OSError, ValueError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise OkazuError(
                f"Port {port} is in use. Stop the program that holds it, or give another --port."
            ) from None
        raise OkazuError(
            f"Cannot listen on {host}, port {port}: {error}. Give another --host or --port."
        ) from None
    if not address.is_loopback and is_local_only(settings):
        note("There is no OKAZU_API_KEY, so other machines and a container's host get a 401.")
