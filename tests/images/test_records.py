import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from okazu.batch.rows import read_prompts
from okazu.errors import OkazuError
from okazu.images import data_url
from okazu.records.reading import read_records
from tests.harness.images import chat, picture, saved

DATA = saved(picture())
ANSWER = {"role": "assistant", "content": "Dots"}
TEXT = {"type": "text", "text": "What?"}


def asked(*content):
    return {"messages": [{"role": "user", "content": list(content)}, ANSWER]}


def read(file):
    [record] = read_records(file, images=True)
    question, answer = record.messages
    return question.text, [image.data for image in question.images], answer.content


@pytest.fixture
def file(tmp_path):
    (tmp_path / "my scans").mkdir()
    (tmp_path / "my scans/a.png").write_bytes(DATA)
    return tmp_path / "a.jsonl"


@pytest.mark.parametrize(
    "record",
    [
        {"Image": "my scans/a.png", "prompt": "What?", "completion": "Dots"},
        {"file_name": "my scans\\a.png", "question": "What?", "answer": "Dots"},
        {"image": data_url(DATA), "prompt": "What?", "completion": "Dots"},
        {"images": ["./my scans/a.png"]} | asked({"type": "image"}, TEXT),
        {"images": ["my scans/a.png"]} | asked({"type": "text", "text": "<image>\nWhat?"}),
        asked({"type": "image", "image": "my scans/a.png"}, TEXT),
        asked({"type": "image_url", "image_url": {"url": data_url(DATA)}}, TEXT),
    ],
    ids=range(7),
)
def test_each_trainers_spelling_means_the_same(file, record):
    file.write_text(json.dumps(record))
    assert read(file) == ("[image]What?", [DATA], "Dots")


def test_tables_mean_the_same(file):
    csv, parquet = file.with_suffix(".csv"), file.with_suffix(".parquet")
    csv.write_text("\ufeffIMAGE;Prompt;Answer\r\n my scans/a.png ;What?;Dots\r\n")
    row = {"image": {"bytes": DATA, "path": "gone.png"}, "prompt": "What?", "completion": "Dots"}
    pq.write_table(pa.Table.from_pylist([row]), parquet)
    assert read(csv) == read(parquet) == ("[image]What?", [DATA], "Dots")


def test_for_a_text_model_such_a_column_is_like_any_other(file):
    file.write_text(json.dumps({"image": "nginx:1", "prompt": "What?", "completion": "Dots"}))
    assert read_records(file)[0].messages[0].content == "What?"


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        ("gone.png", "gone.png does not exist"),
        ("a.jsonl", "is no PNG"),
        ("https://example.invalid/a.png", "fetches no URL"),
        (["my scans/a.png"] * 2, r"places for 1 image\(s\), but its image column has 2"),
    ],
)
def test_a_bad_image_is_named_with_its_line(file, image, cause):
    file.write_text(json.dumps({"image": image, "prompt": "<image>What?", "completion": "Dots"}))
    with pytest.raises(OkazuError, match=f"a.jsonl:1: .*{cause}"):
        read(file)


def test_a_file_name_may_name_a_document(file):
    file.write_text(json.dumps({"file_name": "a.pdf", "prompt": "What?", "completion": "Dots"}))
    assert read(file) == ("What?", [], "Dots")


def test_a_caption_is_the_answer_to_its_image(file):
    (csv := file.with_suffix(".csv")).write_text("file_name,text\nmy scans/a.png,Dots\n")
    assert read(csv) == ("[image]", [DATA], "Dots")


def test_a_logged_call_with_an_image_is_left_out_for_a_text_model(file):
    reply = {"choices": [{"message": ANSWER, "finish_reason": "stop"}]}
    calls = [{"messages": chat(*parts)} for parts in ([DATA, "What?"], ["Hi"])]
    file.write_text("".join(f"{json.dumps({'request': c, 'response': reply})}\n" for c in calls))
    assert [len(read_records(file, images=images)) for images in (False, True)] == [1, 2]


def test_a_batch_reads_a_parts_own_path_and_keeps_a_tables(file):
    file.write_text(
        json.dumps(
            {"messages": asked({"type": "image", "image": "my scans/a.png"}, TEXT)["messages"][:1]}
        )
    )
    [row] = read_prompts(file, images=True)
    assert row.fields["messages"] == chat(DATA, "What?")
    rows = [{"image": {"bytes": data, "path": "a"}, "prompt": "What?"} for data in (DATA, b"II*")]
    pq.write_table(pa.Table.from_pylist(rows), parquet := file.with_suffix(".parquet"))
    good, bad = read_prompts(parquet, images=True)
    assert good.given["image"] == "a" and "is no PNG" in bad.problem
