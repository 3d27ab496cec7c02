from dataclasses import replace

import pytest

from okazu.engines.table import choose_engine, quantized_need
from okazu.errors import OkazuError
from tests.engines.sizes import CPU, GPUS

BF16 = replace(CPU, cpu_flags=frozenset({"avx512_bf16"}))


@pytest.mark.parametrize(
    ("needs", "on_gpu", "on_cpu"),
    [
        (["unquantized weights"], "vllm", "llamacpp"),
        (["GGUF", "a GGUF adapter"], "llamacpp", "llamacpp"),
        ([quantized_need("gptq-4bit")], "vllm", "transformers"),
        ([quantized_need("gptq-4bit-actorder")], "transformers", "transformers"),
        ([quantized_need("bnb-nf4")], "vllm", "transformers"),
        (["unquantized weights", "an encoder-decoder model"], "transformers", "transformers"),
        (["W8A8", "an adapter beyond plain LoRA"], "transformers", "transformers"),
    ],
)
def test_the_first_engine_that_runs_everything_is_chosen(needs, on_gpu, on_cpu):
    assert choose_engine(needs, None, GPUS) == on_gpu
    assert choose_engine(needs, None, CPU) == choose_engine(needs, None, BF16) == on_cpu


def test_vllm_runs_gptq_on_a_cpu_only_by_name_and_with_bf16():
    assert choose_engine(["4-bit GPTQ"], "vllm", BF16) == "vllm"
    with pytest.raises(OkazuError, match=r"4-bit GPTQ on this CPU\. Use the engine transformers"):
        choose_engine(["4-bit GPTQ"], "vllm", CPU)


def test_weights_that_no_engine_runs_here_are_refused():
    with pytest.raises(OkazuError, match="no engine runs other quantized weights on this CPU"):
        choose_engine([quantized_need("fp8")], None, CPU)


def test_an_engine_that_cannot_run_the_weights_names_one_that_can():
    assert choose_engine(["unquantized weights"], "vllm", CPU) == "vllm"
    with pytest.raises(OkazuError, match="Use the engine llamacpp"):
        choose_engine(["GGUF"], "vllm", GPUS)
