"""Stands in for llama-server: healthy, and well on the base, but it dies on any adapter."""

import json
import os
import socketserver
import sys
from http.server import BaseHTTPRequestHandler


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response_only(200)
        self.end_headers()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if body["lora"][0]["scale"]:
            print("error: the adapter kernel failed", flush=True)
            os._exit(1)
        self.do_GET()
        usage = {"prompt_tokens": 1, "completion_tokens": 1}
        chunk = {"choices": [{"text": "a", "finish_reason": "length"}], "usage": usage}
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())


socketserver.UnixStreamServer(sys.argv[sys.argv.index("--host") + 1], Handler).serve_forever()
