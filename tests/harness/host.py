"""A stand-in for a hosted model's API. Like OpenAI's, it refuses wrong keys and unknown fields."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

KEY = "sk-stand-in"
FIELDS = {"model", "messages", "temperature", "max_tokens", "max_completion_tokens"}
FIELDS |= {"response_format", "stop", "seed", "top_p"}


def completion(text, reason="stop"):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": text},
        "finish_reason": reason,
    }
    usage = {"prompt_tokens": 9, "completion_tokens": 3}
    return {"object": "chat.completion", "model": "large", "choices": [choice], "usage": usage}


def error(message):
    return {"error": {"message": message, "type": "invalid_request_error"}}


@contextmanager
def hosted_model(answer):
    """`answer(body)` gives a text, or a status and a reply. `.bodies` has what it was asked."""
    host = SimpleNamespace(bodies=[], answer=answer)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if (sent := self.headers["Authorization"]) != f"Bearer {KEY}":
                found = 401, error(f"Incorrect API key provided: {sent}")
            elif self.path != "/v1/chat/completions" or body["model"] != "large":
                found = 404, error("The model does not exist")
            elif unknown := body.keys() - FIELDS:
                found = 400, error(f"Unrecognized request argument supplied: {unknown.pop()}")
            else:
                host.bodies.append(body)
                found = host.answer(body)
            status, reply = (200, completion(found)) if isinstance(found, str) else found
            self.send_response(status)
            self.send_header("Content-Length", len(content := json.dumps(reply).encode()))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

        def handle_error(self, *_):
            """A client that has given up closes its other connections."""

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        host.url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield host
        finally:
            server.shutdown()
