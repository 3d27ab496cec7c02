"""The reader itself, as a batch uses it."""

import json
import random
import tracemalloc

import pytest

from okazu.batch.rows import read_prompts
from okazu.errors import OkazuError
from okazu.records import json_rows

ROWS = [{"prompt": "Grüße, 狐", "model": "cron"}, {"prompt": "two"}]
CSV = 'prompt,model\n"Grüße, 狐",cron\ntwo,\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_prompts(tmp_path / name))

    return read


def prompts_of(rows):
    return [(row.number, row.fields.get("prompt")) for row in rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV.encode()),
        ("a.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", "Monday's prompts\n\nPrompt; Model\nGrüße, 狐;cron\n;\ntwo".encode()),
        ("a.tsv", "prompt\tmodel\nGrüße, 狐\tcron\ntwo\t\n".encode("utf-16")),
        ("a.jsonl", JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("a.txt", JSONL.encode()),
        ("a.txt", "Prompt\tModel\r\nGrüße, 狐\tcron\r\ntwo\t\r\n".encode("utf-16")),
        ("a.csv", f"Prompt,\n{CSV}".encode()),
        ("a.json", JSONL.encode()),
        ("a.json", json.dumps(ROWS, indent=2).encode()),
        ("a.json", json.dumps(ROWS).encode()),
        ("a.txt", "For Monday\nPrompt\tModel\tMax tokens\nGrüße, 狐\tcron\ntwo\t\n".encode()),
    ],
    ids=range(12),
)
def test_a_file_as_people_save_it_gives_the_same_rows(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert [row.fields for row in read_prompts(tmp_path / name)] == ROWS


def test_an_unclosed_quote_costs_one_row_and_a_lone_column_keeps_its_commas(tmp_path):
    (tmp_path / "a.csv").write_text('prompt\n"open\na, b\nc\n')
    rows = [(row.number, row.fields.get("prompt")) for row in read_prompts(tmp_path / "a.csv")]
    assert rows == [(2, None), (3, "a, b"), (4, "c")]


@pytest.mark.parametrize(
    "prompts",
    [["Hi", "Name audio, text, video", "x"], ["Best: audio, text, video?", "    def f():"]],
)
def test_a_prompt_is_no_header_and_keeps_its_indent(tmp_path, prompts):
    (tmp_path / "a.csv").write_text("\n".join(["prompt", *prompts]))
    assert [row.fields["prompt"] for row in read_prompts(tmp_path / "a.csv")] == prompts


@pytest.mark.parametrize(
    "value",
    [
        {"prompt": {"0": "Grüße, 狐", "1": "two"}, "model": {"0": "cron", "1": None}},
        {"9": ROWS[0], "10": ROWS[1]},
        {"columns": [*ROWS[0]], "index": [0, 1], "data": [[*ROWS[0].values()], ["two", None]]},
        {"schema": {"fields": [{"name": "prompt"}]}, "data": ROWS},
        {"prompt": ["Grüße, 狐", "two"], "model": ["cron", float("nan")]},
        {"data": ROWS},
        ROWS,
    ],
    ids=["columns", "index", "split", "table", "lists", "data", "records"],
)
@pytest.mark.parametrize(("name", "indent"), [("a.json", None), ("a.json", 2), ("a.jsonl", None)])
def test_a_table_as_pandas_writes_it_gives_its_rows(read, value, name, indent):
    assert [row.fields for row in read(name, json.dumps(value, indent=indent))] == ROWS


def test_a_single_column_from_pandas_is_a_row_for_each_cell(read):
    rows = read("a.json", '{"prompt": {"0": "at noon", "1": "at 6"}}')
    assert prompts_of(rows) == [(1, "at noon"), (2, "at 6")]


def test_a_table_with_named_rows_is_not_taken_for_one_record(read):
    with pytest.raises(OkazuError, match="orient='records'"):
        read("a.json", '{"prompt": {"a": "x", "b": "y"}, "model": {"a": "cron", "b": "cron"}}')


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": {"city": "Oslo", "day": "Monday"}},
        {"messages": [{"role": "user", "content": "a"}], "stop": ["."]},
        {"examples": [{"a": 1}], "prompt": "a"},
        {"role": "admin", "prompt": "a"},
    ],
)
def test_a_record_that_looks_like_a_table_or_a_message_stays_a_record(read, record):
    for name, text in (("a.jsonl", json.dumps(record)), ("a.json", json.dumps([record]))):
        assert [row.fields for row in read(name, text)] == [record]


def test_nan_is_an_empty_cell(read):
    [row] = read("a.jsonl", '{"instruction": "at noon", "input": NaN, "max_tokens": NaN}')
    assert row.fields == {"instruction": "at noon"}


@pytest.mark.parametrize(
    "lines",
    [
        ["ticket,kind", "late,complaint", "where is it,question", "thanks,praise"],
        ["ticket;kind", "late;complaint", "a, question, b;praise", "thanks;praise"],
        ["ticket, kind", "where is it, question", "thanks, praise"],
        ["ticket,kind,", "late,complaint,", ",,", "where is it,question,", "thanks,praise,"],
        [",ticket,kind", "0,where is it,question", "1,thanks,praise"],
        ["For Monday", "", "ticket,kind", "the reply was,prompt", "thanks,praise"],
        ["1,late", "2,question", "3,thanks"],
        ["ticket,kind", '"I have a', "question", 'for you",praise'],
        ["kind", "complaint", "question", "praise"],
    ],
    ids=range(9),
)
def test_a_row_of_data_is_never_taken_for_the_header(read, lines):
    with pytest.raises(OkazuError, match="No header names the prompt column"):
        read("a.csv", "\n".join(lines))


