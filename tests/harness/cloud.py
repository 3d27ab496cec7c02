"""A stand-in for as much of BentoCloud's API as a deployment takes, on loopback."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

_USER = dict.fromkeys(["name", "email", "first_name", "last_name"], "")


def _resource(name, **fields):
    times = {"created_at": "2026-01-01T00:00:00Z", "updated_at": None, "deleted_at": None}
    common = {"uid": name, "name": name, "resource_type": "", "labels": [], "description": ""}
    return times | common | fields


_CLUSTER = _resource("default", organization_name="", creator=_USER, is_first=True)
_UPLOAD = {
    **dict.fromkeys(["image_build_status", "upload_status", "upload_finished_reason"], ""),
    **dict.fromkeys(["presigned_upload_url", "presigned_download_url"], ""),
    "transmission_strategy": "proxy",
}


@contextmanager
def bentocloud():
    """Yields the variables that log in to it, the sizes of the uploads, and the deployments."""
    seen, stored = SimpleNamespace(uploads={}, deployments={}), {}

    def answer(method, path, body):
        if path.endswith("/upload"):
            seen.uploads[":".join(path.split("/")[4:7:2])] = len(body)
            stored[path.removesuffix("/upload")]["upload_status"] = "success"
            return {}
        if path == "/api/v1/clusters":
            return {"start": 0, "count": 1, "total": 1, "items": [_CLUSTER]}
        if method == "GET" or path.endswith("_upload"):
            return stored.get(re.sub(r"/\w+_upload$", "", path))
        given = json.loads(body)
        if path.startswith("/api/v2/deployments"):
            name = given.get("name") or path.rpartition("/")[2]
            seen.deployments[name] = given
            fields = {"status": "running", "kube_namespace": "", "latest_revision": None}
            made = _resource(name, creator=_USER, cluster=_CLUSTER, urls=[], **fields)
            stored[f"/api/v2/deployments/{name}"] = made
            return made
        name = given.get("name") or given["version"]
        made = _resource(name, latest_bento=None, latest_model=None, **_UPLOAD) | given
        stored[f"{path}/{name}"] = made
        return made

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = answer(self.command, self.path.partition("?")[0], body)
            self.send_response(404 if reply is None else 200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_POST = do_PUT = do_PATCH = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        seen.env = {"BENTO_CLOUD_API_KEY": "token", "BENTO_CLOUD_API_ENDPOINT": url}
        try:
            yield seen
        finally:
            server.shutdown()
