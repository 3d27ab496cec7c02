import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

OKAZU = str(Path(sys.executable).with_name("okazu"))
BENTOML = str(Path(sys.executable).with_name("bentoml"))
# Long enough for a first run, which builds llama.cpp.
_LIMIT_SECONDS = 1500


def run(folder, *command, status=0, stdin="", **env):
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=os.environ | {name: str(value) for name, value in env.items()},
        input=stdin,
        capture_output=True,
        text=True,
        timeout=_LIMIT_SECONDS,
    )
    assert done.returncode in (status if isinstance(status, tuple) else [status]), (
        done.stdout + done.stderr
    )
    assert "Traceback" not in done.stdout + done.stderr, done.stdout + done.stderr
    return done


def okazu(folder, *arguments, **options):
    return run(folder, OKAZU, *arguments, **options)


def refusal(folder, *arguments, **env):
    """The one error of a command that must fail."""
    return only_error(okazu(folder, *arguments, status=1, **env).stderr)


def only_error(stderr):
    assert f"\n{stderr}".count("\nError: ") == 1, stderr
    return stderr.partition("Error: ")[2]


def offline(folder, questions, *command, unshare="-rn", **env):
    """What `offline.py` reports of the server that this command starts."""
    script = Path(__file__).with_name("offline.py")
    arguments = ["unshare", unshare, sys.executable, "-P", script, *command]
    return json.loads(run(folder, *arguments, stdin=json.dumps(questions), **env).stdout)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def until(condition, seconds=30, every=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(every)
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def samples_in(metrics, name):
    families = text_string_to_metric_families(metrics)
    return [each for family in families for each in family.samples if each.name == name]


def total(samples, **labels):
    assert samples, "there is no such metric"
    return sum(each.value for each in samples if labels.items() <= each.labels.items())


class Server:
    """It is plain HTTP. `verify=False` spares each client the reading of certificates."""

    replicas = 1

    def __init__(self, process, port, log, key):
        self.process, self._log = process, log
        self.url, self.key = f"http://127.0.0.1:{port}", key
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(verify=False),
        )

    def close(self):
        self.client.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def family(self):
        return [self.process, *self.process.children(recursive=True)]

    def engine(self):
        return next(each for each in self.family() if each.name() == "llama-server")

    def computing(self):
        """The engine's process that is at work now. vLLM keeps it below its server."""
        before = {each: each.cpu_times().user for each in self.family()}
        time.sleep(0.3)
        return max(before, key=lambda each: each.cpu_times().user - before[each])

    def worker(self):
        [worker] = self.process.children()
        return worker

    def status(self, route):
        with suppress(httpx.TransportError):
            return httpx.get(self.url + route, verify=False).status_code

    def call(self, method, route, body=None, key=None, **options):
        headers = {"Authorization": f"Bearer {key or self.key}"} | options.pop("headers", {})
        return httpx.request(
            method,
            self.url + route,
            json=body,
            headers=headers,
            timeout=120,
            verify=False,
            **options,
        )

    def post(self, route, **body):
        reply = self.call("POST", route, body)
        assert reply.status_code == 200, reply.text
        return reply

    def samples(self, name):
        return samples_in(self.call("GET", "/metrics").text, name)

    def metric(self, name, **labels):
        return total(self.samples(name), **labels)

    def ready(self):
        assert self.process.poll() is None, self.log
        return self.status("/readyz") == 200

    def ask(self, model, prompt, **fields):
        fields = {"temperature": 0, "max_tokens": 40} | fields
        messages = [{"role": "user", "content": prompt}]
        return self.client.chat.completions.create(model=model, messages=messages, **fields)

    def answer(self, model, prompt, **fields):
        return self.ask(model, prompt, **fields).choices[0].message.content


def serving(folder, *arguments, program=OKAZU, **options):
    port = free_port()
    command = [program, "serve", *arguments, "--host", "127.0.0.1", "--port", port]
    return started(folder, command, port, **options)


@contextmanager
def started(folder, command, port, wait=True, **env):
    with tempfile.NamedTemporaryFile() as log:
        process = psutil.Popen(
            list(map(str, command)),
            cwd=folder,
            env=os.environ | {name: str(value) for name, value in env.items()},
            stdout=log,
            stderr=log,
        )
        server = Server(process, port, log, env.get("OKAZU_API_KEY", "none").split(",")[0])
        try:
            if wait:
                until(server.ready, _LIMIT_SECONDS)
            yield server
        finally:
            server.close()
            _stop(server)
            print(server.log)


def _stop(server):
    if server.process.poll() is None:
        family = server.family()
        server.process.terminate()
        with suppress(AssertionError):
            until(lambda: all(map(is_gone, family)))
        left = [each for each in family if not is_gone(each)]
        for each in left:
            each.kill()
        server.process.wait()
        assert not left, f"SIGTERM left {left} running:\n{server.log}"
