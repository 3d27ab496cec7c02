"""Parquet, Excel, named columns, tool calls, and data sets on the Hub."""

import json
import sys
from datetime import datetime
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from okazu.batch.rows import read_prompts
from okazu.errors import OkazuError
from okazu.records.columns import Columns
from okazu.records.reading import columns_in, read_records, read_texts
from tests.harness.hub import hub
from tests.harness.processes import refusal, run
from tests.harness.projects import declare
from tests.records.test_records import PAIRS, ROWS, chats, lines, read

HEADER = ["prompt", "completion"]
FUNCTION = {"name": "weather", "description": "Now.", "parameters": {"type": "object"}}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}


def pairs(file, *columns):
    return [tuple(m.content for m in r.messages) for r in read_records(file, Columns(*columns))]


def parquet(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    return file


def workbook(file, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file


@pytest.mark.parametrize(
    "rows", [ROWS, [{"messages": each, "at": datetime(2026, 1, 2)} for each in chats()]]
)
def test_parquet_means_the_same(tmp_path, rows):
    assert pairs(parquet(tmp_path / "a.Parquet", rows)) == PAIRS


@pytest.mark.parametrize(
    "rows",
    [
        [HEADER, *PAIRS],
        [["Schedules"], [], ["Prompt ", "Answer", None], PAIRS[0], [], [PAIRS[1][0], 42]],
        [[], [None, *HEADER], *([None, *pair] for pair in PAIRS)],
    ],
)
def test_a_workbook_means_the_same(tmp_path, rows):
    file = workbook(tmp_path / "a.XLSX", notes=[["Ask first."]], data=rows)
    assert pairs(file) == PAIRS
    assert [row.fields["prompt"] for row in read_prompts(file)] == [prompt for prompt, _ in PAIRS]


def test_a_bad_table_is_named_with_its_cause(tmp_path):
    (tmp_path / "cut.parquet").write_bytes(parquet(tmp_path / "a.parquet", ROWS).read_bytes()[:-9])
    (tmp_path / "text.xlsx").write_text("prompt,completion\na,b")
    parquet(tmp_path / "blank.parquet", [*ROWS, {"prompt": "a", "completion": None}])
    workbook(tmp_path / "two.xlsx", train=[HEADER, *PAIRS], test=[HEADER, *PAIRS])
    workbook(tmp_path / "blank.xlsx", data=[["Title"], HEADER, ["a", None]])
    causes = {
        "cut.parquet": "not a whole Parquet file",
        "text.xlsx": "not an Excel workbook",
        "blank.parquet": "record 3: This record's answer is blank",
        "two.xlsx": "The sheets train and test each hold a table",
        "blank.xlsx": ":3: This record's answer is blank",
    }
    for name, cause in causes.items():
        with pytest.raises(OkazuError, match=cause):
            read_records(tmp_path / name)


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("text,label\nlate,1", ()),
        ("Tickets\nid;Ticket Text;Team\n7;late;1", ("ticket text", "TEAM")),
        ("prompt,answer,fixed\nlate,0,1", (None, "fixed")),
        ("body,input,output\nlate,no,1", ("body", None)),
        ('{"body": "late", "team": 1, "messages": []}', ("body", "team")),
    ],
)
def test_columns_can_be_named(tmp_path, content, columns):
    (tmp_path / "a.csv").write_text(content)
    assert pairs(tmp_path / "a.csv", *columns) == [("late", "1")]


def test_a_column_that_is_missing_is_named_and_none_is_taken_in_its_place(tmp_path):
    file = tmp_path / "a.csv"
    file.write_text("prompt,completion,team\na,b,c")
    with pytest.raises(OkazuError, match=r"no column teem\. Did you mean team"):
        pairs(file, None, "teem")
    assert columns_in(file, [Columns(None, "teem")]) == Columns()
    file.write_text("body,team\na,b")
    with pytest.raises(OkazuError, match="--prompt-column and --answer-column"):
        pairs(file)
    file.write_text("text,label\nlate,1")
    assert read_texts(file) == ["late"]


def test_tool_calls_mean_the_same_in_openais_and_sharegpts_formats(tmp_path):
    function = CALL | {"arguments": json.dumps(CALL["arguments"])}
    messages = [
        {"role": "user", "content": "Oslo?"},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"id": "call_2_0", "function": function}],
        },
        {"role": "tool", "tool_call_id": "call_2_0", "content": "Snow"},
        {"role": "assistant", "content": "Cold."},
    ]
    turns = zip(
        ("human", "function_call", "observation", "gpt"),
        ("Oslo?", json.dumps(CALL), "Snow", "Cold."),
        strict=True,
    )
    openai = {"messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
    sharegpt = {
        "conversations": [{"from": who, "value": text} for who, text in turns],
        "tools": json.dumps([FUNCTION]),
    }
    records = read(tmp_path, "a.jsonl", lines([openai, sharegpt]))
    records += read_records(parquet(tmp_path / "a.parquet", [openai]))
    for record in records:
        assert (record.messages, record.tools) == (records[0].messages, records[0].tools)
    _, call, result, _ = records[0].messages
    assert call.tool_calls[0].arguments == '{"city": "Oslo"}'
    assert result.tool_call_id == call.tool_calls[0].id and records[0].tools[0].name == "weather"
    function["arguments"] = '{"city": "Os'
    with pytest.raises(OkazuError, match=":1: Message 2 has a bad tool call"):
        read(tmp_path, "a.jsonl", lines([openai]))


@pytest.mark.suite("slow")
def test_a_data_set_on_the_hub_is_copied_into_the_project(tmp_path):
    for index, row in enumerate(ROWS):
        parquet(tmp_path / f"one/data/train-0000{index}-of-00002.parquet", [row])
    parquet(tmp_path / "one/data/test-00000-of-00001.parquet", ROWS)
    for language in ("en", "fr"):
        parquet(tmp_path / f"two/{language}/train-00000-of-00001.parquet", ROWS)
    sets = {f"datasets/team/{name}": tmp_path / name for name in ("one", "two")}
    script = "from okazu.project.training_files import Path, data_file; import sys;"
    script += "print(data_file(sys.argv[1], Path.cwd()))"
    project = declare(tmp_path / "project", models_m="source: ./m")
    with hub(sets) as (url, _):
        for given in ("team/one", "https://huggingface.co/datasets/team/two/tree/main/fr"):
            file = run(project, sys.executable, "-c", script, given, HF_ENDPOINT=url).stdout
            assert pairs(Path(file.strip())) == PAIRS
        assert "several sets of data (en/" in refusal(project, "train", "team/two", HF_ENDPOINT=url)
        assert "nor a Hub data set" in refusal(project, "train", "team/none", HF_ENDPOINT=url)
        assert "is not a file" in refusal(project, "train", "dta/a.csv", HF_ENDPOINT=url)
    assert sorted(each.name for each in (project / "data").iterdir()) == [
        "one.jsonl",
        "two-fr.jsonl",
    ]
