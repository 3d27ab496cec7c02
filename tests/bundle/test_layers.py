"""The layers of an image, from the Dockerfile and the context that its builder is given."""

import re
from pathlib import Path
from types import SimpleNamespace

from okazu.bentoml_internals import construct_containerfile
from okazu.bundle import containerizing


def entry(**gigabytes):
    files = {name: SimpleNamespace(size=int(size * 1e9)) for name, size in gigabytes.items()}
    return SimpleNamespace(tag="a:1", path=Path(), manifest=SimpleNamespace(files=files))


def test_an_8b_model_has_no_layer_that_githubs_registry_refuses(capsys):
    shards = {"config": 0.01, "s1": 4.0, "s2": 3.99, "s3": 3.96, "s4": 3.19, "s5": 1.24}
    layers = containerizing._layers([entry(**shards)])
    assert [str(file) for layer in layers for file in layer] == list(shards)
    assert [sum(shards[str(file)] for file in layer) < 10 for layer in layers] == [True, True]
    assert not capsys.readouterr().err


def test_a_file_that_is_too_large_is_alone_in_its_layer_and_named(capsys):
    assert len(containerizing._layers([entry(a=0.1, weights=16, z=0.1)])) == 3
    assert "weights of a:1 is one file of 16" in capsys.readouterr().err


def test_every_file_is_copied_once_and_any_user_may_read_it(stub_bento, monkeypatch):
    def files_in(folder):
        return [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]

    monkeypatch.setattr(containerizing, "MOST_LAYER_BYTES", 1)
    with construct_containerfile(stub_bento[1], False) as (context, usual):
        context = Path(context)
        (context / "src/service.py").chmod(0o600)
        before = files_in(context / "models")
        text = containerizing._rearranged(context, Path(usual).read_text())
        layers = re.findall(r"^COPY (layer-\d+/models) ", text, re.MULTILINE)
        assert [len(files_in(context / layer)) for layer in layers] == [1, 1, 1]
        after = [file for layer in (*layers, "models") for file in files_in(context / layer)]
        assert sorted(after) == sorted(before)
        assert all(path.stat().st_mode & 0o004 for path in context.rglob("*"))
