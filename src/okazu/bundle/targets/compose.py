"""Docker Compose: replicas behind nginx."""

from okazu.bundle.containerizing import HEALTH_CHECK
from okazu.bundle.payload import LONGEST_ANSWER_SECONDS
from okazu.bundle.targets.contract import (
    ANONYMOUS,
    DRAIN_SECONDS,
    FORWARDED_SETTINGS,
    KEY,
    PORT,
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


def plan(spec: DeploySpec) -> Plan:
    names = [f"okazu-{index + 1}" for index in range(spec.replicas)]
    nginx = {
        "image": "nginx:stable-alpine",
        "ports": [f"{PORT}:{PORT}"],
        "volumes": ["./nginx.conf:/etc/nginx/nginx.conf:ro"],
        # nginx looks the names up once, so it restarts when a replica is replaced.
        "depends_on": {name: {"condition": "service_healthy", "restart": True} for name in names},
        "restart": "unless-stopped",
        "stop_grace_period": f"{DRAIN_SECONDS}s",
    }
    services = {name: _replica(spec, index) for index, name in enumerate(names)}
    servers = "\n".join(f"        server {name}:{PORT};" for name in names)
    files = {
        "compose.yaml": yaml_text({"name": spec.name, "services": services | {"nginx": nginx}}),
        "nginx.conf": _NGINX.format(servers=servers, port=PORT, timeout=LONGEST_ANSWER_SECONDS),
    }
    key = "" if spec.is_anonymous else f"{KEY}=... "
    start = f"{key}docker compose up --detach  # On a smaller host, set CORES too."
    return Plan(files, [start])


def _replica(spec: DeploySpec, index: int) -> dict[str, object]:
    needs = spec.needs
    resources: dict[str, object] = {
        "limits": {"cpus": f"${{CORES:-{needs.cores}}}", "memory": f"{needs.memory_gib}G"}
    }
    # `:?` refuses an empty key too.
    keyed = {KEY: f"${{{KEY}:?Set it to the key that clients will send.}}"}
    access: dict[str, str | None] = {ANONYMOUS: "1", KEY: None} if spec.is_anonymous else {**keyed}
    replica: dict[str, object] = {
        "image": spec.image,
        "environment": access
        # With no value, each comes from the shell that runs Compose, if it is set there.
        | dict.fromkeys(f"OKAZU_{name}".upper() for name in ("admin_key", *FORWARDED_SETTINGS)),
        "deploy": {"resources": resources},
        "healthcheck": {
            "test": ["CMD", *HEALTH_CHECK],
            "interval": "10s",
            "start_period": f"{needs.start_seconds}s",
        },
        "init": True,
        "restart": "unless-stopped",
        "stop_grace_period": f"{DRAIN_SECONDS}s",
    }
    if needs.gpus:
        # By id, because a count would give every replica the first GPUs.
        ids = [str(index * needs.gpus + each) for each in range(needs.gpus)]
        device = {"driver": "nvidia", "device_ids": ids, "capabilities": ["gpu"]}
        resources["reservations"] = {"devices": [device]}
        replica["shm_size"] = "2G"
    return replica


TARGET = Target(plan, ("image",), cpu_replicas=2)
