"""The room that vLLM sets aside for adapters, and the memory that it takes.

A place holds one adapter of a batch. vLLM makes all of them at its start, each at the highest rank,
in every layer that has a module of the given names. So a higher rank or another module takes a
restart.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from okazu.engines.contract import ServedAdapter, ServedModel
from okazu.engines.vllm.images import adapts_encoder
from okazu.engines.vllm.options import declared_number, stages
from okazu.errors import OkazuError
from okazu.store.manifest import AdapterFacts, ModelFacts

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# A step reads each adapter at the full rank, so a spare rank costs speed as well as memory.
_SPARE_RANK, _FIRST_RANK = 32, 64

# Each of vLLM's modules, with the names that an adapter has for it and its parts.
_USUAL = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "o_proj": (),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "down_proj": (),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "out_proj": (),
    "gate": (),
    "router": (),
    "shared_expert_gate": (),
}
_MODULES = _USUAL | {"experts": (), "embed_tokens": (), "lm_head": ()}
_MODULE_OF = {name: module for module, parts in _MODULES.items() for name in (module, *parts)}

# vLLM leaves out, with no error, an adapter's module that it knows by a name that was not given.
# So only for these, whose names are those above, is it told which modules to adapt.
KNOWN_ARCHITECTURES = (
    "Gemma2ForCausalLM", "Gemma3ForCausalLM", "Gemma3ForConditionalGeneration", "GptOssForCausalLM",
    "LlamaForCausalLM", "Mistral3ForConditionalGeneration", "MistralForCausalLM", "Phi3ForCausalLM",
    "Qwen2ForCausalLM", "Qwen2MoeForCausalLM", "Qwen3_5ForConditionalGeneration",
    "Qwen3_5MoeForConditionalGeneration", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM",
    "Qwen3VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration",
)  # fmt: skip
_FUSED_EXPERTS = ("GptOss", "Qwen3_5", "Qwen3VL")
# It takes a LoRA on the embeddings and the output layer of these, up to a size of vocabulary.
WITH_ENDS = ("LlamaForCausalLM", "Phi3ForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM")
_NO_ENDS = ("Gemma3", "Idefics3")  # It never adapts theirs.
_MOST_TOKENS, MOST_ROWS = 258048, 128


@dataclass(frozen=True)
class Place:
    rank: int
    modules: frozenset[str] | None
    """By vLLM's names. None is all that the model has."""

    def holds(self, adapter: ServedAdapter) -> bool:
        own = _modules_of([adapter])
        is_covered = self.modules is None or (own is not None and own <= self.modules)
        return is_covered and adapter.rank <= self.rank

    def spoils_scores(self, model: ServedModel, on_cpu: bool) -> bool:
        """An adapted output layer takes the rows of `prompt_logprobs` for the batch's requests.

        So they get other requests' adapters on a GPU, and on a CPU the engine dies.
        """
        if self.modules is None:
            kind = model.facts.architecture
            return kind in WITH_ENDS or (on_cpu and not kind.startswith(_NO_ENDS))
        return "lm_head" in self.modules

    def size(self, model: ServedModel, value_bytes: int) -> int:
        """On each GPU."""
        widths = _widths(model)
        width = sum(widths[name] for name in widths.keys() & (self.modules or widths))
        width += model.encoder.lora_width if model.encoder and adapts_encoder(model) else 0
        return int(width * self.rank * value_bytes / stages(model.options))


def takes_ends(adapter: AdapterFacts, model: ModelFacts) -> bool:
    """Each row of the adapter's own, such as a head has for a label, takes one rank."""
    if not (ends := adapter.ends):
        return True
    is_able = model.architecture in WITH_ENDS and model.vocab_size <= _MOST_TOKENS
    is_lora = ends.rows <= MOST_ROWS and ends.rows + adapter.rank <= _RANKS[-1]
    return is_able and is_lora and not ends.tokens and ends.vocab_size <= model.vocab_size


