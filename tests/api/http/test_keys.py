"""Where a server's API keys come from, and when it may go without."""

import pytest

from mixfleet.api.http.keys import KEY_VARIABLE, read_keys, require_protection
from mixfleet.common.errors import InputError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_and_a_file_add_up_and_replace_the_variable(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv(KEY_VARIABLE, "from the environment\n")
    (file := tmp_path / "keys").write_bytes("# sales\r\n b \r\n\r\nc=".encode(encoding))
    assert read_keys(["a"], file) == ["a", "b", "c="]
    assert read_keys([], None) == ["from the environment"]
    monkeypatch.delenv(KEY_VARIABLE)
    assert read_keys([], None) == []


@pytest.mark.parametrize("value", ["", " ", "\n"])
def test_an_empty_key_is_never_taken_for_none(tmp_path, monkeypatch, value):
    monkeypatch.setenv(KEY_VARIABLE, value)
    (file := tmp_path / "keys").write_text(value)
    for given, path in (([], None), (["a", value], None), (["a"], file)):
        with pytest.raises(InputError, match=r"is empty|no API key"):
            read_keys(given, path)


@pytest.mark.parametrize(
    "line", ["sales: secret", "secret # sales", "sales,secret", '"secret"', "KEY=secret", "api_key"]
)
def test_a_line_that_is_more_than_a_key_is_named_and_not_quoted(tmp_path, line):
    (file := tmp_path / "keys").write_text(f"a\n{line}\n")
    with pytest.raises(InputError, match="line 2") as refusal:
        read_keys([], file)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "192.0.2.1", "fe80::1%eth0"])
def test_other_machines_are_served_only_with_a_key_or_by_request(address):
    with pytest.raises(InputError, match="--no-auth"):
        require_protection(address, [], no_auth=False)
    with pytest.raises(InputError, match="contradicts"):
        require_protection(address, ["a"], no_auth=True)
    require_protection(address, ["a"], no_auth=False)
    require_protection(address, [], no_auth=True)
    for loopback in ("127.0.0.1", "127.8.0.1", "::1", "::ffff:127.0.0.1"):
        require_protection(loopback, [], no_auth=False)
