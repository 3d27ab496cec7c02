import pytest

from tests.harness import processes
from tests.harness.commands import okazu
from tests.harness.images import image_models
from tests.harness.projects import append, declare


@pytest.fixture(scope="package")
def made(entries):
    return image_models(entries, "idefics3")


@pytest.fixture(scope="package")
def seeing(tmp_path_factory, made):
    """A project with a tiny model that reads images, and the adapters `one` and `other`."""
    project = declare(tmp_path_factory.mktemp("seeing"))
    okazu(project, "add", made / "model", "--name", "tiny")
    append(project / "models/tiny.yaml", "dtype: float32\nengine: llamacpp\nslots: 3")
    processes.okazu(project, "add", made / "one")  # Its jobs start in a process of their own.
    return declare(project, adapters_other=f"base: tiny\nsource: {made / 'other'}")
