"""Adapters for a variant whose quantizer rescaled its layers, as AWQ and SmoothQuant do."""

import re
from dataclasses import dataclass
from pathlib import Path

from okazu.prepare.context import Context
from okazu.store.documents import write_atomically
from okazu.store.entries import Entry
from okazu.store.locking import exclusive

_MAY_BE_RESCALED = re.compile(r"awq.*|w\da\d+|compressed-tensors")
_FIX = "Check the free memory, or let okazu quantize the model."


@dataclass(frozen=True)
class Rescaling:
    variant: Entry
    root: Entry
    factors: Path

    def obstacle(self, adapter: Entry, context: Context) -> str | None:
        """Why the adapter would answer wrongly on this variant, whatever form the store has."""
        if self._was_base_of(adapter):
            return None
        memo = context.store.cache / "uncovered" / f"{self.variant.version}-{adapter.digest[:20]}"
        if not memo.exists():
            left = context.jobs.run(
                "", "rescaling.uncovered", fix=_FIX, source=adapter.path, factors=self.factors
            )
            memo.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(memo, left[0] if left else "")
        if not (module := memo.read_text("utf-8")):
            return None
        variant = self.variant.tag.partition(":")[0]
        return (
            f"its {module} cannot be fitted to the layers that the quantizer of {variant} changed"
        )

    def write(self, adapter: Entry, folder: Path, context: Context) -> None:
        """Fill `folder` with the adapter as this variant needs it, in PEFT's form."""
        context.jobs.run(
            "",
            "rescaling.apply",
            fix=_FIX,
            source=adapter.path,
            target=folder,
            factors=None if self._was_base_of(adapter) else self.factors,
        )

    def _was_base_of(self, adapter: Entry) -> bool:
        """Whether the adapter records that it was trained on the variant itself."""
        own, other = (_parts(_source(each)) for each in (self.variant, self.root))
        return own[-1] in _parts(adapter.adapter.trained_on or "") and own[-1] not in other


def rescaling_of(variant: Entry, root: Entry, context: Context) -> Rescaling | None:
    """None if the variant's layers take the same inputs as its root's."""
    if root.model.quantized or root.model.format != "transformers":
        return None
    if not _MAY_BE_RESCALED.fullmatch(variant.model.weight_type):
        return None
    # Empty if there are no factors. It lies outside the store, so that `prune` leaves it.
    memo = context.store.state / "rescalings" / variant.version
    with exclusive(context.store.state / "locks" / f"{memo.name}.scales", "comparing a variant"):
        if not memo.exists():
            memo.parent.mkdir(exist_ok=True)
            (draft := memo.with_suffix(".draft")).write_bytes(b"")
            context.jobs.run(
                f"Comparing {variant.tag} with its base",
                "rescaling.find",
                fix=_FIX,
                original=context.store.whole(root).path,
                variant=context.store.whole(variant).path,
                target=draft,
            )
            draft.replace(memo)
    return Rescaling(variant, root, memo) if memo.stat().st_size else None


def _source(entry: Entry) -> str:
    return entry.manifest.origin.source if entry.manifest.origin else entry.tag


def _parts(reference: str) -> list[str]:
    """Of a Hub id, a path, or a path into the Hub's cache."""
    return re.split(r"[/\\]|--", reference.lower())
