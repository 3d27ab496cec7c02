"""Heads, output layers and added tokens in one batch: `.venv/bin/python benchmarks/ends.py [SIZE]`.

Eight users are on eight adapters. Six ask for long answers, and two for labels, or from a plain
adapter for one token. It exits with 1 if a mix has under 0.8 of the speed of eight plain adapters.
"""

import sys
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import servers
from mixing import SIZES, OneEach, measured, random_lora
from ratios import is_met

from okazu.bench.load import Spread

ROUNDS, WRITERS = 3, 6
HEADS = ["head-10", "head-77"]
MIXES = {
    "plain": ["plain"] * 8,
    "heads, output layers and added tokens": [*["plain", "output", "tokens"] * 2, *HEADS],
    "with fully trained copies too": [
        "copies",
        "output",
        "tokens",
        "plain",
        "output",
        "tokens",
        *HEADS,
    ],
}


class Mixed(OneEach):
    def asks(self):
        writers = self.models[:WRITERS]
        return [
            ask if ask.model in writers else replace(ask, max_tokens=1) for ask in super().asks()
        ]


def main(size="135M"):
    weights, given, written = SIZES[size]
    mixes = {title: [f"{kind}-{i}" for i, kind in enumerate(mix)] for title, mix in MIXES.items()}
    kinds = {name: name.rpartition("-")[0] for names in mixes.values() for name in names}
    rates = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        project = servers.write_project(
            Path(folder),
            adapters=list(kinds),
            base=f"HuggingFaceTB/SmolLM2-{size}-Instruct",
            options=f"quantize: {weights}\nslots: 8\ncontext_length: 512",
            loras=[random_lora(size, kind) for kind in kinds.values()],
        )
        with servers.okazu(project) as server:
            probes = OneEach(list(kinds), len(kinds), 8, input=Spread(2, 0), output=Spread(2, 0))
            measured(server, probes)
            lengths = {"input": Spread(given, 0), "output": Spread(written, 0)}
            for number in range(ROUNDS):
                for index, title in list(enumerate(mixes))[:: -1 if number % 2 else 1]:
                    load = Mixed(mixes[title], 16, 8, seed=10 * number + index, **lengths)
                    rates[title].append(measured(server, load).tokens_per_second)
    met = [
        is_met(f"{title}, tokens/s", rates[title], rates["plain"], 0.8) for title in [*mixes][1:]
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main(*sys.argv[1:])
