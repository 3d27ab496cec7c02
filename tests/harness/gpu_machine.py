"""A machine with simulated GPUs, on which a project goes all the way to a started process."""

import asyncio
import json
import shutil
import struct
import sys
import sysconfig
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace

from click.testing import CliRunner

from okazu.cli import main
from okazu.engines.installs.environments import VLLM_CUDA
from okazu.prepare.job_runner import JobRunner
from okazu.project.start import ready_to_serve
from okazu.runner.opening import open_runner
from okazu.settings import load_settings
from okazu.store.entries import Entry
from tests.engines.sizes import ALL_LINEAR, LLAMA_8B, facts_of
from tests.harness import nvml
from tests.harness.projects import declare
from tests.harness.stubs import fake_program, write_adapter, write_model


class Machine:
    def __init__(self, folder, monkeypatch):
        self.project, self.patch = declare(folder / "project"), monkeypatch
        self.tools = folder / "bin"
        self.tools.mkdir()
        (self.tools / "gcc").touch(0o755)
        (folder / "Python.h").touch()
        monkeypatch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", str(folder))
        monkeypatch.delenv("CC", raising=False)
        monkeypatch.setenv("PATH", str(self.tools))
        monkeypatch.setenv("OKAZU_HOME", str(folder / "home"))
        monkeypatch.setenv("OKAZU_LLAMA_SERVER", str(fake_program(folder)))
        monkeypatch.setattr("okazu.prepare.convert.llama_converters", lambda _: folder)
        monkeypatch.setattr(JobRunner, "run", _job)
        monkeypatch.setattr(Entry, "size", property(_pretended_size(Entry.size.fget)))
        self.vllm = VLLM_CUDA.folder(load_settings()) / "bin"
        self.vllm.mkdir(parents=True)
        script = Path(__file__).with_name("fake_vllm.py").read_text()
        (self.vllm / "python").write_text(f"#!{sys.executable} -IS\n{script}")
        (self.vllm / "python").chmod(0o755)
        (self.vllm.parent / ".complete").touch()
        self.has_cache(20_000)

    def has(self, *cards, **options):
        nvml.plug_in(self.patch, *cards, **options)

    def has_cache(self, tokens):
        """What vLLM finds room for, once it has started."""
        (self.vllm / "cache").write_text(str(tokens))

    def declare(self, name="m", text="", size=1000, **config):
        """A config with a `weights_size` counts for that size, which no disk need hold."""
        folder = self.project / "models" / name
        folder.mkdir()
        config = {"dtype": "bfloat16", "origin": str(folder), **config}
        (folder / "config.json").write_text(json.dumps(config))
        write_tensors(folder / "model.safetensors", config.get("tensors", {}), size)
        folder.with_suffix(".yaml").write_text(f"source: ./{name}\ndefault: true\n{text}")

    def adapter(self, name, rank=16, modules=ALL_LINEAR):
        folder = self.project / "adapters" / name
        folder.mkdir(parents=True, exist_ok=True)
        config = {"peft_type": "LORA", "r": rank, "revision": str(folder)}
        (folder / "adapter_config.json").write_text(json.dumps(config))
        names = (f"base_model.model.model.layers.0.{each}.lora_A.weight" for each in modules)
        write_tensors(folder / "adapter_model.safetensors", dict.fromkeys(names, 0))
        folder.with_suffix(".yaml").write_text(f"base: m\nsource: ./{name}\n")

    def runner(self, **settings):
        settings = load_settings(**settings)
        return open_runner(ready_to_serve(self.project, settings), settings)

    def serve(self, **settings):
        async def start():
            async with runner.running():
                pass

        runner = self.runner(**settings)
        asyncio.run(start())
        return runner

    def starts(self, name="m"):
        return (self.vllm / f"{name}.jsonl").read_text().splitlines()

    def started(self, name="m"):
        """The last start."""
        record = json.loads(self.starts(name)[-1])
        args, env = record["args"], record["env"]
        flags = dict(zip(args, [*args[1:], None], strict=True))
        named = args[args.index(flag) + 1 :] if (flag := "--lora-target-modules") in args else []
        return SimpleNamespace(
            flags=flags,
            env=env,
            share=float(flags["--gpu-memory-utilization"]),
            devices=env["CUDA_VISIBLE_DEVICES"],
            modules=set(takewhile(lambda word: not word.startswith("-"), named)),
        )

    def okazu(self, *arguments):
        self.patch.chdir(self.project)
        return CliRunner().invoke(main, arguments)

    def doctor(self):
        return self.okazu("doctor")


def write_tensors(path, sizes, length=0):
    """Only the head of the file is real."""
    entries = {n: {"dtype": "U8", "shape": [s], "data_offsets": [0, s]} for n, s in sizes.items()}
    head = json.dumps(entries).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(head)) + head)
        file.truncate(max(length, file.tell()))


def _pretended_size(real):
    def size(entry):
        config = entry.path / "config.json"
        values = json.loads(config.read_text()) if config.exists() else {}
        return values.get("weights_size") or real(entry)

    return size


def _job(_, description, job, **given):
    """In place of the jobs that need torch."""
    if job == "checkpoints.describe":
        config = json.loads((given["folder"] / "config.json").read_text())
        return facts_of(config if "architectures" in config else LLAMA_8B).model_dump()
    if job == "converters.convert_model":
        write_model(given["arguments"][-1])
    if job == "converters.convert":
        write_adapter(given["arguments"][-1])
    if job == "vocabulary.write":
        (given["target"] / "tokenizer_config.json").write_text("{}")
    if job in ("lora.normalise", "lora_plain.plain"):
        for file in Path(given["source"]).glob("adapter_*"):
            shutil.copyfile(file, given["target"] / file.name)
        config = json.loads((given["target"] / "adapter_config.json").read_text())
        return {"format": "peft", "rank": config["r"]}
    return None
