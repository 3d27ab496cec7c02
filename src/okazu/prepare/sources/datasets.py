"""The training split of a data set on the Hugging Face Hub, as one file in the project."""

import json
import re
import tempfile
from collections.abc import Collection
from pathlib import Path

import huggingface_hub

from okazu.catalog.sources import HubSource
from okazu.errors import OkazuError
from okazu.prepare.sources.hub import explained
from okazu.progress import size_text, step
from okazu.records.files import MAX_BYTES
from okazu.records.rows import Layout, read_rows

_DATA = re.compile(r".*\.(parquet|jsonl|ndjson|json|csv|tsv)", re.IGNORECASE)
_NOT_DATA = re.compile(r"(.*/)?(\..*|dataset_infos?\.json|state\.json|metadata\.\w+)")
_ANY_TABLE = Layout(lambda names: len(names) > 1, "It has no header. Use another data set.")


def download(source: HubSource, target: Path) -> None:
    with explained(source.repo, source.revision, "data set"):
        info = huggingface_hub.dataset_info(
            source.repo, revision=source.revision, files_metadata=True, timeout=30
        )
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    names = _training_files(source, sizes)
    if (total := sum(sizes[name] for name in names)) > MAX_BYTES:
        raise OkazuError(
            f"{source} has {size_text(total)} of training data, and okazu reads up to "
            f"{size_text(MAX_BYTES)}. Give one of its files, such as {source.repo}/{names[0]}."
        )
    target.parent.mkdir(exist_ok=True)
    with (
        step(f"Downloading {size_text(total)} from {source.repo}"),
        tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as scratch,
    ):
        with (draft := Path(scratch, ".draft")).open("w", encoding="utf-8") as lines:
            for name in names:
                with explained(source.repo, source.revision, "data set"):
                    file = huggingface_hub.hf_hub_download(
                        source.repo, name, repo_type="dataset", revision=info.sha, local_dir=scratch
                    )
                for row in read_rows(Path(file), _ANY_TABLE):
                    if row.problem:
                        raise OkazuError(f"{row.place(Path(source.repo, name))}: {row.problem}")
                    print(json.dumps(row.given, ensure_ascii=False), file=lines)
        draft.replace(target)


def _training_files(source: HubSource, names: Collection[str]) -> list[str]:
    within = re.compile(rf"{re.escape(source.within)}(/.*)?" if source.within else ".*")
    data = [n for n in sorted(names) if _DATA.fullmatch(n) and not _NOT_DATA.fullmatch(n)]
    data = list(filter(within.fullmatch, data))
    data = [name for name in data if re.search(r"(?<![a-z])train", name.lower())] or data
    if not data:
        raise OkazuError(f"{source} has no Parquet, JSON or CSV file. Check its name.")
    kinds = {
        re.sub(r"[-_]?\d+(-of-\d+)?(-[0-9a-f]{16})?(?=\.\w+$)", "", name): name for name in data
    }
    if len(kinds) > 1:
        raise OkazuError(
            f"{source} has several sets of data ({', '.join(list(kinds.values())[:30])}). Add the "
            "folder or the name of one of them to the end of its id."
        )
    return data
