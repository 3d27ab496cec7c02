"""Training on stub weights. Like the real one, it gives other bytes each time."""

import itertools

from okazu.engines.installs.environments import TRAINING
from okazu.prepare import resolve
from okazu.prepare.inputs import adapter_inputs
from okazu.store.manifest import UNREPEATABLE, AdapterFacts, Description, Origin, TrainingFacts
from tests.harness.stubs import write_adapter


def stub_training(monkeypatch):
    """Return the list that gets a name for each run."""
    runs, seeds = [], itertools.count(10**6)

    def train(adapter, how, base, root, context):
        def make(draft):
            runs.append(adapter.name)
            write_adapter(draft / "adapter.gguf", seed=next(seeds))
            training = TrainingFacts(records=2, held_out=0, steps=1)
            facts = AdapterFacts(format="gguf", rank=4, training=training)
            return Description(origin=Origin(source=str(adapter.source)), adapter=facts)

        recipe = adapter_inputs(adapter, base, root, context) | {"tool": TRAINING.version("trl")}
        return context.store.ensure(adapter.name, "adapter", recipe | UNREPEATABLE, make, root)

    monkeypatch.setattr(resolve, "train", train)
    return runs


def write_records(file, answer):
    file.write_text(f"prompt,completion\nHello,{answer}\nBye,{answer}\n")
    return file
