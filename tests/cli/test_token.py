import stat

import pytest

from tests.support.workers import TOKEN


@pytest.fixture
def home(token, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("TELETENSOR_TOKEN")
    return tmp_path


def test_it_creates_a_private_token_once(home, teletensor):
    path = home / ".config/teletensor/token"
    first = teletensor("token")
    assert first == (0, path.read_text(), f"teletensor: wrote a new token to {path}\n")
    assert len(first.out) == 65
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert teletensor("token") == (0, first.out, "")


def test_it_prints_the_token_that_is_in_force(home, teletensor, refused, monkeypatch):
    monkeypatch.setenv("TELETENSOR_TOKEN_FILE", str(home / "named"))
    assert refused("token") == f"teletensor: {home / 'named'}: No such file or directory"
    (home / "named").write_text("\n")
    assert "is empty" in refused("token")
    (home / "named").write_text("from a file\n")
    assert teletensor("token").out == "from a file\n"
    monkeypatch.setenv("TELETENSOR_TOKEN", TOKEN)
    assert teletensor("token").out == TOKEN + "\n"
    assert not (home / ".config").exists()
