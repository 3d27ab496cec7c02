"""vLLM's n-gram speculation, on and off: `.venv/bin/python benchmarks/speculation.py`.

One task goes on with a passage that its prompt holds already, and the other writes freely.
"""

import tempfile
from dataclasses import replace
from pathlib import Path

import servers

from okazu.bench.load import Load, Spread

SPECULATING = (
    """--speculative-config '{"method": "ngram", "num_speculative_tokens": 8, """
    """"prompt_lookup_min": 4, "prompt_lookup_max": 4}'"""
)
WORDS = (servers.ROOT / "src/okazu/verify/text.txt").read_text().split()


class Passages(Load):
    """With the seed 1, a prompt ends with its own first words."""

    def asks(self):
        starts = (50 * (self.concurrency + index) for index in range(self.requests))
        passages = [WORDS[start : start + 50] for start in starts]
        texts = [each + ["\n\n", *each[:5]] * self.seed for each in passages]
        pairs = zip(super().asks(), texts, strict=True)
        return [replace(ask, prompt=" ".join(words)) for ask, words in pairs]


def rates(project, engine, flags):
    file = project / f"models/{engine}.yaml"
    plain = file.read_text()
    file.write_text(f"{plain}\nengine_args: >-\n  {flags}" if flags else plain)
    found = {}
    with servers.okazu(project, engine) as server:
        server.run(Load([engine], 1, 1, input=Spread(8, 0), output=Spread(8, 0)))
        for seed, task in enumerate(("writing freely", "copying")):
            for users in (1, 4):
                level = server.run(
                    Passages([engine], users, users, output=Spread(48, 0), seed=seed)
                )
                assert not level.errors
                # From the first token on, because the second task finds its prompt in the cache.
                seconds = sum(each.ended - each.first for each in level.good)
                found[f"{task}, {users} user(s)"] = 47 * users / seconds
    file.write_text(plain)
    return found


with tempfile.TemporaryDirectory() as folder:
    made = servers.write_project(Path(folder), ["vllm"], [])
    off, on = (rates(made, "vllm", flags) for flags in ("", SPECULATING))
for load, rate in off.items():
    print(f"{load}: {on[load]:.1f} against {rate:.1f} tokens/s each, {on[load] / rate:.2f} times")
