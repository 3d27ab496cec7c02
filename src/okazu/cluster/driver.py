"""Deploy to a running cluster, and wait until every replica serves."""

import ipaddress
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from okazu.bundle.targets import ray as target
from okazu.bundle.targets.order import Order
from okazu.errors import OkazuError
from okazu.progress import step, warn
from okazu.settings import load_settings


def run(order: Order, address: str | None) -> str:
    """The URL at which it answers."""
    with _connected(address):
        import ray
        from ray import serve

        from okazu.cluster.application import assembled

        wanted = {"CPU": order.needs.cores, "GPU": order.needs.gpus}
        wanted["memory"] = order.needs.memory_gib * 2**30
        _check_room(order, wanted)
        http, settings, args = _listening(order), load_settings(), target.arguments(order)
        if not settings.api_key and _has_key(order.name):
            raise OkazuError(
                f"{order.name} was deployed with an OKAZU_API_KEY, and this would open it to "
                "everyone. Set the key again, or run `serve shutdown` first."
            )
        keys = {"api_key": settings.api_key, "admin_key": settings.admin_key}
        args["settings"] |= {name: value for name, value in keys.items() if value}
        if not settings.api_key and not _is_loopback(http.host):
            warn("unless the head node has an OKAZU_API_KEY, anyone can use the model. Set one.")
        application = assembled(args, target.deployments(order, surge=_can_surge(order, wanted)))
        try:
            with step(f"Starting {order.replicas} replica(s)"):
                serve.run(application, name=order.name)
        except (RuntimeError, TimeoutError, serve.exceptions.RayServeException) as error:
            status = serve.status().applications.get(order.name)
            reports = [each.message for each in status.deployments.values()] if status else []
            cause = _cause("\n".join([str(error), *reports]))
            raise OkazuError(
                f"Ray could not start {order.name}: {cause}\nEarlier replicas that are left serve "
                "on, but none is replaced until a deploy succeeds."
            ) from None
        head = next(each for each in ray.nodes() if "node:__internal_head__" in each["Resources"])
        host = head["NodeManagerAddress"] if http.host == "0.0.0.0" else http.host
        return f"http://{host}:{http.port}/v1"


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


def _check_room(order: Order, wanted: dict[str, int]) -> None:
    if (room := _whole_room(wanted)) < order.replicas:
        warn(
            f"the cluster has room for {room:g} of {order.replicas} replica(s), so this waits for "
            "more nodes. Add them, or lower --replicas."
        )


def _can_surge(order: Order, wanted: dict[str, int]) -> bool:
    """A surge stops an old replica only while one too many run, and waits for ever for that."""
    import ray

    held = _running(order.name, target.REPLICA)
    free = _room(ray._private.state.available_resources_per_node().values(), wanted)
    return min(held + free, _whole_room(wanted)) > max(held, order.replicas)


def _running(name: str, part: str) -> int:
    from ray import serve

    application = serve.status().applications.get(name)
    deployment = application.deployments.get(part) if application else None
    return deployment.replica_states.get("RUNNING", 0) if deployment else 0


def _whole_room(wanted: dict[str, int]) -> float:
    import ray

    return _room((each["Resources"] for each in ray.nodes() if each["Alive"]), wanted)


def _room(nodes: Iterable[Mapping[str, float]], wanted: dict[str, int]) -> float:
    return sum(min(node.get(key, 0) // n for key, n in wanted.items() if n) for node in nodes)


def _listening(order: Order) -> Any:
    """Serve's HTTP options. It keeps those with which it first started."""
    import ray
    from ray import serve

    was_running = bool(serve.status().proxies)
    try:
        serve.start("HeadOnly", {"host": order.host, "port": order.port})
    except (ray.exceptions.RayError, ValueError, TimeoutError):
        if not was_running:
            serve.shutdown()
        raise OkazuError(
            f"Ray's head cannot listen on {order.host}, port {order.port}. Stop the program that "
            "holds it, or give another --host or --port. If none holds it, the head was too busy "
            "to start its proxy in time: try again."
        ) from None
    http = serve.context._get_global_client().http_config
    if (http.host, http.port) != (order.host, order.port):
        warn(f"Serve stays on {http.host}, port {http.port}, until `serve shutdown`.")
    return http


def _has_key(name: str) -> bool:
    from ray import serve

    if not _running(name, target.GATEWAY):
        return False
    return bool(serve.get_app_handle(name).was_given_key.remote().result())


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _cause(report: str) -> str:
    """Ray hands over a replica's failure as the text of its traceback."""
    _, found, ours = report.rpartition("OkazuError: ")
    last = report.strip().splitlines()[-1]
    return ours.strip() if found else f"{last.rstrip('.')}. `serve status` shows more."
