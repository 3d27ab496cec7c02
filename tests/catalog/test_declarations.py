import pytest

from okazu.catalog.project import Catalog
from okazu.errors import OkazuError
from tests.harness.projects import declare

CLEAN = "source: org/model\ncontext_length: 512\ndefault: true\n"


def declared(folder, content, name="a.yaml"):
    (folder / "models").mkdir(parents=True)
    (folder / "models" / name).write_bytes(
        content.encode() if isinstance(content, str) else content
    )
    return Catalog.load(folder).models["a"].declared


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (CLEAN.encode("utf-8-sig"), "a.yaml"),
        (CLEAN.encode("utf-16"), "a.yaml"),
        (CLEAN.replace("\n", "\r\n"), "a.yaml"),
        (CLEAN, "a.yml"),
        (CLEAN, "A.YAML"),
        (f"# A title\n\n---\n{CLEAN}\n\n---\n", "a.yaml"),
        ("Source: 'org/model'\nContext-Length: '512'\nDEFAULT: Yes\nrevision:", "a.yaml"),
        ('{"source": "org/model", "context_length": 512, "default": true}', "a.yaml"),
    ],
    ids=["bom", "utf16", "crlf", "yml", "upper-case name", "title", "spelling", "json"],
)
def test_a_file_as_people_save_it_means_the_same(tmp_path, content, name):
    assert declared(tmp_path / "saved", content, name) == declared(tmp_path / "clean", CLEAN)


def test_a_revision_of_digits_stays_text(tmp_path):
    assert declared(tmp_path, "source: org/model\nrevision: 0123456").revision == "0123456"


@pytest.mark.parametrize(
    "args",
    [
        "--top-k 5 --no-mmap",
        "[--top-k, 5, --no-mmap]",
        "[--top-k 5, --no-mmap]",
        "{top_k: 5, mmap: false}",
    ],
)
def test_engine_args_take_a_line_a_list_or_a_mapping(tmp_path, args):
    found = declared(tmp_path, f"source: org/model\nengine_args: {args}").engine_args
    assert found == ("--top-k", "5", "--no-mmap")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("sorce: org/model", "unknown key sorce. Did you mean source?"),
        ("source: a/b\nquantize: q4", "q4 is not a known type. Did you mean q4_"),
        ("source: a/b\nengine: tgi", "engine is 'tgi', but it should be 'vllm'"),
        ("source: a/b\ncontext_length: 4k", "context_length is '4k'"),
        ("source: a/b\nsource: c/d", "line 2 sets source again"),
        ("source: a/b\n\tdefault: true", "line 2 is not valid YAML"),
        ("source:a/b", "a space after each colon"),
        ("", "one set of `key: value` lines"),
        ("default: true", "it names no weights"),
        ("source: a/b\nmerge: c", "merge needs base"),
        ("source: a/b\ncalibration: c.txt", "calibration applies only to quantize: gptq-4bit"),
        ("source: a/b\nverify: {max_lk: 1}", "verify: unknown key max_lk. Did you mean max_kl?"),
        ("source: a/b\nverify: {min_agreement: 90}", "verify.min_agreement is '90'"),
        ("source: a/b\nverify: strict", "verify takes keys of its own"),
        ("base: a", "its bases go in a circle"),
        ("base: b", "its base, b, is not the name of a file in models/"),
        ("source: ./here\nrevision: main", "revision is for Hub sources"),
        ("source: a/b\nchat_template: none.jinja", "cannot read the chat_template"),
        ("source: a/b # caf\xe9".encode("latin-1"), "Save it as UTF-8"),
        ("source: " + "[" * 5000, "nested too deeply"),
        ("#" * 1_000_001, "over 1 MB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fault_is_named_with_its_file(tmp_path, content, message):
    with pytest.raises(OkazuError, match=r"^models/a\.yaml: ") as caught:
        declared(tmp_path, content)
    assert message in str(caught.value)


def test_a_model_and_an_adapter_cannot_share_a_name(tmp_path):
    with pytest.raises(OkazuError, match="has the same name"):
        Catalog.load(declare(tmp_path, models_a=CLEAN, adapters_a="base: a\nsource: x/y"))
