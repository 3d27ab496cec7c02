"""Docker Compose: replicas behind nginx, and a script that updates them one at a time."""

import os
from pathlib import Path

from okazu.bundle.containerizing import HEALTH_CHECK
from okazu.bundle.features import CAPTURE, KEYS_FILE, STORAGE, Features, file_name
from okazu.bundle.payload import LONGEST_ANSWER_SECONDS
from okazu.bundle.targets.contract import (
    ANONYMOUS,
    CACHE_VARIABLE,
    CACHE_VOLUME,
    DRAIN_SECONDS,
    FORWARDED_SETTINGS,
    KEY,
    MOUNTS,
    PORT,
    USER,
    DeploySpec,
    Plan,
    Target,
    yaml_text,
)

_NGINX = """\
events {{
    worker_connections 8192;
}}

http {{
    upstream okazu {{
        least_conn;
{servers}
    }}

    server {{
        listen {port};
        # okazu has limits of its own, and refuses in a shape that its clients read.
        client_max_body_size 0;
        # An update reloads nginx, which would close an idle connection just as a client uses it.
        keepalive_timeout 0;

        location / {{
            proxy_pass http://okazu;
            proxy_http_version 1.1;
            proxy_set_header Host $http_host;
            proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
            # Each token goes out as it comes.
            proxy_buffering off;
            proxy_request_buffering off;
            proxy_connect_timeout 2s;
            proxy_read_timeout {timeout}s;
        }}
    }}
}}
"""
# A copy, which an update rewrites.
_LIVE = "/etc/nginx/live.conf"
_UPDATE = """\
# Bring the replicas up to compose.yaml one at a time, while the others answer.
set -eu
cd "$(dirname "$0")"
replicas="{replicas}"

compose() {{ ${{COMPOSE:-docker compose}} "$@"; }}
# It returns once they are healthy. If they never are, the script ends, and the others serve on.
start() {{ compose up --detach --no-deps --wait --wait-timeout {seconds} "$@"; }}
route_without() {{
    sed "/server $1:/d" nginx.conf |
        compose exec -T nginx sh -c 'cat > {live} && nginx -c {live} -s reload'
    sleep 2  # nginx takes a moment to change over.
}}

down=
for replica in $replicas; do
    compose ps --format '{{{{.Health}}}}' "$replica" | grep -qx healthy || down="$down $replica"
done
[ -z "$down" ] || start $down
start --no-recreate nginx
for replica in $replicas; do
    [ "$replica" = "$replicas" ] || route_without "$replica"
    start "$replica"
done
route_without none
"""
_ONE_REPLICA = "A single replica is down while it is updated. Give --replicas 2 to avoid that."


def plan(spec: DeploySpec) -> Plan:
    names = [f"okazu-{index + 1}" for index in range(spec.replicas)]
    nginx = {
        "image": "nginx:stable-alpine",
        "command": [
            "sh",
            "-c",
            f"cp /etc/nginx/nginx.conf {_LIVE} && exec nginx -c {_LIVE} -g 'daemon off;'",
        ],
        "ports": [f"{PORT}:{PORT}"],
        "volumes": ["./nginx.conf:/etc/nginx/nginx.conf:ro"],
        # nginx looks the names up once, so it restarts when a replica is replaced.
        "depends_on": {name: {"condition": "service_healthy", "restart": True} for name in names},
        "restart": "unless-stopped",
        "stop_signal": "SIGQUIT",  # On this one, it finishes its requests.
        "stop_grace_period": f"{DRAIN_SECONDS}s",
    }
    services = {name: _replica(spec, index, name) for index, name in enumerate(names)}
    servers = "\n".join(f"        server {name}:{PORT};" for name in names)
    project = {"name": spec.name, "services": services | {"nginx": nginx}}
    if spec.needs.gpus:
        project["volumes"] = {f"{name}-cache": {} for name in names}
    waiting = 60 + spec.needs.start_seconds
    files = {
        "compose.yaml": yaml_text(project),
        "nginx.conf": _NGINX.format(servers=servers, port=PORT, timeout=LONGEST_ANSWER_SECONDS),
        "update.sh": _UPDATE.format(replicas=" ".join(names), seconds=waiting, live=_LIVE),
    }
    key = f"{KEY}=... " if spec.needs_key else ""
    steps = [
        f"{key}docker compose up --detach  # On a smaller host, set CORES too.",
        f"{key}sh update.sh                # or, if it is running, one replica at a time",
    ]
    features = spec.features
    folders = [folder for folder in (features.capture, features.storage_folder) if folder]
    return Plan(files, steps, [_ONE_REPLICA] if spec.replicas == 1 else [], folders)


