"""A project that needs no download, torch or compiler: GGUF headers, for the fake engine.

It has the example project's shape: the default model `stub`, its variants `stub-q4` and `stub-q8`,
and the adapters `cron` and `support`. Their files are models/NAME.gguf and adapters/NAME.gguf.
"""

import shutil
import sys
import zlib
from pathlib import Path

import gguf
import numpy as np

from tests.harness.projects import ROOT, declare

HIDDEN = 64
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
TEMPLATE += "{{ 'assistant:' if add_generation_prompt }}"
_TYPES = {
    "f16": gguf.LlamaFileType.MOSTLY_F16,
    "q4_0": gguf.LlamaFileType.MOSTLY_Q4_0,
    "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
}


def stub_project(folder, model="stub"):
    declare(folder, **{f"models_{model}": f"source: ./{model}.gguf\ndefault: true\n"})
    shutil.copy(ROOT / "bentofile.yaml", folder)
    write_model(folder / f"models/{model}.gguf")
    for name, weight_type in ((f"{model}-q4", "q4_0"), (f"{model}-q8", "q8_0")):
        write_model(folder / f"models/{name}.gguf", weight_type)
        (folder / f"models/{name}.yaml").write_text(f"base: {model}\nsource: ./{name}.gguf\n")
    for name in ("cron", "support"):
        add_adapter(folder, name, base=model)
    return folder


def add_adapter(project, name, declared="", base="stub"):
    """An adapter with weights of its own. `declared` is more YAML for its file."""
    write_adapter(project / f"adapters/{name}.gguf", seed=zlib.crc32(name.encode()))
    text = f"base: {base}\nsource: ./{name}.gguf\n{declared}\n"
    (project / f"adapters/{name}.yaml").write_text(text)


def write_model(path, weight_type="f16", template=TEMPLATE, hidden=HIDDEN, layers=2):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(_TYPES[weight_type])
    writer.add_context_length(8192)
    writer.add_embedding_length(hidden)
    writer.add_block_count(layers)
    writer.add_head_count(4)
    writer.add_token_list([str(index) for index in range(1000)])
    if template:
        writer.add_chat_template(template)
    finish(writer)


def write_adapter(path, seed=0, rank=4, hidden=HIDDEN):
    writer, draw = gguf.GGUFWriter(path, "llama"), np.random.default_rng(seed)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", rank)
    for part, shape in (("a", (rank, hidden)), ("b", (hidden, rank))):
        writer.add_tensor(f"blk.0.attn_q.weight.lora_{part}", draw.random(shape, np.float32))
    finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def unread_checkpoint(folder):
    """It passes for a transformers model until a job opens it."""
    folder.mkdir()
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        (folder / name).write_text("{}")
    return folder


def fake_program(folder, **variables):
    """fake_engine.py as FOLDER/llama-server, with these FAKE_* variables set."""
    program, script = folder / "llama-server", Path(__file__).with_name("fake_engine.py")
    values = {name: str(value) for name, value in variables.items()}
    start = f"#!{sys.executable} -I\nimport os; os.environ.update({values!r})\n"
    program.write_text(start + script.read_text())
    program.chmod(0o755)
    return program
