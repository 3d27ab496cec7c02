"""The project that `okazu init` writes: a copy of the root of okazu's own repository."""

import shutil
from importlib.metadata import distribution
from pathlib import Path

from okazu.catalog.project import declaration_files
from okazu.errors import OkazuError
from okazu.store.entries import Store
from okazu.store.histories import FOLDER, Histories

_SERVICE_FILES = ("bentofile.yaml", "service.py")
_IGNORED = """\
# Commit the declarations, history/ and okazu.lock. `okazu push` and `pull` carry the weights.
__pycache__/
.venv/
.env
/bench/
/deploy/
keys.json
.keys.json.lock
requests-*.jsonl
feedback-*.jsonl
"""


def write_project(folder: Path, *, examples: bool) -> list[Path]:
    """Write the files that are missing, and return them. No file is ever overwritten."""
    starter = Path(str(distribution("okazu").locate_file("okazu/_starter")))
    files = [Path(name) for name in _SERVICE_FILES]
    service = folder / "service.py"
    if service.exists() and b"okazu" not in service.read_bytes():
        raise OkazuError(f"{service} belongs to another project. Run `okazu init NEW_FOLDER`.")
    if examples and not declaration_files(folder):
        found = [*starter.glob("models/**/*"), *starter.glob("adapters/**/*")]
        files += sorted(path.relative_to(starter) for path in found if path.is_file())
    missing = [file for file in files if not (folder / file).exists()]
    for name in ("models", "adapters"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for file in missing:
        (folder / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(starter / file, folder / file)
    if not (folder / ".gitignore").exists():
        (folder / ".gitignore").write_text(_IGNORED)
        missing.append(Path(".gitignore"))
    if not (folder / FOLDER).exists():  # Now, so that no two branches each make up an id.
        Histories(folder, Store.open()).save()
    return missing
