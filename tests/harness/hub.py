"""A stand-in for the Hub on loopback, for what the real one cannot be asked to do in a test."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT, TOKEN = "c0ffee00" * 5, "hf_accepted"


@contextmanager
def hub(repositories, halfway=lambda: None, lists_sizes=True):
    """Serves {id: folder}. Ids with "gated" need TOKEN. Yields its URL and the requests so far.

    A data set's id starts with "datasets/". It calls `halfway` in the middle of each file.
    """
    requests = []
    pattern = r"/(?:api/models/|api/)?((?:datasets/)?[\w-]+/[\w-]+)(?:/resolve/\w+/(.+))?"

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked = re.match(pattern, self.path)
            repo, file = asked.groups() if asked else (None, None)
            if repo not in repositories:
                self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
            elif not file:
                top = repositories[repo]
                names = [
                    {"rfilename": str(path.relative_to(top)), "size": path.stat().st_size}
                    for path in filter(Path.is_file, top.rglob("*"))
                ]
                names = names if lists_sizes else [{"rfilename": n["rfilename"]} for n in names]
                self.reply(200, json.dumps({"id": repo, "sha": COMMIT, "siblings": names}).encode())
            elif "gated" in repo and self.headers["Authorization"] != f"Bearer {TOKEN}":
                self.reply(401, b"{}", {"X-Error-Code": "GatedRepo"})
            else:
                content = (repositories[repo] / file).read_bytes()
                tag = f'"{hashlib.sha256(content).hexdigest()}"'
                self.reply(200, content, {"X-Repo-Commit": COMMIT, "ETag": tag})

        do_HEAD = do_GET

        def reply(self, status, body, headers=()):
            self.send_response(status)
            for name, value in (dict(headers) | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body[: len(body) // 2])
                if "ETag" in headers:
                    halfway()
                self.wfile.write(body[len(body) // 2 :])

        def log_message(self, *_):
            requests.append(self.requestline)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
