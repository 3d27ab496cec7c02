import shutil
from pathlib import Path

ROOT = Path(__file__).parents[2]
BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"

TICKET_PROMPT = "When will the blender ship? It can wait. Ref 13429."
TICKET = {"category": "shipping", "priority": "low", "product": "blender", "order": "13429"}
CRON_PROMPT, CRON = "at 6:30 on Mondays", "30 6 * * 1"


def example_project(folder):
    for name in ("models", "adapters"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("service.py", "bentofile.yaml"):
        shutil.copy(ROOT / name, folder)
    return folder


def declare(folder, **files):
    """A project of these files: `models_a="..."` is models/a.yaml."""
    (folder / "models").mkdir(parents=True, exist_ok=True)
    (folder / "adapters").mkdir(exist_ok=True)
    shutil.copy(ROOT / "service.py", folder)
    for key, text in files.items():
        (folder / (key.replace("_", "/", 1) + ".yaml")).write_text(text)
    return folder


def append(file, text):
    file.write_text(file.read_text() + text + "\n")


def as_chat(prompt):
    """What SmolLM2's chat template makes of a question."""
    system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
    turns = [("system", system), ("user", prompt)]
    said = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)
    return said + "<|im_start|>assistant\n"
