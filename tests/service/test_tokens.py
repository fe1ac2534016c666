"""Tokens, addresses and paths, as people really type and save them."""

import time

import pytest

import teletensor as tt
from teletensor_protocol import auth
from teletensor_protocol.address import Address
from teletensor_worker import health
from tests.support.workers import TOKEN, eventually

BOM = "\N{BYTE ORDER MARK}"


def test_a_byte_order_mark_and_a_line_end_are_dropped_wherever_the_token_is(workers, monkeypatch):
    saved = f"{BOM}{TOKEN}\r\n"
    workers.token_file.write_bytes(saved.encode())
    address = workers.start().address
    tt.connect(address, token=TOKEN).close()
    tt.connect(address, token=saved).close()
    tt.connect(address, token={address: saved}).close()
    monkeypatch.setenv("TELETENSOR_TOKEN", saved)
    tt.connect(address).close()


@pytest.mark.parametrize(("encoding", "hint"), [("utf-16", " .*UTF-16.*"), ("latin-1", "")])
def test_a_token_file_that_is_not_utf_8(tmp_path, monkeypatch, encoding, hint):
    (tmp_path / "token").write_text("mot de passe très secret", encoding)
    monkeypatch.setenv("TELETENSOR_TOKEN_FILE", str(tmp_path / "token"))
    with pytest.raises(tt.AuthenticationError, match=f"token is not UTF-8 text{hint}; save it"):
        tt.connect("127.0.0.1:1")


def test_a_short_token_works_with_a_warning_at_both_ends(workers):
    workers.token_file.write_text("a")
    worker = workers.start()
    with pytest.warns(UserWarning, match="under 16 characters") as caught:
        tt.connect(worker.address, token="a").close()
    assert [warning.filename for warning in caught] == [__file__]
    assert "WARNING the token has under 16 characters" in worker.log()


@pytest.mark.parametrize("text", ["127.0.0.1:7711,7712", "7712", "tcp://7712"])
def test_a_port_is_not_taken_for_a_host(text):
    with pytest.raises(ValueError, match=r"7712' is a port, .* host:7712"):
        tt.connect(text, token=TOKEN)


def test_hosts_that_are_numbers_still_parse():
    assert Address.parse("0:7712") == ("0", 7712)
    assert Address.parse("127.1") == ("127.1", 7711)


def test_a_tilde_is_the_home_folder_in_flags_and_variables(workers, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("TELETENSOR_TOKEN_FILE", "~/token")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    flags = "--token-file=~/token", "--data-dir=~/data", "--state-dir=~/state"
    with tt.connect(workers.start(*flags, token=False).address):
        tt.save(tt.ones(1), "x.npy", remote=True)
    assert (tmp_path / "data/x.npy").exists()
    assert (tmp_path / "state").is_dir()
    assert not (tmp_path / "~").exists()


def test_refused_connections_are_logged_at_a_bounded_rate(workers):
    worker = workers.start()
    address, started = Address.parse(worker.address), time.monotonic()
    worker.connect().close()
    assert "refused" not in worker.log()
    assert not health.is_serving(address, None, 0.05)
    for _ in range(8):
        assert not health.is_serving(address, auth.derive_keys("a guess"), 0.05)
    worker.connect().close()
    eventually(lambda: "it has the wrong token" in worker.log())
    assert worker.log().count("refused a client") <= 5 * (1 + (time.monotonic() - started) // 60)
