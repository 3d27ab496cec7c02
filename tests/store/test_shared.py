import pytest

from okazu.errors import OkazuError
from okazu.store.shared import Storage


@pytest.mark.parametrize("ask", [Storage.check_kind, Storage.check_presence])
@pytest.mark.parametrize(
    ("url", "extra", "package"),
    [
        ("s3://bucket/okazu", "s3", "s3fs"),
        ("gs://bucket/okazu", "gcs", "gcsfs"),
        ("az://bucket/okazu", "azure", "adlfs"),
        ("abfs://bucket/okazu", "azure", "adlfs"),
    ],
)
def test_a_missing_package_names_its_extra(monkeypatch, ask, url, extra, package):
    def missing(_):
        raise ImportError("Install the package")

    monkeypatch.setattr("fsspec.get_filesystem_class", missing)
    monkeypatch.setattr("fsspec.url_to_fs", missing)
    with pytest.raises(OkazuError, match=rf"extra `{extra}`.*add {package} to python\.packages"):
        ask(Storage(url, "project"))


def test_an_unknown_protocol_names_no_extra():
    with pytest.raises(OkazuError, match=r"Protocol not known: nowhere\. Correct it"):
        Storage("nowhere://bucket", "project").check_kind()
