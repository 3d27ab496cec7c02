"""Where a server in an image writes. Its root may be read-only, and its user one with no home."""

import os
import tempfile
from pathlib import Path


def use_writable_folders() -> None:
    """The worker and the engines inherit these variables. Those that the user has set stay."""
    scratch = Path(tempfile.gettempdir(), f"okazu-user-{os.getuid()}")
    scratch.mkdir(0o700, exist_ok=True)
    home = Path(os.environ.get("HOME", "/"))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    if not _is_writable(cache):
        cache = scratch
    os.environ["XDG_CACHE_HOME"] = str(cache)  # vLLM's compiled graphs
    defaults = {
        "TRITON_HOME": cache,
        "CUDA_CACHE_PATH": cache / "cuda",
        "TORCHINDUCTOR_CACHE_DIR": cache / "torchinductor",
        "VLLM_CONFIG_ROOT": scratch / "vllm-config",
        "USER": "bentoml",  # PyTorch would look the user's id up in /etc/passwd.
    }
    if not _is_writable(Path(os.environ.get("BENTOML_HOME") or home / "bentoml")):
        defaults["BENTOML_RESULT_STORE"] = scratch / "task_result.db"
    for name, value in defaults.items():
        os.environ.setdefault(name, str(value))


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)
