import csv
import json
from collections import Counter
from statistics import mean, stdev

import pytest

from okazu.bench.figures import Level, highest_within
from okazu.bench.load import Load
from okazu.bench.running import levels_of
from okazu.bench.sending import Timing
from tests.harness.commands import okazu, refusal
from tests.harness.inprocess import hosting
from tests.harness.stubs import stub_project


def test_a_load_follows_its_seed_its_spreads_its_rate_and_its_mix():
    load = Load(["a", "b", "c"], 3000, rate=10, mix="zipf")
    asks = load.asks()
    assert asks == load.asks() != Load(["a", "b", "c"], 3000, rate=10, mix="zipf", seed=1).asks()
    inputs, outputs = [len(ask.prompt.split()) for ask in asks], [ask.max_tokens for ask in asks]
    found = [mean(inputs), stdev(inputs), mean(outputs), stdev(outputs), asks[-1].at]
    assert found == pytest.approx([200, 40, 100, 10, 300], rel=0.06)
    counts = Counter(ask.model for ask in asks)
    assert [counts["a"] / counts[name] for name in "bc"] == pytest.approx([2, 3], rel=0.15)


def test_a_level_has_a_request_for_each_user():
    levels = levels_of(Load(["a"], 0), [2, 32], [], requests=8)
    assert [each.requests for each in levels] == [8, 32]


def test_the_figures_are_as_defined_and_leave_failures_out():
    def level(users, slowest, *more):
        timings = [Timing("a", 0, 1, 3, 3, 9, 5), Timing("a", 1, 2, slowest, slowest, 9, 3), *more]
        return Level(Load(["a"], len(timings), users), timings)

    failing = level(4, 4, Timing("a", 0, ended=0.1, error="429"))
    row, summary = failing.row("x"), failing.llmperf_summary("x")
    assert (row["tokens_per_s"], row["errors"], row["ttft_s_p50"]) == (8 / 5, 1, 1.5)
    assert (row["itl_s_min"], row["itl_s_max"], row["latency_s_min"]) == (0.5, 1, 3)
    assert summary["results_inter_token_latency_s_min"] == 3 / 5
    assert summary["results_error_code_frequency"] == "{'429': 1}"
    rows = [each.row("x") for each in (level(1, 4), level(2, 9), failing)]
    for most, users in ((3, None), (5, 1), (99, 2)):
        assert (highest_within(rows, {"latency_s": most}) or {}).get("concurrency") == users


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    project = stub_project(tmp_path_factory.mktemp("bench"))
    with hosting(project, FAKE_TOKEN_SECONDS=0.01, OKAZU_API_KEY="key") as server:
        yield server


@pytest.mark.parametrize("plot", [False, pytest.param(True, marks=pytest.mark.suite("slow"))])
def test_runs_are_written_for_llmperfs_readers_and_drawn_together(server, tmp_path, plot):
    command = [tmp_path, "bench", server.url, "--output", "5", "--label", "a", "--json"]
    assert "Set OKAZU_API_KEY" in refusal(*command)
    command += ["--key-env", "OKAZU_API_KEY"]
    first = okazu(
        *command,
        "-c",
        "1,4",
        "--mix",
        "zipf",
        "--max-latency",
        60,
        "--no-plot",
        OKAZU_API_KEY="key",
    )
    assert json.loads(first.stdout)["highest_within_target"] == 4
    assert server.metric("okazu_requests_total", adapter="support") > 0
    command += [] if plot else ["--no-plot"]
    okazu(
        *command, "--rate", 50, "-n", 5, "--chat", "--max-ttft", 1e-6, status=1, OKAZU_API_KEY="key"
    )
    summary = json.loads((tmp_path / "bench/a_200_5_4_summary.json").read_text())
    assert (summary["num_concurrent_requests"], summary["results_num_completed_requests"]) == (4, 8)
    assert summary["results_number_output_tokens_quantiles_p99"] == 5
    [row] = csv.DictReader((tmp_path / "bench/a-2.csv").read_text().splitlines())
    assert (row["rate"], row["requests"], row["errors"]) == ("50.0", "5", "0")
    pictures = [file.read_bytes()[:4] for file in tmp_path.glob("bench/plot.png")]
    assert pictures == [b"\x89PNG"] * plot
