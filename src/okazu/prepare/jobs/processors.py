"""A model's own processor: what it does with images, and a prompt as the model takes it from it."""

import runpy
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from transformers import AutoImageProcessor, AutoProcessor

from . import Refusal
from .loading import skeleton
from .text_model import is_text
from .vocabulary import reading_escapes

FILES = ("preprocessor_config.json", "processor_config.json")
_PIXELS = runpy.run_path(str(Path(__file__).parents[2] / "pixels.py"))
_NEEDED = ("do_resize", "do_rescale", "do_normalize")
_UNFOLLOWED = ("do_pan_and_scan", "do_center_crop")


def has_processor(folder: Path) -> bool:
    return any((folder / name).exists() for name in FILES)


@lru_cache(maxsize=1)
def _loaded(base: str, trusted: bool) -> Any:
    return AutoProcessor.from_pretrained(base, trust_remote_code=trusted)


@lru_cache(maxsize=2)
def _tokenizer(folder: str, trusted: bool) -> Any:
    return reading_escapes(folder, trusted)


def load_processor(
    base: str, trusted: bool, adapter: str | None = None, size: dict[str, int] | None = None
) -> Any:
    """With the settings and the tokenizer that an adapter has of its own, or else with this size.

    It resizes with Pillow, as okazu does when it serves. The last one that was loaded is spoilt.
    """
    processor, own = _loaded(base, trusted), Path(adapter or base)
    source = own if has_processor(own) else base
    given = {"size": size} if size and (not adapter or source == base) else {}
    processor.image_processor = AutoImageProcessor.from_pretrained(source, backend="pil", **given)
    has_tokenizer = (own / "tokenizer_config.json").exists()
    processor.tokenizer = _tokenizer(str(own) if has_tokenizer else base, trusted)
    return processor


def model_inputs(
    processor: Any, text: str, files: Sequence[str], more: Sequence[int], model: Any = None
) -> dict[str, Any]:
    """For a prompt with these images, and `more` tokens after it."""
    images = []
    for file in files:
        try:
            images.append(_PIXELS["rgb"](Path(file)))
        except _PIXELS["BadImage"] as error:
            raise Refusal(f"its image {len(images) + 1} {error}.") from None
    found = processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
    for name in found.keys() & {
        "input_ids",
        "attention_mask",
        "token_type_ids",
        "mm_token_type_ids",
    }:
        added = more if name == "input_ids" else [int(name == "attention_mask")] * len(more)
        found[name] = torch.cat([found[name], found[name].new_tensor([added])], dim=1)
    return dict(found.to(model.device, model.dtype) if model else found)


def describe(base: str, trusted: bool) -> dict[str, Any]:
    if not has_processor(Path(base)):
        raise Refusal(f"its source has no {FILES[0]}. Copy that there, or set `images: false`.")
    layers = (
        layer
        for name, layer in skeleton(base, trusted).named_modules()
        if isinstance(layer, torch.nn.Linear) and not is_text(f"{name}.")
    )
    width = sum(layer.in_features + layer.out_features for layer in layers)
    return {"tiling": _tiling(load_processor(base, trusted)), "lora_width": width}


def own_tiling(base: str, trusted: bool, adapter: str) -> dict[str, Any]:
    usual = load_processor(base, trusted)
    before, scaled = _tiling(usual), _scaling(usual)
    own = _tiling(processor := load_processor(base, trusted, adapter))
    if _scaling(processor) != scaled or own["unit"] != before["unit"]:
        raise Refusal("its processor scales or cuts pixels otherwise than its model's does.")
    return own


def _scaling(processor: Any) -> list[float]:
    images = processor.image_processor
    values = [*images.image_mean, *images.image_std, images.rescale_factor]
    return [round(value, 6) for value in values]


def _tiling(processor: Any) -> dict[str, Any]:
    images, kind = processor.image_processor, type(processor).__name__
    odd = [name for name in _NEEDED if not getattr(images, name)]
    if odd := odd + [name for name in _UNFOLLOWED if getattr(images, name, None)]:
        raise Refusal(f"okazu cannot follow its processor's setting of {odd[0]}.")
    size, token = images.size, processor.image_token
    values = {"resample": int(images.resample), "placeholder": token, "token": token}
    values |= {"most": size.longest_edge or size.height}
    if kind == "Idefics3Processor":
        values |= {"layout": "tiles", "unit": images.max_image_size["longest_edge"]}
        values |= {"tokens": processor.image_seq_len, "splits": bool(images.do_image_splitting)}
        return values | {"marks": [processor.fake_image_token, processor.global_image_tag]}
    if kind == "Gemma3Processor":
        values |= {"layout": "square", "unit": size.height, "tokens": processor.image_seq_length}
        values |= {"token": processor.tokenizer.image_token}
        return values | {"marks": [processor.boi_token, processor.tokenizer.eoi_token]}
    if kind == "Qwen3VLProcessor":
        values |= {"layout": "grid", "unit": images.patch_size * images.merge_size}
        marks = [processor.vision_start_token, processor.vision_end_token]
        return values | {"least": size.shortest_edge, "marks": marks}
    if kind == "PixtralProcessor":
        values |= {"layout": "rows", "unit": processor.patch_size * processor.spatial_merge_size}
        return values | {"marks": [processor.image_break_token, processor.image_end_token]}
    raise Refusal(f"okazu does not know its processor, {kind}.")
