import pytest

from mixfleet.common.errors import InputError
from mixfleet.common.files import read_text

TEXT = "name: café\nlatency: 10 \u00b5s\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_encodings_and_line_ends(tmp_path, encoding, line_end):
    path = tmp_path / "file"
    path.write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert read_text(path) == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["é\n", "\x1b[4mGPU0\x1b[0m µ", "“x” — €5", "# coding: cp1252 é"])
def test_short_or_odd_text_is_not_taken_for_another_encoding(tmp_path, encoding, text):
    (path := tmp_path / "file").write_bytes(text.encode(encoding))
    assert read_text(path) == text


def test_unusable_files(tmp_path):
    (tmp_path / "binary").write_bytes(b"PK\x03\x04\x00\x00")
    (tmp_path / "long").write_text("x" * 11)
    causes = {"absent": "no such file", "": "folder", "binary": "not a text", "long": "10 B"}
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            read_text(tmp_path / name, max_bytes=10)
    assert read_text(tmp_path / "long", max_bytes=11) == "x" * 11
