"""Stands in for the Python of vLLM's environment. It notes how it was started, beside itself.

Files beside it steer it: `cache` has the tokens that its cache holds, it does not start while
`compiling` is there, and a prompt that starts with token 7 waits, on no core, while `reading` is.
"""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingUnixStreamServer

HERE, FLAGS = Path(sys.argv[0]).parent, dict(zip(sys.argv, sys.argv[1:], strict=False))
CONFIG = json.loads(Path(FLAGS["--model"], "config.json").read_text())
CACHE = int((HERE / "cache").read_text())
LONGEST = min(CACHE, CONFIG.get("max_position_embeddings", CACHE))
CONTEXT = int(FLAGS["--max-model-len"].replace("auto", str(LONGEST)))
METRICS = f"""# TYPE vllm:cache_config_info gauge
vllm:cache_config_info{{engine="0",kv_cache_max_concurrency="{CACHE / CONTEXT}"}} 1.0
"""


def wait_while(name):
    while (HERE / name).exists():
        time.sleep(0.02)


def refusal(path, body):
    if path == "/v1/load_lora_adapter":
        rank = json.loads(Path(body["lora_path"], "adapter_config.json").read_text())["r"]
        if "--enable-lora" not in FLAGS or "VLLM_ALLOW_RUNTIME_LORA_UPDATING" not in os.environ:
            return "Not Found"
        if rank > int(FLAGS["--max-lora-rank"]):
            return f"LoRA rank {rank} is greater than max_lora_rank"
    return "List should have at most 4 items" if len(body.get("stop") or ()) > 4 else None


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if message := refusal(self.path, body):
            self.reply(json.dumps({"error": message}), 400)
        elif self.path == "/metrics":
            self.reply("" if "--disable-log-stats" in sys.argv else METRICS)
        elif self.path == "/tokenize":
            self.reply(json.dumps({"tokens": [1], "max_model_len": CONTEXT}))
        elif self.path == "/v1/completions":
            if body["prompt"][0] == 7:
                wait_while("reading")
            usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": 1}
            chunk = {"choices": [{"text": "a", "finish_reason": "length"}], "usage": usage}
            self.reply(f"data: {json.dumps(chunk)}\n\n")
        else:
            self.reply("{}")

    do_POST = do_GET

    def reply(self, text, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


class Server(ThreadingUnixStreamServer):
    request_queue_size = 512


record = json.dumps({"args": sys.argv[1:], "env": dict(os.environ)})
with (HERE / f"{Path(FLAGS['--model']).parent.name}.jsonl").open("a") as starts:
    starts.write(record + "\n")
wait_while("compiling")
Server(FLAGS["--uds"], Handler).serve_forever()
