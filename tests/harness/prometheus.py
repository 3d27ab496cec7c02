"""A real Prometheus that scrapes servers on loopback."""

import shutil
from contextlib import contextmanager

import yaml

from okazu.engines.installs.folders import filled
from okazu.settings import load_settings
from tests.harness.processes import free_port, run, started, until


def program(name):
    """From the PATH, or else from Debian's package, unpacked so that no service starts."""

    def unpack(folder):
        run(folder, "apt-get", "download", "prometheus")
        [package] = folder.glob("*.deb")
        run(folder, "dpkg-deb", "--extract", package, folder)
        package.unlink()

    home = load_settings().home
    return shutil.which(name) or filled(home / "tests-prometheus", unpack) / "usr/bin" / name


class Prometheus:
    def __init__(self, server):
        self._server = server

    def get(self, route, **params):
        reply = self._server.call("GET", f"/api/v1/{route}", params=params)
        assert reply.is_success, reply.text
        return reply.json()["data"]

    def query(self, text):
        """Each series' labels and value."""
        return [
            (s["metric"], float(s["value"][1])) for s in self.get("query", query=text)["result"]
        ]

    def rules(self):
        return [rule for group in self.get("rules")["groups"] for rule in group["rules"]]

    def firing(self):
        return [alert for alert in self.get("alerts")["alerts"] if alert["state"] == "firing"]


@contextmanager
def scraping(folder, jobs, rules, key):
    """`jobs` has the URLs of each job's servers."""
    scrapes = [
        {
            "job_name": job,
            "authorization": {"credentials": key},
            "static_configs": [{"targets": [url.removeprefix("http://") for url in urls]}],
        }
        for job, urls in jobs.items()
    ]
    pace = {"scrape_interval": "2s", "evaluation_interval": "1s"}
    config = {"global": pace, "rule_files": [str(rules)], "scrape_configs": scrapes}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    port = free_port()
    command = [program("prometheus"), f"--web.listen-address=127.0.0.1:{port}"]
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with started(folder, command, port, wait=False) as server:
        until(lambda: server.status("/-/ready") == 200, 60)
        yield Prometheus(server)
