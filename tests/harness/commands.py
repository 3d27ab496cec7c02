"""The `okazu` command in the tests' own process, which saves a second of imports each time.

It is used as the one in processes.py is, but not for `serve`, or with another BENTOML_HOME.
"""

import os
from contextlib import chdir
from unittest.mock import patch

from click.testing import CliRunner

from okazu.cli import main
from tests.harness.processes import only_error


def okazu(folder, *arguments, status=0, stdin="", **env):
    values = {name: str(value) for name, value in env.items()}
    # The patch also undoes what a flag such as --engine sets.
    with chdir(folder or "."), patch.dict(os.environ, values):
        done = CliRunner(catch_exceptions=False).invoke(main, list(map(str, arguments)), stdin)
    assert done.exit_code in (status if isinstance(status, tuple) else [status]), done.output
    return done


def refusal(folder, *arguments, **env):
    return only_error(okazu(folder, *arguments, status=1, **env).stderr)
