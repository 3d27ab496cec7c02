"""Show that an engine applies an adapter, before the adapter answers anyone.

If an adapter's tensor names do not match the model, vLLM ignores the adapter and answers with the
base model, without an error. So each adapter answers one short prompt, and is refused if every
log-probability is the base's.
"""

import asyncio
import logging
import math
from collections.abc import Callable
from contextlib import aclosing

from okazu.engines.contract import ServedAdapter
from okazu.engines.session import Session
from okazu.generation import Delta, GenerationRequest, Pooling, RequestError, Sampling

_log = logging.getLogger("bentoml.okazu")

# Several tokens, so that attention matters, but too few for vLLM's prefix cache to keep.
PROBE = GenerationRequest(
    "Who are you? I am", Sampling(max_tokens=2, temperature=0, ignore_eos=True), logprobs=10
)
_SAME = 1e-4
_BEYOND_ROUNDING = 0.5
"""In nats. In 16 bits, other requests in the same batch shift a log-probability by less."""

Logprobs = list[float]


async def probed(session: Session, adapter: ServedAdapter | None) -> Logprobs:
    if (task := session.model.facts.task) != "generate":
        await session.pool(Pooling(("Who?",), "Me." if task == "rerank" else None))
        return []
    async with aclosing(session.generate(adapter, PROBE)) as events:
        tokens = [token async for e in events if isinstance(e, Delta) for token in e.logprobs]
    return [each.logprob for token in tokens for each in token.alternatives]


def distance(one: Logprobs, other: Logprobs) -> float:
    if len(one) != len(other):
        return math.inf
    return max((abs(a - b) for a, b in zip(one, other, strict=True)), default=0)


class Probes:
    """What the probes of one model have shown. It outlasts a restart of the engine."""

    def __init__(self, model: str) -> None:
        self._model, self._lock = model, asyncio.Lock()
        self._passed: set[ServedAdapter] = set()
        self._refused: set[ServedAdapter] = set()
        self._unsure: set[ServedAdapter] = set()
        """Probed beside other requests, with a change that rounding could explain."""

    def check(self, adapter: ServedAdapter | None) -> None:
        if adapter and adapter in self._refused:
            message = self._refusal(adapter)
            raise RequestError(message, status=422, code="adapter_has_no_effect", param="model")

    async def run(
        self, adapter: ServedAdapter, session: Session, base: Logprobs, is_alone: Callable[[], bool]
    ) -> None:
        """`base` is the idle engine's. The caller holds a turn for this adapter."""
        if not self._is_due(adapter, is_alone):
            return
        async with self._lock:
            if not self._is_due(adapter, is_alone):
                return
            alone, bases = is_alone(), [base]
            if alone or not session.capacity.queues:
                own = await probed(session, adapter)
            else:  # In one batch, both are rounded alike.
                own, beside = await asyncio.gather(probed(session, adapter), probed(session, None))
                bases.append(beside)
            change = min(distance(own, each) for each in bases)
            if not own and not base:
                _log.warning("%s is unproven: the engine gave no logprobs.", adapter.name)
                self._passed.add(adapter)
            elif change <= _SAME and not await session.always_acts(adapter):
                self._passed.add(adapter)
            elif change <= _SAME:
                _log.error("%s", self._refusal(adapter))
                self._refused.add(adapter)
            elif change > _BEYOND_ROUNDING or (alone and is_alone()):
                self._passed.add(adapter)
            else:
                self._unsure.add(adapter)

    def _is_due(self, adapter: ServedAdapter, is_alone: Callable[[], bool]) -> bool:
        if adapter in self._passed or adapter in self._refused:
            return False
        return adapter not in self._unsure or is_alone()

    def _refusal(self, adapter: ServedAdapter) -> str:
        return (
            f"The adapter {adapter.name} is refused, because the engine gives exactly the output "
            f"of {self._model} with it. Either it is untrained, or the engine does not apply its "
            f"tensors. `okazu verify {adapter.name}` tells more."
        )
