"""Fixtures' files that stay in OKAZU_HOME between runs, until the code that made them changes."""

import shutil
import time

from okazu.engines.installs.folders import filled
from okazu.settings import load_settings
from okazu.store.digests import digest_of, file_digest
from tests.harness.projects import ROOT

_UNUSED_SECONDS = 24 * 3600


def kept(name, sources, make):
    """The folder that `make` has filled. `sources` are patterns of the files that it depends on."""
    files = sorted(file for pattern in sources for file in ROOT.glob(pattern) if file.is_file())
    key = digest_of([file_digest(file) for file in files if file.suffix != ".pyc"])[:10]
    home = load_settings().home

    def fill(folder):
        for other in home.glob(f"tests-{name}-*"):
            if other == folder or other.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                shutil.rmtree(other)
        folder.mkdir()
        make(folder)

    (folder := filled(home / f"tests-{name}-{key}", fill)).touch()
    return folder
