"""The entry with a model's own tokenizer, which goes wherever the model is served."""

import json
from pathlib import Path

from okazu.engines.vocabulary import CONFIG, Vocabulary
from okazu.prepare.context import Context
from okazu.store.entries import Entry, version_of
from okazu.store.manifest import Description, Ref

# Raise it when the same model would give another entry than before.
_RECIPE = {"tokenizer": "1"}


def tokenizer_of(root: Entry, trusted: bool, context: Context) -> Entry:
    """That of the model at the top of a lineage, on which its adapters were trained."""

    def make(draft: Path) -> Description:
        if root.model.format == "gguf":
            (draft / CONFIG).write_text(json.dumps(Vocabulary.of_weights(root.weights).config))
        else:
            fix = "Check that transformers can load the model's tokenizer."
            run = context.jobs.run
            run("", "vocabulary.write", fix=fix, weights=root.path, trusted=trusted, target=draft)
        return Description()

    name = f"{root.tag.partition(':')[0]}.tokenizer"
    kept = context.store.find(Ref(tag=f"{name}:{version_of('form', _RECIPE, root.version)}"))
    if kept and context.store.keeps(kept):
        return kept
    return context.store.ensure(name, "form", _RECIPE, make, root, reads_weights=False)
