import shutil

import pytest

from okazu.project.start import ready_to_serve
from okazu.settings import Settings
from okazu.store.entries import Store
from tests.harness.projects import append
from tests.harness.stubs import write_adapter


def test_a_start_makes_only_what_has_changed(stub, fake, tmp_path, monkeypatch, capsys):
    settings = Settings(engine="llamacpp", llama_server=fake["OKAZU_LLAMA_SERVER"])
    for seed, name in enumerate(("cron", "support")):
        (stub / "adapters" / name).mkdir()
        write_adapter(stub / "adapters" / name / "adapter.gguf", seed)

    def cron():
        return ready_to_serve(stub, settings).models["stub"].adapters["cron"].stable

    link, template = tmp_path / "latest", tmp_path / "own.jinja"
    link.symlink_to(stub / "adapters/cron")
    template.write_text("{{ 1 }}")
    (stub / "adapters/cron.yaml").write_text(
        f"base: stub\nsource: {link}\nchat_template: {template}\n"
    )
    append(stub / "models/stub.yaml", "tensor_parallel: 2")
    first = cron()
    with monkeypatch.context() as patch:
        patch.setattr(Store, "ensure", lambda *_: pytest.fail("it made an entry again"))
        assert cron() == first
    assert capsys.readouterr().err.count("tensor_parallel has no effect") == 2
    template.write_text("{{ 2 }}")
    assert cron().chat_template == "{{ 2 }}"
    append(stub / "adapters/cron.yaml", "system_prompt: Hi")
    assert cron().behaviour.system == "Hi"
    link.unlink()
    link.symlink_to(stub / "adapters/support")
    second = cron()
    assert second.weights != first.weights
    Store.open().delete(second.served.tag)
    assert Store.open().has(cron().served.tag)
    shutil.copytree(stub / "adapters/cron", link, dirs_exist_ok=True)
    assert cron().weights == first.weights
