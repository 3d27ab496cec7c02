"""Fixtures' files that stay in OKAZU_HOME between runs, until the code that made them changes."""

import shutil
from contextlib import suppress

from okazu.engines.installs.folders import filled
from okazu.settings import load_settings
from okazu.store.digests import digest_of, file_digest
from tests.harness.projects import ROOT

_OTHERS = 2
"""Those of other clones or commits that stay too."""


def kept(name, sources, make):
    """The folder that `make` has filled. `sources` are patterns of the files that it depends on."""
    digests = []
    for pattern in sources:
        files = [file for file in ROOT.glob(pattern) if file.is_file() and file.suffix != ".pyc"]
        assert files, f"no file matches {pattern}"
        digests += map(file_digest, sorted(files))

    def fill(folder):
        shutil.rmtree(folder)
        folder.mkdir()
        make(folder)

    home = load_settings().home
    (own := filled(home / f"tests-{name}-{digest_of(digests)[:10]}", fill)).touch()
    with suppress(FileNotFoundError):  # Another run is deleting them.
        others = set(home.glob(f"tests-{name}-*")) - {own}
        for folder in sorted(others, key=lambda folder: -folder.stat().st_mtime)[_OTHERS:]:
            # Under its own name, a part of it would pass for the whole.
            shutil.rmtree(folder.rename(f"{folder}-old"))
    return own
