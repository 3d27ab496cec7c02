import json
import shutil

import pytest

from okazu import LLM
from okazu.store.lock import Lock
from tests.harness.commands import okazu, refusal
from tests.harness.images import chat, gap, picture, saved, served_steps
from tests.harness.inprocess import really_hosting
from tests.harness.projects import append, declare

DATA = saved(picture())


@pytest.fixture
def own(seeing, tmp_path):
    left_out = shutil.ignore_patterns("captured", "history", "okazu.lock")
    return shutil.copytree(seeing, tmp_path / "own", ignore=left_out)


def test_python_and_a_batch_read_the_same_image(own):
    (file := own / "a.png").write_bytes(DATA)
    short = {"model": "one", "temperature": 0, "max_tokens": 6}
    with LLM("tiny", project=own) as llm:
        given = file, DATA, picture()
        [text] = {llm.generate("What?", images=[each], **short).text for each in given}
        assert text != llm.generate("What?", **short).text
    (own / "in.csv").write_text("image,prompt\na.png,What?\ngone.png,What?\n")
    flags = "-m", "one", "--temperature", 0, "--max-tokens", 6
    okazu(own, "batch", "in.csv", "out.jsonl", *flags, status=(0, 1))
    good, bad = map(json.loads, (own / "out.jsonl").read_text().splitlines())
    assert good["columns"] == {"image": "a.png"} and good["text"] == text
    assert "gone.png" in str(bad["error"])


def test_one_key_turns_images_off_and_on_with_no_new_version(own):
    okazu(own, "prepare")
    file, before = own / "models/tiny.yaml", Lock.of(own).models["tiny"]
    declared = file.read_text()
    file.write_text(declared.replace("images: true", "images: false"))
    with really_hosting(own) as server:
        reply = server.call(
            "POST", "/v1/chat/completions", {"model": "one", "messages": chat(DATA)}
        )
        assert "tiny reads no images" in reply.text and server.answer("one", "Hi")
    file.write_text(declared)
    okazu(own, "prepare")
    assert Lock.of(own).models["tiny"].adapters == before.adapters


def test_verify_fails_an_engine_that_leaves_out_the_encoders_lora(own, monkeypatch):
    monkeypatch.setattr("okazu.engines.llamacpp.images.lora_of", lambda adapter: {})
    [*_, run] = json.loads(okazu(own, "verify", "tiny:one", "--json", status=1).stdout)
    failed = {
        check["name"]: check["finding"] for check in run["checks"] if check["passed"] is False
    }
    assert "as PEFT does without its LoRA on the image encoder" in failed["encoder"]


@pytest.mark.suite("vision")
def test_a_merged_model_keeps_the_encoders_lora_and_the_adapters_own_size(own, made):
    declare(own, adapters_small=f"base: tiny\nsource: {made / 'small'}")
    okazu(own, "merge", "small", "--name", "merged")
    append(own / "models/merged.yaml", "dtype: float32")
    with really_hosting(own, "tiny", "merged") as server:
        assert (
            gap(*(served_steps(server, name, (DATA, "A")) for name in ("small", "merged"))) < 0.02
        )


def test_training_on_images_adapts_the_encoder_and_a_new_image_makes_a_version(own):
    for number in range(4):
        picture(number).save(own / f"{number}.png")
    rows = "".join(f"{number}.png,What?,{'ab'[number % 2]}\n" for number in range(4))
    (own / "dots.csv").write_text(f"image,prompt,completion\n{rows}")
    okazu(own, "train", "dots.csv", "--epochs", 2, "--image-size", 192)
    append(file := own / "models/tiny.yaml", "image_size: 64")
    with really_hosting(own) as server:
        assert server.runner.supervisors["tiny"].adapters["dots"].adapts_encoder
        lengths = [
            served_steps(server, name, (DATA, "A"))["prompt_tokens"] for name in ("tiny", "dots")
        ]
        assert lengths[0] < 30 < lengths[1]
    picture(9).save(own / "0.png")
    okazu(own, "prepare")
    assert "dots@2" in okazu(own, "history", "dots").stdout
    file.write_text(file.read_text().replace("images: true", "images: false"))
    assert "on text alone" in okazu(own, "verify", "dots", status=(0, 1)).stderr
    file.write_text(file.read_text().replace("images: false", ""))
    assert "has an image, but tiny reads none" in refusal(own, "prepare")


def test_a_model_with_a_processor_that_cannot_be_followed_is_added_for_text(made, tmp_path):
    file = shutil.copytree(made / "model", tmp_path / "odd") / "processor_config.json"
    file.write_text(file.read_text().replace('"do_normalize": true', '"do_normalize": false'))
    assert "for text alone" in okazu(project := declare(tmp_path / "a"), "add", file.parent).stderr
    assert "images" not in (project / "models/odd.yaml").read_text().replace(str(tmp_path), "")
