"""Stages that meet by a roster, and the settings that it decides."""

import json
import subprocess

import pytest

from p2p.cli.main import main
from p2p.errors import P2PError
from p2p.settings import load_settings
from p2p.transport.options import LinkOptions
from p2p.transport.presence import look_around
from tests.support.relay import running_relay
from tests.transport.stages import assert_linked, free_ports


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(stages, *flags):
    return main(["roster", "init", "--stages", str(stages), *flags])


def stage(rank=0, **flags):
    return vars(load_settings({"roster": "roster/roster.json", "rank": rank} | flags).link_options)


def test_init_writes_private_keys_and_never_replaces_a_roster(tmp_path, capsys):
    assert init(3) == 0
    written = (tmp_path / "roster/roster.json").read_text()
    keys = sorted((tmp_path / "roster/keys").iterdir())
    assert [key.stat().st_mode & 0o777 for key in keys] == [0o600] * 3
    assert init(2) == 1
    printed = capsys.readouterr()
    assert "exists" in printed.err and (tmp_path / "roster/roster.json").read_text() == written
    for key in keys:
        assert json.loads(key.read_text())["secret"] not in written + printed.out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--relay", "off"], "need addresses"),
        (["--relay", "relay.example"], "your relay's URL"),
        (["--address", "2=host:1"], "rank from 0 to 1"),
        (["--address", "1=host"], "is not HOST:PORT"),
        (["--output", "/dev/null/x"], "cannot"),
    ],
)
def test_a_bad_flag_writes_nothing(tmp_path, capsys, flags, words):
    assert init(2, *flags) == 1
    assert words in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_sites_ranks_count_from_its_first(monkeypatch):
    init(4, "--address", "3=a:4100, b:4100")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    monkeypatch.setenv("SLURM_PROCID", "1")
    got = stage(None, first_rank=2, keys="mine")
    assert (got["rank"], got["world_size"], got["port"]) == (3, 4, 4100)
    assert (str(got["key_file"]), got["rejoin_timeout_s"]) == ("mine/stage-3.key", 7200)
    with pytest.raises(P2PError, match="would run rank 4"):
        stage(0, first_rank=3)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"world_size": 3}, "has 2 stages"),
        ({"iroh_seed": 1}, "both set"),
        ({"stages": 2}, "both set"),
        ({"roster": None, "first_rank": 1}, "Add --roster"),
        ({"roster": "roster/keys/stage-0.key"}, "is not a roster"),
    ],
)
def test_settings_that_contradict_a_roster_are_refused(flags, words):
    init(2)
    with pytest.raises(P2PError, match=words):
        stage(**flags)


def test_a_missing_or_foreign_key_is_named(start):
    init(2, "--relay", "off", "--address", "0=127.0.0.1:9")
    init(2, "--output", "other")
    assert "rank 1 has no key in absent/stage-1.key" in start(**stage(1, keys="absent")).error()
    assert "not the key of rank 1" in start(**stage(1, keys="other/keys")).error()


def test_two_sites_meet_when_one_address_is_known(start):
    (port,) = free_ports(1)
    init(4, "--relay", "off", "--address", f"2=127.0.0.1:{port}", "--address", "0=127.0.0.1:4099")
    sites = [(0, "east"), (1, "east"), (2, "west"), (3, "west")]
    assert_linked([start(**stage(rank, rendezvous=folder)) for rank, folder in sites])


def test_the_folder_cannot_put_a_stranger_on_the_roster(start):
    (port,) = free_ports(1)
    init(2, "--relay", "off", "--address", f"0=127.0.0.1:{port}")
    stranger = start(rank=1, world_size=2, rendezvous=stage(rendezvous="meet")["rendezvous"])
    first = start(**stage(0, rendezvous="meet"))
    with pytest.raises(TimeoutError):
        first.joining.result(1.5)
    assert_linked([first, start(**stage(1))])
    assert not stranger.joining.done() or stranger.joining.exception()


def test_sites_with_no_addresses_meet_through_the_rosters_relay(start):
    with running_relay() as url:
        init(3, "--relay", url)
        assert_linked([start(**stage(rank)) for rank in range(3)])


@pytest.mark.system
def test_a_stage_offers_only_the_addresses_of_its_interface():
    def ip(words):
        subprocess.run(["ip", *words.split()], check=True)

    def hosts(**fields):
        offered = look_around(LinkOptions(0, 2, relay="off", **fields)).addresses
        return {address.rpartition(":")[0] for address in offered}

    ip("link add fast0 type veth peer name slow0")
    try:
        for name, host in (("fast0", "10.7.0.1"), ("slow0", "10.8.0.1")):
            ip(f"address add {host}/24 dev {name}")
            ip(f"link set {name} up")
        assert hosts() >= {"10.7.0.1", "10.8.0.1"}
        assert hosts(interface="fast0") - {"[::1]"} == {"10.7.0.1"}
        with pytest.raises(P2PError, match=r"'ib0', but this host has addresses only on .*fast0"):
            hosts(interface="ib0")
    finally:
        ip("link delete fast0")
