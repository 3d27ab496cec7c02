import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from okazu.host.gpus import Gpu
from okazu.host.hardware import Hardware
from okazu.host.placement import Demand, place, usable
from okazu.host.toolchain import nvcc_gpus
from tests.harness import nvml
from tests.harness.nvml import A100, GB10, L4, MIB, T4, V100

GIB = 2**30


@pytest.mark.parametrize(
    ("visible", "devices"),
    [
        (None, ["0", "1", "2"]),
        ("1", ["1"]),
        ("", []),
        ("1, 0", ["1", "0"]),
        ("0,-1,1", ["0"]),
        ("GPU-1a", ["1"]),
        ("GPU-", []),
        ("MIG-25bb", ["MIG-25bb"]),
    ],
)
def test_cuda_visible_devices_is_followed(monkeypatch, visible, devices):
    nvml.plug_in(monkeypatch, T4, L4, A100 | {"slices": {2: 9728, 5: 19968}})
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    gpus = Hardware.detect().gpus
    assert [gpu.device for gpu in gpus] == devices
    memory = {"0": 15360, "1": 23034, "2": 9728, "MIG-25bb": 19968}
    assert [gpu.memory // MIB for gpu in gpus] == [memory[each] for each in devices]


def test_a_gpu_that_shares_the_systems_memory_has_that_much(monkeypatch):
    nvml.plug_in(monkeypatch, GB10)
    assert Hardware.detect().gpus[0].memory == psutil.virtual_memory().total


def test_a_driver_that_does_not_answer_is_named(monkeypatch):
    nvml.plug_in(monkeypatch, T4, driver=None)
    hardware = Hardware.detect()
    assert not hardware.gpus
    assert "version mismatch" in hardware.driver_fault


@pytest.mark.parametrize(
    ("release", "oldest", "driver", "names"),
    [
        (12, 70, "535.183.01", ["V100-SXM2-16GB", "T4"]),
        (13, 75, "580.95.05", ["T4"]),
        (13, 75, "535.183.01", []),
    ],
)
def test_llamacpp_is_built_for_the_gpus_that_nvcc_and_the_driver_know(
    monkeypatch, tmp_path, release, oldest, driver, names
):
    nvml.plug_in(monkeypatch, V100, T4, driver=driver)
    for name in ("nvcc", "c++"):
        (tmp_path / name).write_text(f"#!/bin/sh\necho release {release}.0 sm_{oldest} sm_75")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert [gpu.name.split()[1] for gpu in nvcc_gpus(Hardware.detect())] == names


def gpus_of(*free, memory=80):
    return tuple(Gpu("a", memory * GIB, f * GIB, (8, 0), str(i)) for i, f in enumerate(free))


def placed(gpus, **demands):
    asked = {name: Demand(size * GIB, gpus, count) for name, (size, count) in demands.items()}
    return {name: "".join(gpu.device for gpu in own) for name, own in place(asked).items()}


def test_models_go_where_there_is_room():
    assert placed(gpus_of(30, 80), a=(20, 1)) == {"a": "1"}
    assert placed(gpus_of(30, 80), small=(5, 1), large=(20, 1)) == {"small": "0", "large": "1"}
    assert placed(gpus_of(3, 80), small=(5, 1), large=(20, 1)) == {"small": "1", "large": "1"}
    assert placed(gpus_of(80, 80, 80), a=(100, 2), b=(20, 1)) == {"a": "01", "b": "2"}


def test_an_engine_that_spreads_takes_every_gpu_only_when_it_is_alone():
    assert placed(gpus_of(80, 80, 80), a=(5, None)) == {"a": "012"}
    assert placed(gpus_of(80, 80, 80), a=(100, None), b=(5, None)) == {"a": "01", "b": "2"}


@given(
    st.lists(st.integers(0, 80), min_size=1, max_size=8),
    st.lists(st.tuples(st.integers(1, 200), st.none() | st.integers(1, 4)), min_size=1, max_size=6),
)
def test_no_gpu_is_ever_promised_more_than_it_has_free(free, wanted):
    gpus = gpus_of(*free)
    demands = {str(i): Demand(size * GIB, gpus, count) for i, (size, count) in enumerate(wanted)}
    parts = place(demands)
    for gpu in gpus:
        given_out = [e.free for own in parts.values() for e in own if e.device == gpu.device]
        assert sum(given_out) <= usable(gpu, len(given_out)) <= gpu.free
    for name, demand in demands.items():
        assert len(parts[name]) == min(demand.count or len(parts[name]), len(gpus)) > 0
