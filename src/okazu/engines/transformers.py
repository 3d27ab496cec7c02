"""transformers with PEFT, for what the other engines cannot run. It does not batch."""

import json
import uuid
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing, contextmanager
from functools import partial
from pathlib import Path

from okazu.engines.contract import (
    NEUTRAL_SAMPLING,
    Capacity,
    Launch,
    ServedAdapter,
    ServedModel,
    declared_context,
    neighbourly,
)
from okazu.engines.engine import ANYWHERE, Engine
from okazu.engines.installs.environments import TRANSFORMERS, gpus_for, transformers_python
from okazu.engines.installs.folders import is_complete
from okazu.engines.installs.images import environment_image
from okazu.engines.labels import NextTokens, Tokens
from okazu.engines.reasoning import counted, parted, special_tokens
from okazu.engines.session import Passage, Scores, Session
from okazu.engines.sizing import GIB
from okazu.engines.wire import as_completion, content_logprobs, request_body
from okazu.errors import OkazuError
from okazu.generation import Chat, Event, GenerationRequest, Prompt
from okazu.host.child import OFFLINE, torch_instructions
from okazu.host.hardware import Hardware
from okazu.host.toolchain import torch_gpus
from okazu.progress import size_text
from okazu.settings import Settings

_SERVER = Path(__file__).with_name("transformers_server.py")

# Left alone, GPTQModel fails to import on two cores, and compiles kernels at each start. PyTorch
# would build some of its own with Triton, which needs a compiler.
ENV = OFFLINE | {
    "GPTQMODEL_CPU_WORKERS": "2",
    "TORCH_COMPILE_DISABLE": "1",
    "TORCH_DISABLE_NATIVE_JIT": "1",
}


def install(settings: Settings, hardware: Hardware) -> Path:
    return transformers_python(settings, hardware)


def installed(settings: Settings, hardware: Hardware) -> Path | None:
    folder = TRANSFORMERS.on(hardware).folder(settings)
    is_there = settings.transformers_python or is_complete(folder)
    return install(settings, hardware) if is_there else None


def version(settings: Settings, hardware: Hardware) -> str:
    return str(settings.transformers_python or TRANSFORMERS.version("transformers"))


def vector_instructions(program: Path, hardware: Hardware) -> list[str]:
    return [] if torch_gpus(hardware) else torch_instructions(program)


def launch(model: ServedModel, hardware: Hardware, socket: Path) -> Launch:
    options = model.options
    context = declared_context(model) or model.facts.context_length
    memory = sum(gpu.free for gpu in hardware.gpus) + hardware.memory * hardware.share
    dtype = options.dtype
    if dtype == "auto" and not hardware.gpus and not hardware.has_bfloat16:
        dtype = "float32"
    widened = dtype == "float32" and model.facts.weight_type in ("bfloat16", "float16")
    size = model.total_size + model.size * (widened and not model.facts.quantized)
    if size > memory:
        raise OkazuError(
            f"it needs {size_text(size)} for weights, but may use only "
            f"{size_text(memory)} of memory. Serve fewer models, or a quantized variant."
        )
    plan = {
        "weights": model.weights,
        "adapters": [_planned(adapter) for adapter in model.adapters],
        "encoder_decoder": model.facts.encoder_decoder,
        "trust_remote_code": options.trust_remote_code,
        "dtype": dtype,
        "device": "auto" if hardware.gpus else "cpu",
        "threads": options.threads or len(hardware.cores),
        "context": context,
        "socket": socket,
    }
    file = socket.with_name("plan.json")
    files = {file: json.dumps(plan, default=str)}
    return Launch(
        ["-P", str(_SERVER), str(file)],
        Capacity(1, adapters=1),
        context,
        ENV | neighbourly(hardware),
        files,
    )


def _planned(adapter: ServedAdapter) -> dict[str, object]:
    size = adapter.ends and adapter.ends.vocab_size
    added = [token.content for token in adapter.ends.tokens] if adapter.ends else []
    return {"path": adapter.path, "is_head": adapter.is_head, "vocab_size": size, "added": added}


