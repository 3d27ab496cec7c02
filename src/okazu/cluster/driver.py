"""Deploy to a running cluster, and wait until every replica serves."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from okazu.api.anonymous import is_local_only, is_loopback
from okazu.bundle.targets import ray as target
from okazu.bundle.targets.contract import DeploySpec
from okazu.errors import OkazuError
from okazu.progress import note, step, warn
from okazu.settings import load_settings, refuse_empty_keys


def deploy(spec: DeploySpec) -> str:
    refuse_empty_keys(settings := load_settings())
    with _connected(spec.address):
        import ray
        from ray import serve

        from okazu.cluster.application import assembled

        wanted = {"CPU": spec.needs.cores, "GPU": spec.needs.gpus}
        wanted["memory"] = spec.needs.memory_gib * 2**30
        room = _room((each["Resources"] for each in ray.nodes() if each["Alive"]), wanted)
        if room < spec.replicas:
            warn(
                f"the cluster has room for {room:g} of {spec.replicas} replica(s), so this waits "
                "for more nodes. Add them, or lower --replicas."
            )
        http, args = _listening(spec), target.arguments(spec)
        if not settings.has_keys and _has_key(spec.name):
            raise OkazuError(
                f"{spec.name} was deployed with an OKAZU_API_KEY, and this would drop it. "
                "Set the key again, or run `serve shutdown` first."
            )
        keys = {"api_key": settings.api_key, "admin_key": settings.admin_key}
        args["settings"] |= {name: value for name, value in keys.items() if value}
        if is_local_only(settings) and not is_loopback(http.host):
            note("Unless the head node has an OKAZU_API_KEY, other machines get a 401.")
        surge = spec.spare_gpu or _can_surge(spec, wanted, room)
        application = assembled(args, target.deployments(spec, surge=surge))
        try:
            with step(f"Starting {spec.replicas} replica(s)"):
                serve.run(application, name=spec.name)
        except (RuntimeError, TimeoutError, serve.exceptions.RayServeException) as error:
            reports = [each.message for each in _statuses(spec.name).values()]
            cause = _cause("\n".join([str(error), *reports]))
            raise OkazuError(
                f"Ray could not start {spec.name}: {cause}\nEarlier replicas that are left serve "
                "on, but none is replaced until a deploy succeeds."
            ) from None
        head = next(each for each in ray.nodes() if "node:__internal_head__" in each["Resources"])
        host = head["NodeManagerAddress"] if http.host == "0.0.0.0" else http.host
        return f"It answers at http://{host}:{http.port}/v1"


@contextmanager
def _connected(address: str | None) -> Iterator[None]:
    if not find_spec("ray"):
        raise OkazuError(
            f'Ray is not installed. Run `pip install "ray[serve]=={target.VERSION}"`, here and on '
            "every node, or give --dry-run."
        )
    address = address or os.environ.get("RAY_ADDRESS") or "auto"
    if "://" in address:
        raise OkazuError(
            f"{address} is not a head node's own address. Run this on a node, with --address "
            "HOST:6379; or from here run `serve deploy serve.yaml --address http://HOST:8265`."
        )
    os.environ.update(target.QUIET)
    import ray
    import ray.serve

    logging.getLogger("ray.serve").disabled = True
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise OkazuError(
            f"Cannot join a Ray cluster: {str(error).partition('. ')[0].rstrip('.')}. Run this on "
            "a node of one (see docs/scaling.md), or give --dry-run to write the files only."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def _can_surge(spec: DeploySpec, wanted: dict[str, int], room: float) -> bool:
    """A surge stops an old replica only while one too many run, and waits for ever for that."""
    import ray

    held = _running(spec.name, target.REPLICA)
    free = _room(ray._private.state.available_resources_per_node().values(), wanted)
    return min(held + free, room) > max(held, spec.replicas)


def _statuses(name: str) -> dict[str, Any]:
    """Of each of an application's deployments."""
    from ray import serve

    application = serve.status().applications.get(name)
    return application.deployments if application else {}


def _running(name: str, part: str) -> int:
    status = _statuses(name).get(part)
    return status.replica_states.get("RUNNING", 0) if status else 0


def _room(nodes: Iterable[Mapping[str, float]], wanted: dict[str, int]) -> float:
    return sum(min(node.get(key, 0) // n for key, n in wanted.items() if n) for node in nodes)


def _listening(spec: DeploySpec) -> Any:
    """Serve's HTTP options. It keeps those with which it first started."""
    import ray
    from ray import serve

    was_running = bool(serve.status().proxies)
    try:
        serve.start("HeadOnly", {"host": spec.host, "port": spec.port})
    except (ray.exceptions.RayError, ValueError, TimeoutError):
        if not was_running:
            serve.shutdown()
        raise OkazuError(
            f"Ray's head cannot listen on {spec.host}, port {spec.port}. Stop the program that "
            "holds it, or give another --host or --port. If none holds it, the head was too busy "
            "to start its proxy in time: try again."
        ) from None
    http = serve.context._get_global_client().http_config
    if (http.host, http.port) != (spec.host, spec.port):
        warn(f"Serve stays on {http.host}, port {http.port}, until `serve shutdown`.")
    return http


def _has_key(name: str) -> bool:
    from ray import serve

    if not _running(name, target.GATEWAY):
        return False
    return bool(serve.get_app_handle(name).was_given_key.remote().result())


def _cause(report: str) -> str:
    """Ray hands over a replica's failure as the text of its traceback."""
    _, found, ours = report.rpartition("OkazuError: ")
    last = report.strip().splitlines()[-1]
    return ours.strip() if found else f"{last.rstrip('.')}. `serve status` shows more."
