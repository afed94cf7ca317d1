"""What every command prints, whatever the locale and whatever libraries do to logging."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize("utf8_mode", ["", "0"])
def test_text_and_paths_in_any_script_work_in_the_c_locale(tmp_path, utf8_mode):
    (tmp_path / "é.jsonl").write_text('{"prompt": "猫"}\n', "utf-8")
    config = "model: m\napi_base_url: http://127.0.0.1:9\ndataset_path: é.jsonl\n"
    (tmp_path / "c.yaml").write_text(config, "utf-8")
    done = subprocess.run(
        [sys.executable, "-m", "p2p", "batch", "validate", "--config", tmp_path / "c.yaml"],
        env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": utf8_mode},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr
    assert "猫".encode() in done.stdout and "é.jsonl".encode() in done.stdout


def test_a_line_is_printed_once_whatever_a_library_does_to_the_root_logger():
    code = "import logging, p2p.logs; p2p.logs.configure(); logging.warning('theirs'); "
    code += "logging.getLogger('p2p.node.rank').info('ready')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stderr.splitlines() == ["WARNING:root:theirs", "ready"]