@pytest.mark.parametrize(
    "title", ["Tickets, May", "Exported:,2024-05-01\n", "Tickets,\n,", "sep=,", "Prompt", "A\nB"]
)
def test_a_title_may_stand_above_a_header_with_the_users_own_columns(read, title):
    [row] = read("a.csv", f"{title}\nticket,question\n1,why")
    assert row.fields == {"ticket": "1", "question": "why"}


def test_one_word_above_a_lone_column_is_a_title(read):
    assert read("a.csv", "Export\ntext\nwhy")[0].fields == {"text": "why"}


def test_a_row_of_separators_is_blank_below_a_lone_column_too(read):
    assert prompts_of(read("a.csv", "prompt\n,\na")) == [(3, "a")]


def test_the_first_row_does_not_displace_the_header(read):
    assert prompts_of(read("a.csv", "prompt\nList audio, text")) == [(2, "List audio, text")]
    assert prompts_of(read("a.csv", "prompt,kind (new)\nwhy,question")) == [(2, "why")]


def test_a_name_in_the_header_may_have_two_lines(read):
    [row] = read("a.csv", 'prompt,"Note\n(mine)"\na,b')
    assert (row.number, row.given) == (3, {"prompt": "a", "Note\n(mine)": "b"})


@pytest.mark.parametrize(
    "bad",
    [b'{"prompt": "cut', b'{"prompt":', b"{", b'{"prompt": "a"} b', b'"a","b"', b"7", b"[INFO] a",
     b'{"prompt": "caf\xe9"}', b'{"id": "\\ud83d"}', b"[" * 100_000, b"9" * 5000],
    ids=range(11),
)  # fmt: skip
def test_a_bad_line_of_json_costs_one_row(read, bad):
    rows = read("a.jsonl", b'{"prompt": "a"}\n%b\n{"prompt": "b"}\n%b' % (bad, bad))
    assert prompts_of(rows) == [(1, "a"), (2, None), (3, "b"), (4, None)]
    assert [bool(row.problem) for row in rows] == [False, True, False, True]


@pytest.mark.parametrize(("name", "form"), [("a.jsonl", '{"prompt": "%s"}\n'), ("a.txt", "%s\n")])
def test_a_row_over_the_limit_costs_one_row(read, name, form):
    rows = read(name, form % ("a" * 9 * 2**20) + form % "b")
    assert "larger than 8 MB" in rows[0].problem and prompts_of(rows[1:]) == [(2, "b")]


@pytest.mark.parametrize(
    ("content", "place"),
    [
        ('[{"prompt": "a"}, {"prompt": "b"}, 7]', "a.json, record 3"),
        ('{"prompt": "a"}{"prompt": "b"}{"id": "\\ud83d"}', "a.json, record 3"),
        ('[\n"a",\n7\n]', "a.json, record 2"),
        ('[\n{"prompt": "a"},\n7\n]', "a.json:3"),
    ],
)
def test_a_row_is_named_by_its_number_where_its_line_would_not_tell(read, content, place):
    assert [row.place("a.json") for row in read("a.json", content) if row.problem] == [place]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"prompt": "a"}, {"prompt" "b"}]', ", record 2: This is not valid JSON"),
        ('{\n"prompt": "a"\n}\n{\n"prompt" "b"\n}', ":4: This is not valid JSON"),
        ('[\n{"prompt": "a"}\n]\n{"prompt": "b"}', ":4: The file goes on after its list"),
        ('// Prompts\n[\n{"prompt": "a"}\n]', ":1: This is not valid JSON"),
    ],
)
def test_broken_json_that_hides_where_the_rows_end_refuses_the_file(read, content, message):
    with pytest.raises(OkazuError, match=message):
        read("a.json", content)


def test_prompts_in_a_text_file_may_be_json_themselves(read):
    prompts = ['{"sku": 1}', "[1, 2]", '{"prompt": "a"}']
    assert prompts_of(read("a.txt", "\n".join(prompts))) == list(enumerate(prompts, 1))


def test_json_reads_the_same_wherever_a_chunk_ends(read, monkeypatch):
    rng = random.Random(0)
    cells = ["🦊" * 9, 'a "b" \\ \u2028', -1.5e-30, True, [{"a": [None]}], "]}", float("-inf")]
    for _ in range(150):
        monkeypatch.setattr(json_rows, "_CHUNK", rng.randint(1, 60))
        rows = [{"prompt": "a", "x": rng.choice(cells)} for _ in range(rng.randint(1, 5))]
        style = {"indent": rng.choice([None, 1]), "ensure_ascii": rng.random() < 0.5}
        values = rng.choice([rows, [rows], [{"data": rows}]])
        text = "\n".join(json.dumps(value, **style) for value in values)
        assert [row.given for row in read("a.json", text)] == rows


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [
        ("a.json", "[", '{"prompt": "%s"},', "]"),
        ("a.jsonl", "", '{"prompt": "%s"}\n', ""),
        ("a.csv", "prompt\n", "%s\n", ""),
        ("a.txt", "", "%s\n", ""),
    ],
)
def test_a_file_is_never_held_in_memory(tmp_path, name, start, row, end):
    (tmp_path / name).write_text(start + row % ("word " * 1000) * 2000 + end)
    tracemalloc.start()
    try:
        assert sum(not row.problem for row in read_prompts(tmp_path / name)) == 2000
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / name).stat().st_size / 5
    finally:
        tracemalloc.stop()