def cannot_carry(spec: DeploySpec) -> dict[str, str]:
    """Each change replaces the file of keys, so a replica mounts its whole folder."""
    file = spec.features.keys_file
    if not file or not file.is_file():
        return {}
    file = file.resolve()
    if all(other.name.lstrip(".").startswith(file.name) for other in file.parent.iterdir()):
        return {}
    reason = f"they would see all of {file.parent}. Move {file.name} to a folder of its own."
    return {"keys_file": reason}


def _environment(spec: DeploySpec) -> dict[str, str | None]:
    """With no value, a variable comes from the shell that runs Compose, if it is set there."""
    # `:?` refuses an empty value too.
    key = f"${{{KEY}:?Set it to the key that clients will send.}}" if spec.needs_key else None
    variables: dict[str, str | None] = {ANONYMOUS: "1"} if spec.is_anonymous else {}
    variables[KEY] = key
    for name in ("admin_key", *FORWARDED_SETTINGS):
        if name not in spec.left_out:
            variables[f"OKAZU_{name}".upper()] = None
    for name in spec.features.secrets:
        variables[name] = f"${{{name}:?Set it as it was for okazu deploy.}}"
    return variables | {name: _literal(value) for name, value in spec.features.values.items()}


def _mounts(features: Features) -> tuple[dict[str, str], list[dict[str, object]]]:
    """The variables that name a replica's files and folders, and the volumes behind them."""
    variables: dict[str, str] = {}
    volumes: list[dict[str, object]] = []

    def mount(variable: str, source: Path, name: str, *, read_only: bool = False) -> None:
        variables[variable] = target = f"{MOUNTS}/{name}"
        paths = {"source": _literal(str(source)), "target": target}
        volumes.append({"type": "bind", **paths, "read_only": read_only})

    for variable, file in features.files.items():
        if variable == KEYS_FILE:
            mount(variable, file.resolve().parent, "keys", read_only=True)
            variables[variable] += f"/{_literal(file.resolve().name)}"
        else:
            mount(variable, file, file_name(variable), read_only=True)
    if features.capture:
        mount(CAPTURE, features.capture, "capture")
    if features.storage_folder:
        mount(STORAGE, features.storage_folder, "storage")
    return variables, volumes


def _literal(text: str) -> str:
    return text.replace("$", "$$")


def _replica(spec: DeploySpec, index: int, name: str) -> dict[str, object]:
    needs, (paths, volumes) = spec.needs, _mounts(spec.features)
    environment = _environment(spec) | paths
    resources: dict[str, object] = {
        "limits": {"cpus": f"${{CORES:-{needs.cores}}}", "memory": f"{needs.memory_gib}G"}
    }
    replica: dict[str, object] = {
        "image": spec.image,
        "environment": environment,
        "deploy": {"resources": resources},
        "healthcheck": {
            "test": ["CMD", *HEALTH_CHECK],
            "interval": "10s",
            "start_period": f"{needs.start_seconds}s",
        },
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges"],
        "init": True,
        "restart": "unless-stopped",
        "stop_grace_period": f"{DRAIN_SECONDS}s",
    }
    if volumes:  # As the user who owns those files, and who is to read the captured ones.
        owner = f"{os.getuid()}:{os.getgid()}" if os.getuid() else f"{USER}:{USER}"
        replica["user"] = f"${{RUN_AS:-{owner}}}"
    if needs.gpus:
        # By id, because a count would give every replica the first GPUs.
        ids = [str(index * needs.gpus + each) for each in range(needs.gpus)]
        device = {"driver": "nvidia", "device_ids": ids, "capabilities": ["gpu"]}
        resources["reservations"] = {"devices": [device]}
        replica["shm_size"] = "2G"
        environment[CACHE_VARIABLE] = f"{CACHE_VOLUME}/okazu"
        volumes.append({"type": "volume", "source": f"{name}-cache", "target": CACHE_VOLUME})
    return replica | ({"volumes": volumes} if volumes else {})


TARGET = Target(plan, ("image",), cpu_replicas=2, cannot_carry=cannot_carry)
