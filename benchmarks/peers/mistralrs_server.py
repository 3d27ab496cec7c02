"""mistral.rs's Python package, which has no server, behind one: `SCRIPT PORT MODEL.gguf`.

Only its streamed chats run side by side, so a template that adds nothing makes them completions.
"""

import json
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from mistralrs import ChatCompletionRequest, Runner, Which


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        messages, count = [{"role": "user", "content": body["prompt"]}], body["max_tokens"]
        fields = {"max_tokens": count, "top_k": 1, "ignore_eos": True, "stream": True}
        with sending:  # Version 0.9.5 fails on a CPU when it reads two prompts in one step.
            chunks = runner.send_chat_completion_request(
                ChatCompletionRequest(messages, "default", **fields)
            )
            first = next(chunks)
        *_, last = first, *chunks
        assert last.choices[0].finish_reason == "length"
        usage = {"prompt_tokens": len(body["prompt"].split()), "completion_tokens": count}
        reply = {"choices": [{"text": " ", "finish_reason": "length"}], "usage": usage}
        self.do_GET()
        self.wfile.write(f"data: {json.dumps(reply)}\n\n".encode())


file, sending = Path(sys.argv[2]), threading.Lock()
with tempfile.NamedTemporaryFile("w", suffix=".jinja") as template:
    print("{{ messages[0].content }}", end="", file=template, flush=True)
    model = Which.GGUF(str(file.parent), file.name)
    runner = Runner(model, max_seqs=8, token_source="none", jinja_explicit=template.name)
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
