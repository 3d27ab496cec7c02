"""Our kernels against plain NumPy and gguf's own reading of each format, under AddressSanitizer."""

import platform
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

from okazu.engines.installs.llamacpp_build import SOURCES
from okazu.host.hardware import Hardware

pytestmark = pytest.mark.suite("slow")
HARNESS, TOKENS = Path(__file__).parents[1] / "harness", 40
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
# Each build that this CPU can run, and the widest one with its instructions spelt out.
BUILDS = {"avx2": [], "16 lanes": []} if platform.machine() == "x86_64" else {}
for flag, options in {
    "avx_vnni": ["-mavxvnni"],
    "avx512_vnni": ["-mavx512f", "-mavx512bw", "-mavx512vnni"],
}.items():
    BUILDS |= {flag: options} if flag in Hardware.detect().cpu_flags else {}
SCALES_AT = {"Q4_0": [0], "Q8_0": [0], "Q4_K": [0, 2], "Q6_K": [208]}


@pytest.fixture(scope="module", params=BUILDS)
def driver(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    for file in SOURCES:
        shutil.copy(file, folder)
    if request.param == "16 lanes":
        shutil.copy(HARNESS / "panels_plain.h", folder / "panels-x86.h")
    flags = ["-std=c++17", "-O0", "-w", "-fsanitize=address", *AVX2, *BUILDS[request.param]]
    command = ["c++", *flags, "-I", folder, HARNESS / "panels_driver.cpp", "-o", folder / "driver"]
    subprocess.run(command, check=True)
    return folder / "driver"


def results(driver, arguments, *arrays):
    """For all the tokens, once each smaller batch has given the very same for its own."""
    given, env = b"".join(each.tobytes() for each in arrays), {"ASAN_OPTIONS": "detect_leaks=0"}
    command = [driver, *map(str, arguments)]
    done = subprocess.run(command, input=given, env=env, stdout=subprocess.PIPE, check=True)
    found = np.frombuffer(done.stdout, np.float32).reshape(sum(range(TOKENS + 1)), -1)
    whole = found[-TOKENS:]
    assert np.array_equal(found, np.vstack([whole[:count] for count in range(1, TOKENS + 1)]))
    return whole


def assert_product(found, tokens, weights):
    assert np.all(np.abs(found - tokens @ weights.T) <= 1e-5 * (np.abs(tokens) @ np.abs(weights.T)))


def rounded(tokens, block):
    """To 8 bits, with one scale for each block."""
    blocks = tokens.reshape(-1, block)
    top = np.abs(blocks).max(axis=1, keepdims=True)
    steps = np.rint(blocks * (np.float32(127) / np.where(top, top, 1)))
    return (steps * top / 127).reshape(tokens.shape)


@pytest.mark.parametrize("name", SCALES_AT)
@pytest.mark.parametrize(("rows", "blocks"), [(16, 1), (48, 3), (80, 7)])
def test_each_batch_to_40_tokens_gives_the_plain_product(driver, name, rows, blocks):
    kind, draw = gguf.GGMLQuantizationType[name], np.random.default_rng(rows)
    block, size = gguf.GGML_QUANT_SIZES[kind]
    stored = draw.integers(0, 256, (rows, blocks, size), np.uint8)
    # The values at which a sum of 16 bits would first overflow.
    stored[:4] = np.array([0, 255, 127, 128], np.uint8)[:, None, None]
    for at in SCALES_AT[name]:
        stored[..., at : at + 2] = draw.normal(size=(rows, blocks, 1)).astype("<f2").view(np.uint8)
    tokens = draw.normal(size=(TOKENS, blocks * block)).astype(np.float32)
    tokens[1:4] = np.array([0, 3, -3])[:, None]

    found = results(driver, [name, rows, blocks * block, TOKENS], stored, tokens)
    weights = gguf.dequantize(stored.reshape(rows, -1), kind).astype(np.float64)
    assert_product(found, rounded(tokens, block), weights)


@pytest.mark.parametrize("name", ["F32", "F16", "BF16"])
@pytest.mark.parametrize(("rows", "values"), [(32, 8), (96, 136)])
def test_so_it_does_for_unquantized_weights(driver, name, rows, values):
    kind, draw = gguf.GGMLQuantizationType[name], np.random.default_rng(rows)
    stored = gguf.quantize(draw.normal(size=(rows, values)).astype(np.float32), kind)
    tokens = draw.normal(size=(TOKENS, values)).astype(np.float32)
    found = results(driver, [name, rows, values, TOKENS], stored, tokens)
    assert_product(found, tokens, gguf.dequantize(stored, kind).astype(np.float64))


@pytest.mark.parametrize(
    ("heads", "size", "cells", "cap"), [(1, 16, 41, 0), (3, 80, 199, 0), (2, 64, 128, 5)]
)
def test_each_batch_to_40_queries_gives_plain_attention(driver, heads, size, cells, cap):
    draw = np.random.default_rng(cells)
    keys, values = draw.normal(size=(2, cells, heads, size)).astype(np.float16)
    queries = draw.normal(size=(TOKENS, heads, size)) * draw.choice([1, 30], (TOKENS, 1, 1))
    queries, sinks = queries.astype(np.float32), np.float32([-np.inf, 2, 500][:heads])
    # Causal, with a window that leaves the first cells to no query, and a gap.
    age = np.arange(cells - TOKENS, cells)[:, None] - np.arange(cells)
    reads = (age >= 0) & (age < 70) & (np.arange(cells) != cells - 9)
    mask = np.where(reads, 0, -np.inf).astype(np.float16)

    scores = np.einsum("ths,chs->thc", queries, keys, dtype=np.float64) / 4
    scores = (cap * np.tanh(scores / cap) if cap else scores) + mask[:, None]
    total = np.logaddexp(np.logaddexp.reduce(scores, axis=2), sinks)
    expected = np.einsum("thc,chs->ths", np.exp(scores - total[..., None]), values)

    keys[~reads.any(axis=0)] = values[~reads.any(axis=0)] = (
        np.nan
    )  # as an earlier request may leave
    shape = ["attention", TOKENS, heads, size, cells, cap]
    found = results(driver, shape, keys, values, mask, queries, sinks)
    assert np.abs(found - expected.reshape(TOKENS, -1)).max() < 1e-4


def test_gelu_is_ggmls_formula(driver):
    x = np.float32([*np.linspace(-12, 12, 1018), -1e30, -1e4, 0, 1e-30, 1e4, 1e30])
    env = {"ASAN_OPTIONS": "detect_leaks=0"}
    found = np.frombuffer(
        subprocess.check_output([driver, "gelu"], input=x.tobytes(), env=env), "f"
    )
    wide = x.astype(np.float64)
    expected = wide / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (wide + 0.044715 * wide**3)))
    assert found == pytest.approx(expected, rel=1e-5, abs=1e-7)
