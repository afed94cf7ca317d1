"""Version 1 of a pool's record and of an invitation. Never write them again.

Their secrets protect nothing.
"""

import shutil
from pathlib import Path

from p2p.cli.main import main
from p2p.node.pool.home import Home
from p2p.transport import invitation

STORED = Path(__file__).with_name("pool-v1")


def test_a_stored_pool_keeps_its_invitation_and_members(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    home = Home("default")
    shutil.copytree(STORED, home.folder)
    assert main(["pool", "invite"]) == 0
    assert capsys.readouterr().out == (STORED / "invitation").read_text()
    assert invitation.read(STORED / "invitation").addresses == ("192.0.2.7:4000",)
    assert main(["pool", "remove", "bob", "--undo"]) == 0
    assert list(home.led().members.values()) == ["ann", "bob"]
    assert home.record_file.stat().st_mode & 0o777 == 0o600
