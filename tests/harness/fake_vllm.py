"""Stands in for the Python of vLLM's environment. It notes how it was started, beside itself.

With `--max-model-len auto` it shortens the context to 3,000 tokens, as vLLM does on a full GPU.
"""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingUnixStreamServer

FLAGS = dict(zip(sys.argv, sys.argv[1:], strict=False))
CONTEXT = int(FLAGS["--max-model-len"].replace("auto", "3000"))


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        if self.path == "/tokenize":
            self.wfile.write(json.dumps({"tokens": [1], "max_model_len": CONTEXT}).encode())
        elif self.path.startswith("/v1/"):
            usage = {"prompt_tokens": 1, "completion_tokens": 1}
            chunk = {"choices": [{"text": "a", "finish_reason": "length"}], "usage": usage}
            self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


record = json.dumps({"args": sys.argv[1:], "env": dict(os.environ)})
Path(sys.argv[0]).with_name(Path(FLAGS["--model"]).parent.name + ".json").write_text(record)
ThreadingUnixStreamServer(FLAGS["--uds"], Handler).serve_forever()
