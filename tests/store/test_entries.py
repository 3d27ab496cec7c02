import json
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from bentoml._internal.models import ModelStore
from hypothesis import given, settings
from hypothesis import strategies as st

from okazu.errors import OkazuError, file_errors_explained
from okazu.store.entries import Store
from okazu.store.manifest import Description


def store_in(folder):
    (folder / "models").mkdir()
    return Store(folder / "models")


@pytest.fixture
def store(tmp_path):
    return store_in(tmp_path)


def put(store, name, content, then=lambda: None):
    def make(draft):
        (draft / "model.gguf").touch(0o600)
        (draft / "model.gguf").write_text(content)
        then()
        return Description()

    return store.ensure(name, "model", {"content": content}, make)


def fail():
    raise KeyboardInterrupt


def bentoml_lists(store):
    return {str(model.tag) for model in ModelStore(str(store.folder)).list()}


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(*map(st.sampled_from, (["put", "fail", "delete"], "ab", "xyz"))), max_size=12
    )
)
def test_the_store_holds_exactly_what_was_finished_and_not_deleted(steps):
    with tempfile.TemporaryDirectory() as folder:
        store, expected = store_in(Path(folder)), {}
        for action, name, content in steps:
            if action != "delete":
                with suppress(KeyboardInterrupt):
                    entry = put(store, name, content, fail if action == "fail" else lambda: None)
                    assert expected.setdefault((name, content), entry.tag) == entry.tag
            elif tag := expected.pop((name, content), None):
                store.delete(tag)
            assert bentoml_lists(store) == set(expected.values())
            assert all(store.get(t).weights.read_text() == key[1] for key, t in expected.items())
        assert not list(store.state.glob("drafts/*"))


def test_the_same_recipe_is_made_once_and_stored_once_under_any_name(store):
    first = put(store, "a", "x")
    assert put(store, "a", "x", fail) == first
    assert put(store, "b", "x", fail).weights.samefile(first.weights)
    assert put(store, "a", "y").version != first.version


def test_a_long_job_holds_up_no_other_entry(store):
    with ThreadPoolExecutor() as pool:
        slow = put(store, "a", "x", lambda: pool.submit(put, store, "b", "y").result(30))
    assert slow.weights.read_text() == "x" and len(bentoml_lists(store)) == 2


def test_a_hollow_entry_is_made_again_only_for_what_needs_its_weights(store):
    store.hollow(put(store, "a", "x"))
    parent = put(store, "a", "x")
    assert parent.is_hollow and not parent.weights.exists()

    def convert(draft):
        (draft / "model.gguf").write_text(parent.weights.read_text() * 2)
        return Description()

    assert store.ensure("a.gguf", "form", {}, convert, parent).weights.read_text() == "xx"
    assert store.is_sound(parent.tag)


def test_any_user_can_read_an_entry(store):
    entry = put(store, "a", "x")
    assert all(path.stat().st_mode & 0o004 for path in [entry.path, *entry.path.iterdir()])


def test_a_cut_off_file_is_named(store):
    entry = put(store, "a", "xyz")
    entry.weights.write_text("x")
    with pytest.raises(OkazuError, match=r"model\.gguf is missing or was altered\. Run `bentoml"):
        store.get(entry.tag)


def test_an_entry_of_a_newer_format_asks_for_an_upgrade(store):
    entry = put(store, "a", "x")
    (entry.path / "okazu.json").write_text(json.dumps({"format_version": 999}))
    with pytest.raises(OkazuError, match="Upgrade okazu"):
        store.get(entry.tag)


def test_a_disk_that_fills_up_is_explained_and_leaves_no_entry(store):
    with pytest.raises(OkazuError, match=r"The disk is full.*Free some"), file_errors_explained():
        put(store, "a", "x", lambda: Path("/dev/full").write_text("x"))
    assert bentoml_lists(store) == set()


def test_what_cannot_fit_is_refused_before_it_is_written(store):
    with pytest.raises(OkazuError, match="the disk is too full: it needs"):
        store.require_space(shutil.disk_usage(store.folder).total + 1)
