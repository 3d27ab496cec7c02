"""`unshare -n python offline.py COMMAND...`: start a server with no network, and ask it.

It reads a JSON list of [model, prompt] from standard input, and prints the greedy answers.
"""

import fcntl
import json
import socket
import struct
import subprocess
import sys
import time

import openai
import psutil

SIOCSIFFLAGS, IFF_UP = 0x8914, 1

with socket.socket() as control:
    fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH14x", b"lo", IFF_UP))
questions = json.load(sys.stdin)
server = psutil.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, stdout=sys.stderr)
client = openai.OpenAI(base_url="http://127.0.0.1:3000/v1", api_key="key", max_retries=0)


def answer(model, prompt):
    messages = [{"role": "user", "content": prompt}]
    fields = {"model": model, "messages": messages, "temperature": 0, "max_tokens": 40}
    return client.chat.completions.create(**fields).choices[0].message.content


try:
    while True:
        try:
            client.models.list()
            break
        except openai.APIConnectionError:
            if server.poll() is not None:
                sys.exit("the server ended")
            time.sleep(0.2)
    answers = [answer(*question) for question in questions]
    engine = next(p for p in server.children(recursive=True) if p.name() == "llama-server")
    libraries = [each.path for each in engine.memory_maps()]
    print(json.dumps({"answers": answers, "uid": engine.uids().real, "libraries": libraries}))
finally:
    for each in [server, *server.children(recursive=True)]:
        each.kill()
