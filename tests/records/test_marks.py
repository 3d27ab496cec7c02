"""What a data set marks as bad is neither learnt nor taken for a right answer."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from okazu.catalog.behaviour import Behaviour
from okazu.engines.vocabulary import Vocabulary
from okazu.errors import OkazuError
from okazu.prepare.training import as_lesson
from okazu.records.columns import Columns
from okazu.records.reading import read_records, read_training_records
from okazu.verify.questions import as_questions

MARKS = [{"label": False}, {"train": False}, {"weight": 0}, {"Weight": 0.0}, {"training": "False"}]
GOOD = {"prompt": "Q", "completion": "good"}


def written(folder, *rows):
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "a.jsonl"


def expected(records):
    return [question.expected for question in as_questions(records)]


@pytest.mark.parametrize("read", [read_records, read_training_records])
@pytest.mark.parametrize("mark", [*MARKS, {"kto_tag": False}])
def test_a_marked_record_is_skipped_and_counted(tmp_path, capsys, read, mark):
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "bad"}]
    kept = GOOD | {"label": True, "train": True, "weight": 1}
    file = written(tmp_path, kept, GOOD | {"completion": "bad"} | mark, {"messages": chat} | mark)
    assert expected(read(file)) == ["good"]
    assert capsys.readouterr().err == (
        f"Warning: Skipped 2 of 3 records that are marked as bad. The first is at {file}:2.\n"
    )


@pytest.mark.parametrize(
    "cells", ["label,True,False", "Label,TRUE,FALSE", "train,,no", "train,1,0", "weight,1.0,0.0"]
)
def test_a_table_marks_a_row_with_a_text(tmp_path, cells):
    name, good, bad = cells.split(",")
    (tmp_path / "a.csv").write_text(f"prompt,completion,{name}\nQ,good,{good}\nQ,bad,{bad}\n")
    assert expected(read_records(tmp_path / "a.csv")) == ["good"]


def test_a_label_that_is_the_answer_or_a_class_marks_nothing(tmp_path):
    file = written(tmp_path, {"text": "Q", "label": False}, {"text": "Q", "label": 0})
    assert expected(read_records(file)) == ["false", "0"]
    file = written(tmp_path, {"prompt": "Q", "weight": 0})
    assert expected(read_records(file, Columns(answer="weight"))) == ["0"]
    assert len(read_records(written(tmp_path, *(GOOD | {"label": n} for n in range(3))))) == 3
    with pytest.raises(OkazuError, match=r"a\.jsonl:2: Its label is 0, which may mark"):
        read_records(written(tmp_path, GOOD | {"label": 1}, GOOD | {"label": 0}))


TURN_MARKS = [*MARKS, {"loss": False}, {"masked": True}, {"train_detail": [{"train": False}]}]


@given(
    st.lists(st.none() | st.sampled_from(TURN_MARKS), min_size=1, max_size=5),
    st.sampled_from([{}, {"system_prompt": "S"}, {"prompt_template": "{instruction}"}]),
)
def test_just_the_unmarked_answers_of_a_chat_are_learnt(tmp_path_factory, marks, declared):
    chat = []
    for number, mark in enumerate(marks):
        chat.append({"role": "user", "content": "Q", "weight": 0})
        chat.append({"role": "assistant", "content": f"A{number}"} | (mark or {}))
    file = written(tmp_path_factory.getbasetemp(), GOOD, {"messages": chat})
    good = [f"A{number}" for number, mark in enumerate(marks) if not mark]
    records = read_training_records(file, quiet=True)[1:]
    assert expected(records) == good[-1:]
    for record in records:
        messages, _, learnt = as_lesson(
            record, behaviour := Behaviour(**declared), None, Vocabulary()
        )
        answers = [messages[index]["content"] for index in learnt]
        assert answers == (good[-1:] if behaviour.template else good)
        assert "A0" in json.dumps(messages)


def test_marked_answers_are_counted(tmp_path, capsys):
    ask, bad = {"from": "human", "value": "Q"}, {"from": "gpt", "value": "A", "weight": 0}
    read_training_records(written(tmp_path, [ask, bad, ask, bad | {"weight": 1}, ask, bad]))
    assert "Left out 2 of the answers" in capsys.readouterr().err