def places_for(model: ServedModel) -> Iterator[Place]:
    """The kinds of place that would do, from the roomiest to the least. None, if it needs none."""
    most = declared_number(model.options, "--max-lora-rank") or _RANKS[-1]
    adapters = [*model.adapters, *(each for each in model.later if each.rank <= most)]
    is_known = model.facts.architecture in KNOWN_ARCHITECTURES and not model.facts.pooler
    if not adapters and not (model.room and is_known):
        return
    own, rank = _modules_of(adapters) if is_known else None, _rank(model, adapters)
    if model.room:
        usual = None if own is None else own.union(_USUAL)
        if not declared_number(model.options, "--max-lora-rank"):
            spare = _SPARE_RANK if adapters else _FIRST_RANK
            yield from (Place(each, usual) for each in _RANKS[::-1] if rank < each <= spare)
        yield Place(rank, usual)
    if adapters:
        yield Place(rank, own)


def _modules_of(adapters: Sequence[ServedAdapter]) -> frozenset[str] | None:
    names = {name for adapter in adapters for name in adapter.modules}
    is_known = names <= _MODULE_OF.keys() and all(adapter.modules for adapter in adapters)
    return frozenset(_MODULE_OF[name] for name in names) if is_known else None


def _rank(model: ServedModel, adapters: Sequence[ServedAdapter]) -> int:
    given = declared_number(model.options, "--max-lora-rank")
    for adapter in adapters:
        if adapter.rank > (given or _RANKS[-1]):
            said = f"the adapter {adapter.name} has rank {adapter.rank}, but"
            raise OkazuError(
                f"{said} --max-lora-rank in engine_args is {given}. Raise it or remove it."
                if given
                else f"{said} vLLM stops at {_RANKS[-1]}. Use the engine transformers."
            )
    highest = max((adapter.rank for adapter in adapters), default=16)
    return given or next(rank for rank in _RANKS if rank >= highest)


def _widths(model: ServedModel) -> dict[str, float]:
    """For each module, the inputs and outputs of all its parts in all layers, on one GPU.

    Each part has the hidden size on one side, and `tensor_parallel` splits only the other. For an
    architecture that is not known, this is an estimate.
    """
    facts, hidden = model.facts, model.facts.hidden_size

    def given(*keys: str, otherwise: int = 0) -> int:
        values = (model.config.get(key) for key in keys)
        return next((each for each in values if each and isinstance(each, int)), otherwise)

    def width(parts: int, other_side: int) -> float:
        return parts * hidden + other_side / model.options.tensor_parallel

    heads = given("num_attention_heads", otherwise=1)
    queries = heads * given("head_dim", otherwise=hidden // heads)
    inner = given("intermediate_size", otherwise=4 * hidden)
    expert = given("moe_intermediate_size", otherwise=inner)
    shared = given("shared_expert_intermediate_size")
    sparse = facts.layers - len(model.config.get("mlp_only_layers") or ()) if facts.experts else 0
    # Layers, and the inner size of each one's own network
    networks = [(facts.layers - sparse, inner), (sparse if shared else 0, shared)]

    value_heads = given("linear_num_value_heads")
    values = value_heads * given("linear_value_head_dim")
    keys = given("linear_num_key_heads") * given("linear_key_head_dim")
    full = model.cache_layout.full_layers if value_heads and model.cache_layout else facts.layers
    linear, gated_queries = facts.layers - full, queries * (2 if value_heads else 1)

    is_phi = facts.architecture.startswith("Phi3")  # Its adapters have one pair for all the parts.
    expert_parts = 2 if facts.architecture.startswith(_FUSED_EXPERTS) else 3
    routing = "router" if facts.architecture.startswith("GptOss") else "gate"
    return {
        "qkv_proj": full * width(1 if is_phi else 3, gated_queries + facts.kv_width),
        "o_proj": full * width(1, queries),
        "gate_up_proj": sum(n * width(1 if is_phi else 2, 2 * size) for n, size in networks),
        "down_proj": sum(n * width(1, size) for n, size in networks),
        "in_proj_qkvz": linear * width(4, 2 * keys + 2 * values),
        "in_proj_ba": linear * width(2, 2 * value_heads),
        "conv1d": linear * (given("linear_conv_kernel_dim", otherwise=4) + 2 * keys + values),
        "out_proj": linear * width(1, values),
        routing: sparse * (hidden + (facts.experts or 0)),
        "shared_expert_gate": sparse * (hidden + 1) if shared else 0,
        "experts": sparse * (facts.experts or 0) * width(expert_parts, 3 * expert),
        "embed_tokens": hidden + facts.vocab_size,
        "lm_head": hidden + facts.vocab_size,
    }
