import json

import pytest

from okazu.errors import OkazuError
from okazu.records.reading import read_records, read_texts, read_training_records

PAIRS = [("Café, at 9?", "0 9 * * *"), ('Say "hi";\nthen stop', "42")]
ROWS = [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,completion\n"Café, at 9?",0 9 * * *\n"Say ""hi"";\nthen stop",42\n'


def chats(role="role", content="content", user="user", assistant="assistant"):
    return [[{role: user, content: p}, {role: assistant, content: a}] for p, a in PAIRS]


def lines(rows):
    return "\n".join(map(json.dumps, rows))


def read(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_records(folder / name)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.JSONL", JSONL.encode("utf-8-sig")),
        ("a.jsonl", JSONL.replace("\n", "\r\n\r\n").encode("utf-16")),
        ("a.txt", JSONL),
        ("a.json", JSONL),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"data": ROWS})),
        ("a.jsonl", lines({"messages": chat, "id": 7} for chat in chats())),
        ("a.jsonl", lines(chats())),
        ("a.json", json.dumps(chats(), indent=1)),
        ("a.jsonl", lines({"conversations": c} for c in chats("from", "value", "human", "gpt"))),
        ("a.jsonl", lines({"prompt": chat[:1], "completion": chat[1:]} for chat in chats())),
        ("a.jsonl", lines({"Instruction": p, "input": "", "Output": a} for p, a in PAIRS)),
        ("a.jsonl", lines({"prompt": c[:1], "answer": c[1]["content"]} for c in chats())),
        ("a.jsonl", lines({"prompt": c[0]["content"], "completion": c[1:]} for c in chats())),
        ("a.jsonl", JSONL.replace('"42"', "42")),
        ("a.csv", CSV),
        ("a.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", "My data,\n,\n" + CSV.replace("prompt,completion", "Question , Answer") + ",\n"),
        ("a.csv", 'sep=;\nprompt;completion\nCafé, at 9?;0 9 * * *\n"Say ""hi"";\nthen stop";42'),
        ("a.tsv", 'input\toutput\nCafé, at 9?\t0 9 * * *\n\n"Say ""hi"";\nthen stop"\t42'),
        ("a.jsonl", lines(row | {"input": float("nan"), "history": []} for row in ROWS)),
        ("a.jsonl", lines(row | {"note": "\ud83d"} for row in ROWS)),
        ("a.json", json.dumps({k: dict(enumerate(row[k] for row in ROWS)) for k in ROWS[0]})),
        ("a.csv", "[Draft] Schedules\n" + CSV),
        ("a.csv", JSONL),
    ],
    ids=range(26),
)
def test_records_as_people_save_them_mean_the_same(tmp_path, name, content):
    found = [[(m.role, m.content) for m in r.messages] for r in read(tmp_path, name, content)]
    assert found == [[("user", prompt), ("assistant", answer)] for prompt, answer in PAIRS]


def test_rare_characters_in_utf8_are_never_taken_for_another_encoding(tmp_path):
    [record] = read(tmp_path, "a.csv", f"prompt,completion\n{'凋眶敖笨' * 9},ok")
    assert record.messages[0].content == "凋眶敖笨" * 9


def test_an_instruction_takes_its_input_and_system_prompt_and_an_answer_may_be_json(tmp_path):
    row = {
        "system_prompt": "Be brief.",
        "instruction": "Add.",
        "input": "1, 2",
        "output": {"sum": 3},
    }
    [record] = read(tmp_path, "a.jsonl", json.dumps(row))
    assert [m.content for m in record.messages] == ["Be brief.", "Add.\n\n1, 2", '{"sum": 3}']


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '\n{"prompt": "a"}', ":4: This record has no answer, only prompt."),
        ("a.jsonl", JSONL + '{"prompt": "a", \n' + JSONL, ":3: This is not valid JSON"),
        ("a.json", json.dumps([*ROWS, {"text": "a"}], indent=1), ":10: This record has no prompt"),
        ("a.json", json.dumps(ROWS)[:-1], "The list is never closed"),
        (
            "a.jsonl",
            lines([{"messages": chats()[0][:1]}]),
            ":1: This record does not end with an answer",
        ),
        (
            "a.jsonl",
            lines(chats(user="usr")),
            ":2: Message 1 has the unknown role usr. Did you mean user?",
        ),
        ("a.jsonl", lines([ROWS[0] | {"answer": "b"}]), "both completion and answer"),
        ("a.jsonl", lines([ROWS[0] | {"tools": [{}]}]), "tools are not a JSON list of functions"),
        ("a.jsonl", '{"prompt": "\\ud83d", "completion": "a"}', "half of a character"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
        ("a.jsonl", lines([[m | {"weight": 0} for m in chats()[0]]]), "is marked as bad"),
        ("a.jsonl", "\n", "holds no records"),
        ("a.csv", CSV + "one, two,three", ":5: This row has 3 cells, but the header has 2"),
        ("a.csv", CSV + "one,", ":5: This record's answer is blank"),
        ("a.csv", CSV + '"one,two\n', ":5: A quote in this row is not closed"),
        ("a.csv", CSV.encode("cp1252"), ":2: The text is not UTF-8"),
        ("a.csv", "a,b\nc,d", "No header names a prompt column and an answer column"),
        ("a.csv", "prompt,output,Output\na,b,c", "Two columns are named output"),
        ("a.arrow", b"PAR1\0\0\x15\x04", "is not a text file"),
        ("a.json", json.dumps([*ROWS, {"prompt": "a"}]), ", record 3: This record has no answer"),
        ("a.json", json.dumps(ROWS)[:-1] + ', {"a" 1}]', ", record 3: This is not valid JSON"),
        ("a.json", '{"prompt": {"0": "a", "1": "b"}, "output": {"0": "c", "1": null}}', "record 2"),
        ("a.csv", "ticket,kind,next\nlate,complaint,call\nwhy,question,answer\na,b,c", "No header"),
        ("a.jsonl", lines([ROWS[0] | {"history": "none"}]), "not a JSON list of pairs"),
        ("a.jsonl", lines([ROWS[0] | {"history": [["a"]]}]), "not a JSON list of pairs"),
        ("a.jsonl", lines([{"messages": [{"content": "a"}]}]), "Message 1 has no role"),
    ],
    ids=range(26),
)
def test_a_bad_record_is_named_by_file_and_line(tmp_path, name, content, message):
    with pytest.raises(OkazuError, match=f"^{tmp_path / name}") as caught:
        read(tmp_path, name, content)
    assert message in str(caught.value)


