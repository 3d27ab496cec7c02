import os
from unittest.mock import patch

import pytest

from okazu.service.scratch import use_writable_folders

CACHES = ("XDG_CACHE_HOME", "TRITON_HOME", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR")


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"HOME": "home"}, "home/.cache"),
        ({"HOME": "home", "XDG_CACHE_HOME": "volume"}, "volume"),
        ({"HOME": "file"}, "tmp"),
        ({"HOME": "home", "XDG_CACHE_HOME": "file/a"}, "tmp"),
    ],
)
def test_all_that_an_engine_compiles_goes_to_one_writable_folder(
    tmp_path, monkeypatch, given, expected
):
    (tmp_path / "file").touch()
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    variables = {name: str(tmp_path / value) for name, value in given.items()}
    with patch.dict(os.environ, variables | {"VLLM_CONFIG_ROOT": "own"}, clear=True):
        use_writable_folders()
        assert all(os.environ[name].startswith(str(tmp_path / expected)) for name in CACHES)
        assert os.access(os.environ["XDG_CACHE_HOME"], os.W_OK)
        assert os.environ["VLLM_CONFIG_ROOT"] == "own"
