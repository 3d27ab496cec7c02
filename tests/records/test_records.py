import json

import pytest

from okazu.errors import OkazuError
from okazu.records.reading import read_records, read_texts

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
    ],
    ids=range(21),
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
        ("a.jsonl", JSONL + '\n{"prompt": "a"}', ":4: it has no answer, only prompt."),
        ("a.jsonl", JSONL + '{"prompt": "a", \n' + JSONL, ":3: it is not valid JSON"),
        ("a.json", json.dumps([*ROWS, {"text": "a"}], indent=1), ":10: it has no prompt"),
        ("a.json", json.dumps(ROWS)[:-1], "its list is never closed"),
        ("a.jsonl", lines([{"messages": chats()[0][:1]}]), ":1: it does not end with an answer"),
        ("a.jsonl", lines(chats(user="usr")), ":2: message 1 has the role usr. Did you mean user?"),
        ("a.jsonl", lines([ROWS[0] | {"answer": "b"}]), "both completion and answer"),
        ("a.jsonl", lines([ROWS[0] | {"tools": [{}]}]), "tools is not supported"),
        ("a.jsonl", '{"prompt": "\\ud83d", "completion": "a"}', "half of a character"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
        ("a.jsonl", lines([[m | {"weight": 0} for m in chats()[0]]]), "has weight 0"),
        ("a.jsonl", "\n", "holds no records"),
        ("a.csv", CSV + "one, two,three", ":5: it has 3 cells, but the header has 2"),
        ("a.csv", CSV + "one,", ":5: it has no answer"),
        ("a.csv", CSV + '"one,two\n', ":5: unexpected end of data"),
        ("a.csv", CSV.encode("cp1252"), ":2: it is not UTF-8 text"),
        ("a.csv", "a,b\nc,d", "no header names its columns"),
        ("a.csv", "prompt,output,Output\na,b,c", "two columns are named output"),
        ("a.parquet", b"PAR1\0\0\x15\x04", "is not a text file"),
    ],
    ids=range(19),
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
