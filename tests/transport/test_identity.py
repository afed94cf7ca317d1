import errno
import platform
import stat
import subprocess
import sys

import pytest

from p2p import locks
from p2p.transport.identity import id_of, stage_key
from p2p.transport.options import LinkError, LinkOptions
from tests.transport.stages import seed_id

KNOWN_IDS = {
    0: "ee1aa49a4459dfe813a3cf6eb882041230c7b2558469de81f87c9bf23bf10a03",
    1: "ff87a0b0a3c7c0ce827e9cada5ff79e75a44a0633bfcb5b50f99307ddb26b337",
}


def key(next_id=None, rank=0, **fields):
    return stage_key(LinkOptions(rank, 2, **fields), next_id)


def test_a_seed_gives_the_id_that_prime_iroh_gives():
    expected = dict(KNOWN_IDS)
    if platform.machine() == "x86_64":  # prime-iroh has no wheel for anything else
        seeds = [0, 1, 2, 42, 2**32, 2**64 - 1]
        script = (
            "import os, prime_iroh\n"
            f"nodes = [prime_iroh.Node.with_seed(1, seed) for seed in {seeds}]\n"
            "print(*(node.node_id() for node in nodes), flush=True)\n"
            "os._exit(0)"
        )
        ids = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
        expected = dict(zip(seeds, ids.split(), strict=True))
        assert KNOWN_IDS.items() <= expected.items()
    assert {seed: seed_id(seed) for seed in expected} == expected


def test_a_seed_comes_with_a_warning_and_leaves_no_file(caplog, home):
    with key(seed=0) as secret:
        assert id_of(secret) == KNOWN_IDS[0]
    assert "anyone who guesses" in caplog.text
    assert not home.exists()


def test_the_default_key_is_private_and_outlives_a_restart(home):
    with key() as first:
        pass
    with key("ab" * 32, port=4000) as second:
        assert second == first
    (path,) = home.rglob("*.key")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_ranks_and_pipelines_on_one_host_get_keys_of_their_own():
    with key() as first, key() as second, key(rank=1) as third:
        assert len({first, second, third}) == 3


def test_two_pipelines_keep_their_keys_when_they_restart_in_the_other_order():
    with key("aa" * 32) as first, key("bb" * 32) as second:
        pass
    with key("bb" * 32) as second_again, key("aa" * 32) as first_again:
        assert (first_again, second_again) == (first, second)


def test_keys_are_fresh_with_a_rendezvous_folder_even_with_a_seed(tmp_path, home):
    with key(rendezvous=tmp_path, seed=0) as first:
        pass
    with key(rendezvous=tmp_path, seed=0) as second:
        assert first != second
    assert not home.exists()


def test_a_named_key_file_serves_one_stage_at_a_time(tmp_path):
    path = tmp_path / "new folder" / "stage.key"
    with (
        key(key_file=path) as first,
        pytest.raises(LinkError, match="another running stage"),
        key(key_file=path),
    ):
        pass
    with key(key_file=path) as second:
        assert first == second
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("number", [errno.ENOLCK, 524])
def test_two_pipelines_get_keys_of_their_own_where_flock_fails(monkeypatch, number):
    def flock(*_):
        raise OSError(number, "no locks here")

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(locks, "BEAT_S", 0.1)
    with key() as first, key() as second:
        assert first != second
    with key() as again:
        assert again == first


def test_a_key_on_a_read_only_mount_is_used(tmp_path):
    with key(key_file=tmp_path / "key") as secret:
        pass
    mount = 'mount -o bind,ro "$0" "$0" && exec "$@"'
    command = [sys.executable, "-m", "p2p", "id", "--only=id", "--iroh-relay=off"]
    command = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        mount,
        tmp_path,
        *command,
        "--key-file",
        tmp_path / "key",
    ]
    assert subprocess.check_output(command, text=True).strip() == id_of(secret)


def test_a_key_file_that_others_can_read_gets_a_warning(tmp_path, caplog):
    with key(key_file=tmp_path / "key"):
        (tmp_path / "key").chmod(0o644)
    with key(key_file=tmp_path / "key"):
        assert "chmod 600" in caplog.text


@pytest.mark.parametrize("content", [b"", b"\xff\x00notes", b'{"version": 2, "secret": "AA=="}'])
def test_a_file_that_is_no_key_is_refused_and_left_alone(tmp_path, content):
    path = tmp_path / "key"
    path.write_bytes(content)
    with pytest.raises(LinkError, match="not a key file"), key(key_file=path):
        pass
    assert path.read_bytes() == content


def test_a_key_path_that_cannot_be_used_names_the_variable(tmp_path):
    with pytest.raises(LinkError, match="P2P_KEY_FILE"), key(key_file=tmp_path):
        pass
