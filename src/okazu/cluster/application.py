"""The application: one gateway on the head node, in front of the replicas."""

import secrets
from collections.abc import Mapping
from typing import Any

from ray import serve

from okazu.bundle.exports import Export
from okazu.bundle.targets.ray import GATEWAY, REPLICA
from okazu.cluster.gateway import Gateway
from okazu.cluster.replica import Replica


def ray_application(args: Mapping[str, Any]) -> Any:
    """What a Serve config imports. It sets the deployments' options itself."""
    return assembled(args, {GATEWAY: {}, REPLICA: {}})


def assembled(args: Mapping[str, Any], options: Mapping[str, Mapping[str, Any]]) -> Any:
    export, deploy = Export(args["bento"], args["digest"]), secrets.token_hex(8)
    settings = args.get("settings") or {}
    replica = serve.deployment(Replica, name=REPLICA, **options[REPLICA])
    gateway = serve.deployment(serve.ingress()(Gateway), name=GATEWAY, **options[GATEWAY])
    return gateway.bind(replica.bind(export, settings, deploy), export, settings, deploy)
