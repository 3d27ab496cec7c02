"""llama.cpp's own converters, run in this process so that their imports are paid for once."""

import importlib
import re
import runpy
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

Filter = Callable[[tuple[str, Any]], Any]


def _use(llama: str) -> None:
    """An earlier job may have imported PyPI's gguf, which is older than the converters' own."""
    if llama not in sys.path:
        sys.path[:0] = llama, f"{llama}/gguf-py"
        for name in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
            del sys.modules[name]


@cache
def _mend_filters() -> None:
    def around(module: str, name: str, own: Callable[[Filter, str, Any], Any]) -> None:
        kind = getattr(importlib.import_module(f"conversion.{module}"), name)
        usual = kind.filter_tensors.__func__
        kind.filter_tensors = classmethod(lambda cls, item: own(partial(usual, cls), *item))

    around("bert", "BertModel", _with_rerankers_head)
    around("gemma", "Gemma3VisionModel", _under_gemmas_older_name)
    around("llava", "LlavaVisionModel", _with_mistrals_row_break)


def _with_rerankers_head(usual: Filter, name: str, tensor: Any) -> Any:
    """The converter drops BERT's pooler, which is the first layer of a cross-encoder's head."""
    return usual((name.replace("bert.pooler.dense", "classifier.dense"), tensor))


def _under_gemmas_older_name(usual: Filter, name: str, tensor: Any) -> Any:
    """transformers 5 saves its encoder without the `vision_model` that the converter expects."""
    name = re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name)
    return usual((name, tensor))


def _with_mistrals_row_break(usual: Filter, name: str, tensor: Any) -> Any:
    """The converter drops the text's embeddings before it has taken [IMG_BREAK] from them."""
    return (name, tensor) if name.endswith("embed_tokens.weight") else usual((name, tensor))


def convert(llama: str, script: str, arguments: list[str]) -> None:
    _use(llama)
    _mend_filters()
    # It expects Qwen's extra head for speculation, which transformers leaves out when it saves.
    importlib.import_module("conversion.qwen").Qwen3NextModel.no_mtp = True
    sys.argv = [str(Path(llama, script)), *arguments]
    conversion = importlib.import_module("conversion")
    usual = conversion.get_model_class

    def for_adapters(*given: Any, **named: Any) -> Any:
        """Mistral 3's class hands its work to an inner one, which would write a whole model."""
        if not hasattr(found := usual(*given, **named), "Ministral3Model"):
            return found
        config = Path(arguments[arguments.index("--base") + 1], "config.json").read_bytes()
        return found.Mistral4Model if b'"mistral4"' in config else found.Ministral3Model

    with patch.object(conversion, "get_model_class", for_adapters if "lora" in script else usual):
        runpy.run_path(sys.argv[0], run_name="__main__")


def convert_model(llama: str, arguments: list[str]) -> dict[str, object] | None:
    """Return why the converter cannot read this model, if it cannot, and whether that will last."""
    try:
        convert(llama, "convert_hf_to_gguf.py", arguments)
    except SystemExit:
        return {"text": "its architecture is not supported", "lasting": True}
    except (ValueError, LookupError, AssertionError, RuntimeError) as error:
        if re.search(r"allocate|[Nn]o space|quota|written", str(error)):
            raise
        text = f"{type(error).__name__}: {str(error)[:200]}"
        return {"text": text, "lasting": isinstance(error, NotImplementedError)}
    return None


def write_config(llama: str, gguf: str, target: str) -> None:
    """Write the config.json that a GGUF model's header amounts to, beside a link to it."""
    _use(llama)
    config = AutoConfig.from_pretrained(Path(gguf).parent, gguf_file=Path(gguf).name)
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]]
    config.save_pretrained(target)
    Path(target, "model.gguf").unlink(missing_ok=True)
    Path(target, "model.gguf").symlink_to(gguf)
