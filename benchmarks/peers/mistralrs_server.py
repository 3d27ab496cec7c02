"""mistral.rs's Python package, which has no server, behind one: `SCRIPT PORT MODEL.gguf`."""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from mistralrs import CompletionRequest, Runner, Which


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        fields = {"prompt": body["prompt"], "max_tokens": body["max_tokens"], "ignore_eos": True}
        reply = runner.send_completion_request(
            CompletionRequest(model="default", top_k=1, **fields)
        )
        usage = {
            name: getattr(reply.usage, name) for name in ("prompt_tokens", "completion_tokens")
        }
        choice = {"text": reply.choices[0].text or " ", "finish_reason": "length"}
        self.do_GET()
        self.wfile.write(f"data: {json.dumps({'choices': [choice], 'usage': usage})}\n\n".encode())


file = Path(sys.argv[2])
runner = Runner(Which.GGUF(str(file.parent), file.name), max_seqs=8, token_source="none")
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
