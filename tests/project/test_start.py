import shutil

import pytest

from okazu.project import start
from okazu.settings import Settings
from okazu.store.entries import Store
from tests.harness.projects import append


def test_a_start_is_remembered_until_anything_that_it_read_changes(
    project, tmp_path, monkeypatch, capsys
):
    def cron():
        return start.ready_to_serve(project, Settings(engine="llamacpp"))["smollm2"].adapters[
            "cron"
        ]

    link, template = tmp_path / "latest", tmp_path / "own.jinja"
    link.symlink_to(project / "adapters/cron")
    template.write_text("{{ 1 }}")
    (project / "adapters/cron.yaml").write_text(
        f"base: smollm2\nsource: {link}\nchat_template: {template}\n"
    )
    append(project / "models/smollm2.yaml", "tensor_parallel: 2")
    first = cron()
    with monkeypatch.context() as patch:
        patch.setattr(start, "prepare", lambda *_: pytest.fail("it prepared again"))
        assert cron() == first
    assert capsys.readouterr().err.count("tensor_parallel has no effect") == 2
    template.write_text("{{ 2 }}")
    assert cron().chat_template == "{{ 2 }}"
    append(project / "adapters/cron.yaml", "system_prompt: Hi")
    assert cron().behaviour.system == "Hi"
    link.unlink()
    link.symlink_to(project / "adapters/support")
    second = cron()
    assert second.tag != first.tag
    Store.open().delete(second.served)
    assert Store.open().has(cron().served)
    shutil.copytree(project / "adapters/cron", link, dirs_exist_ok=True)
    assert cron().tag == first.tag
