"""What an entry says about itself, in its okazu.json."""

from typing import Literal

from pydantic import Field

from okazu.generation import Task
from okazu.images import Tiling
from okazu.store.digests import digest_of
from okazu.store.documents import Document, Record

Kind = Literal["model", "variant", "adapter", "form", "evidence"]
"""A form is a model or an adapter, converted for one engine."""

Recipe = dict[str, str]
"""Every input that decides an entry's content. Its digest is the entry's version."""

RESCALED_FOR = "rescaled_for"
"""In the recipe of an adapter's form: the version of the only variant that it fits."""
WHOLLY_RESCALED = "wholly_rescaled"
"""Beside that. A form that lacks it may have modules that were left as they were."""


ENCODER_FACTS = "encoder.json"

UNREPEATABLE = {"repeatable": "no"}
"""In the recipe of a trained adapter, of which two runs give other bytes under one tag."""
TAG = r"^[a-z0-9][-._a-z0-9]*:[0-9a-f]{20}$"


def inputs_of(recipe: Recipe) -> Recipe:
    """The user's part of it, which no upgrade of okazu changes."""
    return {key: v for key, v in recipe.items() if key not in ("tool", "again", *UNREPEATABLE)}


class Ref(Record):
    """These very weights. A tag alone names only their inputs."""

    tag: str = Field(pattern=TAG)
    digest: str | None = Field(None, pattern=r"^[0-9a-f]{64}$")
    """Without one, whatever has the tag will do."""

    @property
    def alias(self) -> str:
        """Their tag in a store in which other weights may have theirs."""
        return f"{self.tag.partition(':')[0]}:{self.digest[:20]}" if self.digest else self.tag


class Pooler(Record):
    """Of a model that embeds or reranks, and generates nothing."""

    task: Literal["embed", "rerank"]
    method: Literal["mean", "cls", "last", "rank"]
    activated: bool
    """Whether an embedding is normalised, or a score goes through a sigmoid."""


class ModelFacts(Record):
    format: Literal["transformers", "gguf"]
    architecture: str
    weight_type: str
    """A floating-point type, a GGUF type, or a quantized checkpoint's, such as gptq-4bit."""
    quantized: bool = False
    group_size: int | None = None
    calibration: str | None = None
    """How much text, and from where, for a variant that okazu calibrated."""
    encoder_decoder: bool = False
    experts: int | None = None
    hidden_size: int
    layers: int
    kv_width: int
    """The values that one layer caches for one token: its keys and its values."""
    context_length: int
    vocab_size: int
    chat_template: str | None = None
    tool_template: str | None = None
    """The one that engines use in its place for a request with tools."""
    sampling: dict[str, float] = Field(default_factory=dict)
    """The defaults in the model's generation config."""
    pooler: Pooler | None = None

    @property
    def task(self) -> Task:
        return self.pooler.task if self.pooler else "generate"


class TrainingFacts(Record):
    records: int
    held_out: int
    steps: int
    held_out_loss: float | None = None
    base_held_out_loss: float | None = None


class Classifier(Record):
    labels: tuple[str, ...]
    """A head's, in the order of its outputs, or those that the adapter was trained to write."""
    is_head: bool
    temperature: float = Field(1, gt=0)
    prompt_template: str | None = None
    """The one that came with an exported head."""


class AddedToken(Record):
    """As the tokenizers library spells it."""

    content: str
    special: bool
    normalized: bool
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False


class Ends(Record):
    """Of an adapter that changes the embeddings or the output layer, or has a head for that."""

    vocab_size: int
    rows: int = 0
    """The most tokens or labels for which it has weights of its own, at either end."""
    tokens: tuple[AddedToken, ...] = ()
    """Those that it adds to the base's tokenizer, in order."""
    roles: tuple[tuple[str, str], ...] = ()
    """With `tokens`, its own for a chat template's variables, such as eos_token."""


class AdapterImages(Record):
    """Of an adapter that was imported, or converted, for a model that reads images."""

    adapts_encoder: bool = False
    """Whether it has a LoRA on the encoder or the connector."""
    refusal: str | None = None
    """Why it cannot be served whole, and so takes no images."""
    tiling: Tiling | None = None
    """That of its own processor, if it was saved with one."""


class EncoderFacts(Record):
    """In the entry of a model's image encoder."""

    tiling: Tiling
    lora_width: int
    """The inputs and outputs of all its linear layers, which a LoRA takes for each rank."""


class AdapterFacts(Record):
    format: Literal["peft", "gguf"]
    rank: int
    beyond_plain: str | None = None
    """Why only PEFT itself can apply it."""
    merge_only: str | None = None
    """Why it cannot share a base with other adapters."""
    training: TrainingFacts | None = None
    trained_on: str | None = None
    end_token: int | None = None
    """A token that ends its turns, and that the base does not stop at."""
    chat_template: str | None = None
    system_prompt: str | None = None
    """The one that its trainer recorded."""
    classifier: Classifier | None = None
    ends: Ends | None = None
    images: AdapterImages | None = None

    @property
    def format_version(self) -> int:
        return 2 if self.system_prompt or self.classifier or self.ends or self.images else 1


class Origin(Record):
    source: str
    commit: str | None = None


class FileDigest(Record):
    sha256: str
    size: int


class Description(Record):
    """The part of a manifest that only the making of the entry can tell."""

    origin: Origin | None = None
    model: ModelFacts | None = None
    adapter: AdapterFacts | None = None


class Manifest(Description, Document):
    format_version: int = 1
    """It is 1 unless it has a newer field, so an earlier Bento serves from today's entries."""
    kind: Kind
    parent: str | None = None
    root: str
    """The fingerprint of the weights at the top of the lineage."""
    recipe: Recipe
    files: dict[str, FileDigest]

    @property
    def digest(self) -> str:
        """It leaves out where the files came from, so that it is the same in every clone."""
        return digest_of([self.root, self.recipe, {n: f.sha256 for n, f in self.files.items()}])
