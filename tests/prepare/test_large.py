import json
import os
import shutil
import struct
import time
from contextlib import suppress

import psutil
import pytest

from okazu.engines import vllm
from okazu.host.hardware import Hardware
from okazu.settings import load_settings
from tests.harness.processes import OKAZU
from tests.harness.projects import declare

SIZE = 4 * 10**9


def memory_of(process):
    total = 0
    with suppress(psutil.Error):
        for each in [process, *process.children(recursive=True)]:
            total += each.memory_info().rss
    return total


@pytest.mark.suite("stress")
def test_a_4_gb_model_is_imported_in_500_mb_and_stored_once(tmp_path, tiny):
    source = shutil.copytree(tiny / "model", tmp_path / "source")
    tensor = {"dtype": "F32", "shape": [SIZE // 4], "data_offsets": [0, SIZE]}
    header = json.dumps({"weight": tensor}).encode()
    with (source / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(8 + len(header) + SIZE)
    declaration = f"source: {source}\nengine: vllm"
    project = declare(tmp_path / "project", models_m=declaration, models_twin=declaration)
    vllm.install(load_settings(), Hardware.detect())  # An install is no part of an import.

    env = os.environ | {"BENTOML_HOME": str(tmp_path / "home")}
    process, peak = psutil.Popen([OKAZU, "prepare"], cwd=project, env=env), 0
    while process.poll() is None:
        peak = max(peak, memory_of(process))
        time.sleep(0.02)
    files = {s.st_ino: s.st_size for s in map(os.stat, (tmp_path / "home").rglob("*"))}
    shutil.rmtree(tmp_path / "home")
    print(f"peak: {peak / 1e6:.0f} MB")
    assert process.returncode == 0
    assert 50e6 < peak < 500e6
    assert SIZE < sum(files.values()) < SIZE * 1.01
