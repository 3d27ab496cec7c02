"""A stand-in for as much of BentoCloud's API as a deployment takes, on loopback.

It holds each body to BentoML's own schemas, and refuses a name of anything that it does not have.
"""

import json
import re
import secrets
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from bentoml._internal.cloud.schemas import schemasv1, schemasv2
from bentoml._internal.cloud.schemas.modelschemas import DeploymentStrategy
from bentoml._internal.cloud.schemas.utils import schema_from_object
from cattrs import BaseValidationError

_USER = dict.fromkeys(["name", "email", "first_name", "last_name"], "")
_UPLOAD = {
    **dict.fromkeys(["image_build_status", "upload_status", "upload_finished_reason"], ""),
    **dict.fromkeys(["presigned_upload_url", "presigned_download_url"], ""),
    "transmission_strategy": "proxy",
}
_CREATED = {
    "bento_repositories": schemasv1.CreateBentoRepositorySchema,
    "model_repositories": schemasv1.CreateModelRepositorySchema,
    "bentos": schemasv1.CreateBentoSchema,
    "models": schemasv1.CreateModelSchema,
}


class _Refused(Exception):
    pass


def _require(condition, status, reason):
    if not condition:
        raise _Refused(status, reason)


def _resource(name, **fields):
    times = {"created_at": "2026-01-01T00:00:00Z", "updated_at": None, "deleted_at": None}
    common = {"uid": name, "name": name, "resource_type": "", "labels": [], "description": ""}
    return times | common | fields


class Cloud:
    """`env` logs in to it. `deployments` has the last config of each cluster and name."""

    def __init__(self, known_secrets):
        self.clusters = [
            f"cluster-{secrets.token_hex(3)}" for _ in range(2)
        ]  # None can be guessed.
        self.uploads, self.deployments, self._stored = {}, {}, {}
        self.secrets = dict.fromkeys(known_secrets)

    def answer(self, method, url, token, body):
        path = url.path
        _require(token == "token", 401, "no such token")
        if path.startswith("/api/v2/deployments"):
            [cluster] = parse_qs(url.query).get("cluster", self.clusters[:1])
            return self._deployment(method, cluster, path.rpartition("/")[2], body)
        if path.startswith("/api/v1/org_secrets"):
            return self._secret(method, path.rpartition("/")[2], body)
        if path.endswith("/upload"):
            self.uploads[":".join(path.split("/")[4:7:2])] = len(body)
            self._stored[path.removesuffix("/upload")]["upload_status"] = "success"
            return {}
        if method != "POST":
            found = self._stored.get(re.sub(r"/\w+_upload$", "", path))
            _require(found, 404, "record not found")
            return found
        given = json.loads(body)
        schema_from_object(given, _CREATED[path.rpartition("/")[2]])
        name = given.get("name") or given["version"]
        made = _resource(name, latest_bento=None, latest_model=None, **_UPLOAD) | given
        return self._stored.setdefault(f"{path}/{name}", made)

    def _secret(self, method, name, body):
        if method == "POST":
            name = schema_from_object(json.loads(body), schemasv1.CreateSecretSchema).name
            _require(name not in self.secrets, 400, f"{name} exists already")
        else:
            _require(name in self.secrets, 404, "record not found")
        if method == "PATCH":
            schema_from_object(json.loads(body), schemasv1.UpdateSecretSchema)
        if method != "GET":
            self.secrets[name] = json.loads(body)["content"]
        cluster = _resource(self.clusters[0], organization_name="", creator=_USER)
        return _resource(name, creator=_USER, cluster=cluster, content=self.secrets[name])

    def _deployment(self, method, cluster, name, body):
        _require(cluster in self.clusters, 400, f"there is no cluster {cluster}")
        if method == "POST":
            name = self._checked(body, schemasv2.CreateDeploymentSchema).name
            _require((cluster, name) not in self.deployments, 400, f"{name} exists already")
        else:
            _require((cluster, name) in self.deployments, 404, "record not found")
        if method == "PUT":
            self._checked(body, schemasv2.UpdateDeploymentSchema)
        if method != "GET":
            self.deployments[cluster, name] = json.loads(body)
        config, is_first = self.deployments[cluster, name], cluster == self.clusters[0]
        target = _resource("main", creator=_USER, config=config, bento=self._bento(config["bento"]))
        return _resource(
            name,
            creator=_USER,
            cluster=_resource(cluster, organization_name="", creator=_USER, is_first=is_first),
            status="running",
            kube_namespace="",
            latest_revision=_resource("1", creator=_USER, status="active", targets=[target]),
        )

    def _checked(self, body, schema):
        config = schema_from_object(json.loads(body), schema)
        _require(config.bento in self.uploads, 400, f"{config.bento} was not pushed")
        manifest = self._bento(config.bento)["manifest"]
        _require(set(manifest["models"]) <= self.uploads.keys(), 400, "a model was not pushed")
        _require(set(config.secrets or ()) <= self.secrets.keys(), 400, "there is no such secret")
        for name, service in config.services.items():
            _require(name in [each["name"] for each in manifest["services"]], 400, f"no {name}")
            DeploymentStrategy(service.deployment_strategy or "RollingUpdate")
        return config

    def _bento(self, tag):
        name, _, version = tag.partition(":")
        path = f"/api/v1/bento_repositories/{name}"
        return self._stored[f"{path}/bentos/{version}"] | {"repository": self._stored[path]}


@contextmanager
def bentocloud(*known_secrets):
    cloud = Cloud(known_secrets)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            token = self.headers["X-YATAI-API-TOKEN"]
            try:
                status, reply = 200, cloud.answer(self.command, urlsplit(self.path), token, body)
            except _Refused as error:
                status, reply = error.args
            except (BaseValidationError, ValueError) as error:
                status, reply = 400, repr(error)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_POST = do_PUT = do_PATCH = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        cloud.env = {"BENTO_CLOUD_API_KEY": "token", "BENTO_CLOUD_API_ENDPOINT": url}
        try:
            yield cloud
        finally:
            server.shutdown()
