"""A real Ray cluster on this machine. Each node has a model store of its own."""

import secrets
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from okazu.bundle.targets.ray import QUIET
from okazu.settings import load_settings
from tests.harness.processes import Server, free_port, is_gone, okazu, run, started, until

RAY = Path(sys.executable).with_name("ray")


class Cluster(Server):
    def __init__(self, folder, stack, env):
        super().__init__(None, free_port(), None, "none")
        self.folder, self._stack, self.nodes = folder, stack, []
        self.address = f"127.0.0.2:{free_port()}"
        # Without this file the head asks the clouds' metadata addresses where it is.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = {**QUIET, **env, "HOME": folder, "OKAZU_HOME": load_settings().home}
        self.env["RAY_TMPDIR"] = folder
        self.env["RAY_AUTH_TOKEN"] = secrets.token_hex()

    def add_node(self, cpus=2, dashboard=False):
        command = [RAY, "start", "--block", "--num-cpus", cpus, "--memory", 8 * 2**30]
        command += ["--object-store-memory", 2**28, "--disable-usage-stats"]
        command += ["--dashboard-agent-listen-port", 0, "--min-worker-port", 0]
        command += ["--max-worker-port", 0]
        # For 127.0.0.1 it would take the machine's outward address.
        command += ["--node-ip-address", f"127.0.0.{2 + len(self.nodes)}"]
        if self.nodes:
            command += ["--address", self.address]
        else:
            command += ["--head", "--port", self.address.partition(":")[2]]
            command += ["--dashboard-port", free_port(), "--ray-client-server-port", free_port()]
            self.dashboard = f"http://127.0.0.1:{command[-3]}"
            command += ["--include-dashboard", dashboard]
        home = self.folder / f"store-{len(self.nodes)}"
        env = self.env | {"BENTOML_HOME": home, "PYTHONUNBUFFERED": 1}
        node = self._stack.enter_context(started(self.folder, command, 0, wait=False, **env))
        self._stack.callback(self.kill, node)
        until(lambda: "--block" in node.log or node.process.poll() is not None, 120)
        assert node.process.poll() is None, node.log
        node.store = home / "models"
        self.nodes.append(node)
        return node

    def deploy(self, project, *options, command=okazu, **env):
        self.key = str(env.get("OKAZU_API_KEY", "none"))
        self.client.api_key = self.key
        place = ["--address", self.address, "--port", self.url.rpartition(":")[2]]
        return command(project, "deploy", "ray", *place, *options, **self.env | env)

    def serve(self, folder, *arguments):
        """Ray's own `serve` command."""
        return run(folder, RAY.with_name("serve"), *arguments, "-a", self.dashboard, **self.env)

    def shutdown(self):
        self.serve(self.folder, "shutdown", "-y")

    def kill(self, node):
        """As a power cut would."""
        with suppress(psutil.NoSuchProcess):
            family = node.family()
            for each in family:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            node.process.wait()
            until(lambda: all(map(is_gone, family)))

    @property
    def alive(self):
        return [node for node in self.nodes if node.process.poll() is None]

    def family(self):
        return [process for node in self.alive for process in node.family()]

    @property
    def log(self):
        files = self.folder.glob("ray/session_latest/logs/worker-*.err")
        return "".join(each.read_text() for each in files)


@contextmanager
def ray_cluster(*cpus, dashboard=False, **env):
    """A node for each count of CPUs. The first is the head."""
    # Ray's sockets are in this folder, and their paths must be short.
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp") as folder, ExitStack() as stack:
        cluster = Cluster(Path(folder), stack, env)
        stack.callback(cluster.client.close)
        for count in cpus:
            cluster.add_node(count, dashboard)
        try:
            yield cluster
        except BaseException:
            print(cluster.log[-20_000:])
            raise