def test_calibration_takes_a_text_rows_of_text_or_records(tmp_path):
    files = {"a.md": "[One] two", "b.jsonl": lines([{"text": "a"}, {"text": "b"}]), "c.csv": CSV}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert read_texts(tmp_path / "a.md") == ["[One] two"]
    assert read_texts(tmp_path / "b.jsonl") == ["a", "b"]
    assert read_texts(tmp_path / "c.csv") == read_records(tmp_path / "c.csv")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,Text\n1,a\n2,b"),
        ("a.json", '["a", "b"]'),
        ("a.jsonl", '"a"\n"b"'),
        ("a.json", '{"text": {"0": "a", "1": "b"}}'),
    ],
)
def test_rows_of_text_come_in_any_format(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert read_texts(tmp_path / name) == ["a", "b"]


def test_a_plain_text_in_a_legacy_encoding_is_refused_by_line(tmp_path):
    (tmp_path / "a.txt").write_bytes("one\r\ncafé".encode("cp1252"))
    with pytest.raises(OkazuError, match=":2: The text is not UTF-8"):
        read_texts(tmp_path / "a.txt")


@pytest.mark.parametrize(
    "blank",
    [
        *({"instruction": "a", "input": "", "output": v} for v in ("", " ", None, float("nan"))),
        {"instruction": "", "input": "", "output": "a"},
        {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": ""}]},
        ROWS[0] | {"history": [["a", ""]]},
    ],
)
def test_a_blank_is_skipped_with_a_warning_in_training_but_is_no_example(tmp_path, capsys, blank):
    file = tmp_path / "a.jsonl"
    file.write_text(lines([ROWS[0], blank, ROWS[1]]))
    assert [each.place for each in read_training_records(file)] == [f"{file}:1", f"{file}:3"]
    assert capsys.readouterr().err == (
        f"Warning: Skipped 1 of 3 records for a blank prompt or answer. The first is at {file}:2.\n"
    )
    assert read_training_records(file, quiet=True) and not capsys.readouterr().err
    assert len(read_texts(file)) == 2 and "Skipped 1 of 3" in capsys.readouterr().err
    with pytest.raises(OkazuError, match=r"a\.jsonl:2: .*(blank|no content)"):
        read_records(file)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"prompt": "a", "completion": ""}], "Every record has a blank"),
        ([*ROWS, {"prompt": "a", "reply": "b"}], ":3: This record has no answer, only prompt, rep"),
    ],
)
def test_training_skips_neither_a_whole_file_nor_a_misnamed_answer(tmp_path, rows, message):
    (tmp_path / "a.jsonl").write_text(lines(rows))
    with pytest.raises(OkazuError, match=message):
        read_training_records(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"system": "S", "instruction": "Q", "output": "A", "history": [["q", "a"]]}'),
        ("a.csv", 'system,instruction,output,History\nS,Q,A,"[[""q"", ""a""]]"'),
        (
            "a.json",
            '{"history": [{"role": "user", "content": "q"}, {"role": "bot", "content": "a"}],'
            '"messages": [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"},'
            '{"role": "assistant", "content": "A"}]}',
        ),
    ],
    ids=["pairs", "cell", "messages"],
)
def test_a_history_comes_between_the_system_prompt_and_the_prompt(tmp_path, name, content):
    [record] = read(tmp_path, name, content)
    assert [each.content for each in record.messages] == ["S", "q", "a", "Q", "A"]
    assert [each.role for each in record.messages] == ["system", *["user", "assistant"] * 2]
