"""A repository on the Hugging Face Hub, as a source. HF_TOKEN opens gated and private ones."""

import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import httpx
from tqdm import tqdm

from okazu.catalog.sources import HubSource, is_gguf
from okazu.errors import OkazuError
from okazu.prepare.sources.listing import Chooser, gguf_parts, stored_path
from okazu.progress import Report, size_text, step
from okazu.store.digests import digest_of
from okazu.store.entries import Store
from okazu.store.manifest import Origin, Recipe

_TOKEN_FIX = "set HF_TOKEN to a token of an account that may read it"


def _reporting(report: Report, before: int, total: int) -> Any:
    """A class for the Hub's own bar, which would be silent in a pipe, and one for each file."""
    furthest = 0

    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, **options: Any) -> None:
            options["disable"] = True
            super().__init__(**options)

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            self.n += n or 0
            # With Xet, one bar counts the bytes fetched, and another those written.
            furthest = max(furthest, int(self.n))
            report(min(before + furthest, total), total)

    return Bar


class HubListing:
    def __init__(self, source: HubSource, store: Store, commit: str | None) -> None:
        """With a known `commit`, the Hub is not asked anything until a file is needed."""
        self._source, self._store = source, store
        self._prefix = f"{source.within}/" if source.within and not is_gguf(source) else ""
        if not commit and re.fullmatch(r"[0-9a-f]{40}", source.revision or ""):
            commit = source.revision
        self._revision = commit or source.revision
        self.commit = commit or str(self._info.sha)
        self.origin = Origin(source=str(source), commit=self.commit)

    @property
    def names(self) -> list[str]:
        within = [name for name in self._sizes if name.startswith(self._prefix)]
        if is_gguf(self._source):
            within = gguf_parts(self._source.within, within)
        if not within:
            raise OkazuError(f"{self._source.repo} has no {self._source.within}. Correct source.")
        return [name.removeprefix(self._prefix) for name in within]

    def recipe(self, choose: Chooser) -> Recipe:
        return {"hub": str(self._source), "commit": self.commit}

    def size(self, name: str) -> int:
        return self._size(self._prefix + name)

    def place(self, names: Sequence[str], folder: Path) -> None:
        # Finished files wait here through an interruption, and are then moved, not copied.
        downloads = self._store.state / "downloads" / digest_of(self.recipe(list))[:20]
        files = [self._prefix + name for name in names]
        missing = [file for file in files if not (downloads / file).exists()]
        done, total = 0, sum(map(self._size, missing))
        self._store.require_space(total)
        description = f"Downloading {size_text(total)} from {self._source.repo}"
        with explained(self._source.repo, self._revision), step(description) as report:
            for file in missing:
                bar = _reporting(report, done, total)
                huggingface_hub.hf_hub_download(
                    self._source.repo,
                    file,
                    revision=self.commit,
                    local_dir=downloads,
                    tqdm_class=bar,
                )
                done += self._size(file)
        for file in files:
            shutil.move(downloads / file, stored_path(file, folder))

    def _size(self, file: str) -> int:
        if self._sizes[file] is None:  # A mirror may list the files without their sizes.
            url = huggingface_hub.hf_hub_url(self._source.repo, file, revision=self.commit)
            with explained(self._source.repo, self._revision):
                self._sizes[file] = huggingface_hub.get_hf_file_metadata(url).size or 0
        return self._sizes[file] or 0

    @cached_property
    def _info(self) -> huggingface_hub.ModelInfo:
        with explained(self._source.repo, self._revision):
            return huggingface_hub.model_info(
                self._source.repo, revision=self._revision, files_metadata=True, timeout=30
            )

    @cached_property
    def _sizes(self) -> dict[str, int | None]:
        return {file.rfilename: file.size for file in self._info.siblings or ()}


@contextmanager
def explained(repo: str, revision: str | None, kind: str = "model") -> Iterator[None]:
    is_model = kind == "model"
    page = repo if is_model else f"datasets/{repo}"
    try:
        yield
    except errors.GatedRepoError:
        raise OkazuError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{page}, "
            f"then {_TOKEN_FIX}."
        ) from None
    except errors.RevisionNotFoundError:
        raise OkazuError(
            f"{repo} has no revision {revision}. Give a branch, a tag or a commit."
        ) from None
    except (errors.HfHubHTTPError, errors.HFValidationError) as error:
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 404
        if status not in (401, 403, 404):
            raise OkazuError(f"the Hub answered {status} for {repo}. Try again later.") from None
        raise OkazuError(
            f"{repo} is neither a {'folder' if is_model else 'file'} nor a Hub {kind} that you may "
            f"read (HTTP {status}). "
            f"Check the spelling; if it is private or gated, {_TOKEN_FIX}."
        ) from None
    except (httpx.HTTPError, errors.LocalEntryNotFoundError, ConnectionError) as error:
        raise OkazuError(
            f"cannot reach the Hub for {repo} ({error}). Check the network, or use a copy of "
            f"the {kind} on this machine."
        ) from None