def host_memory(model: ServedModel) -> int:
    """On a CPU it may hold all the weights in float32."""
    return model.total_size * (8 if model.facts.quantized else 2) + 3 * GIB


class _Session(Session):
    async def generate(
        self, adapter: ServedAdapter | None, request: GenerationRequest
    ) -> AsyncGenerator[Event]:
        body = (
            NEUTRAL_SAMPLING
            | self.model.facts.sampling
            | request_body(as_completion(request) if request.prompt else request)
        )
        body |= {"top_k": int(body["top_k"] or 0), "adapter": self._index(adapter)}
        body["return_token_ids"] = request.token_ids
        if request.logprobs is not None:
            body["logprobs"] = request.logprobs
        chat = request.input
        is_new_turn = isinstance(chat, Chat) and not chat.continued
        thought = self.model.family(adapter).thought if is_new_turn else None
        if thought and isinstance(chat, Chat):
            body["kept_tokens"] = special_tokens(thought)
            if chat.reasoning_tokens is not None:
                body["thought"] = thought.opens.strip(), thought.closes, chat.reasoning_tokens
        events = self.wire.events(body, partial(content_logprobs, request.logprobs or 0))
        if thought and request.prompt:
            events = counted(parted(events, thought, request.prompt.text))
        async with aclosing(events):
            async for event in events:
                yield event

    async def score(self, adapter: ServedAdapter | None, passage: Passage) -> Scores:
        body = {"tokens": passage.tokens, "start": passage.start, "top": passage.top}
        steps = await self.wire.worked("/score", body | {"adapter": self._index(adapter)})
        return [{int(token): logprob for token, logprob in step.items()} for step in steps]

    @contextmanager
    def after(
        self, adapter: ServedAdapter | None, tenant: str, prompt: Prompt
    ) -> Iterator[NextTokens]:
        given: dict[str, object] = {"prompt": prompt.tokens, "reading": uuid.uuid4().hex}
        given |= {"adapter": self._index(adapter)}

        async def ask(begun: Tokens, ids: Sequence[int]) -> list[float]:
            found = await self.wire.worked("/next", given | {"begun": begun, "ids": ids})
            return list(map(float, found))

        yield ask

    async def tokenize(self, text: str, *, opened: bool = False) -> tuple[int, ...]:
        return tuple(await self.wire.call("/tokenize", {"text": text, "opened": opened}))

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return str(await self.wire.call("/detokenize", {"tokens": tokens}))

    def _index(self, adapter: ServedAdapter | None) -> int | None:
        return self.model.adapters.index(adapter) if adapter else None


ENGINE = Engine(
    loads="peft",
    runs={
        "unquantized weights": ANYWHERE,
        "4-bit GPTQ": ANYWHERE,
        "8-bit GPTQ": ANYWHERE,
        "other GPTQ": ANYWHERE,
        "W8A8": ANYWHERE,
        "AWQ": ANYWHERE,
        "bitsandbytes": ANYWHERE,
        "a model that llama.cpp cannot convert": ANYWHERE,
        "adapters on an architecture that vLLM cannot adapt": ANYWHERE,
        "adapters on a mixture of experts": ANYWHERE,
        "an encoder-decoder model": ANYWHERE,
        "an adapter's own tokens or output layer": ANYWHERE,
        "an adapter beyond plain LoRA": ANYWHERE,
    },
    install=install,
    installed=installed,
    version=version,
    launch=launch,
    connect=_Session,
    refused_features=("tools", "response_format", "beam search"),
    unused_options=("slots", "tensor_parallel", "gpu_layers", "mlock", "engine_args", "images"),
    vector_instructions=vector_instructions,
    usable_gpus=lambda settings, hardware: gpus_for(settings.transformers_python, hardware),
    image=environment_image("transformers", "cpu-overrides.txt"),
    host_memory=host_memory,
)
