import shutil

import pytest

from tests.harness import chaos, commands
from tests.harness.stubs import write_adapter


@pytest.mark.suite("slow")
def test_random_faults_break_no_answer_and_no_store(stub, fake, tmp_path):
    commands.okazu(stub, "prepare", "stub", **fake)
    replica = shutil.copytree(stub, tmp_path / "replica")
    weights = {1: (stub / "adapters/cron.gguf").read_bytes()}
    for number in (2, 3, 4):
        write_adapter(file := tmp_path / f"{number}.gguf", seed=number)
        commands.okazu(stub, "add", file, "--name", "cron", "--update", **fake)
        weights[number] = file.read_bytes()

    def is_from(number, text):
        """The fake engine answers with the folder that it loaded."""
        [file] = tmp_path.glob(f"replica-home/**/{text.split()[0].replace(':', '/')}/*.gguf")
        return file.read_bytes() == weights[number]

    counts, _ = chaos.run(
        stub, replica, 12, is_from, FAKE_PATCHED=1, FAKE_TOKEN_SECONDS=0.002, **fake
    )
    assert counts["answer"] and counts["disconnect"] and counts["restarts"], counts
