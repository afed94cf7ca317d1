"""Installing outside the checkout. uv works from its cache, since tests have no network."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support.ranks import ROOT


@pytest.fixture(autouse=True)
def programs():
    for name in ("uv", "git"):
        assert shutil.which(name), f"these tests need `{name}`: install it and put it on PATH"


def run(*command, **options):
    unset = ("VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT")
    env = {k: v for k, v in os.environ.items() if k not in unset}
    done = subprocess.run(command, capture_output=True, text=True, env=env, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_wheel_has_working_commands(tmp_path, gpt2):
    run("uv", "build", "--wheel", "--out-dir", tmp_path, ROOT)
    run("uv", "venv", "--python", sys.executable, tmp_path / "env")
    run(
        "uv",
        "pip",
        "install",
        "--no-deps",
        "--python",
        "env",
        *tmp_path.glob("*.whl"),
        cwd=tmp_path,
    )
    # The dependencies come from this environment, whose own link to the checkout is not followed.
    [packages] = tmp_path.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    where = run(tmp_path / "env/bin/python", "-c", "import p2p; print(p2p.__file__)", cwd=tmp_path)
    assert where.startswith(str(packages))

    p2p = tmp_path / "env/bin/p2p"
    run(p2p, "shard", "--model", gpt2, "--num-shards", "2", "--local-dir", "shards", cwd=tmp_path)
    answer = run(
        *(p2p, "generate", "--model", "shards", "--stages", "2", "--temperature", "0"),
        *("--prompts", "1, 2, 3, 4,", "--max-tokens", "1"),
        cwd=tmp_path,
    )
    assert json.loads(answer)["completion"] == " 5"


@pytest.mark.slow
def test_the_install_script_piped_to_a_shell_clones_and_syncs(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_COMPILE_BYTECODE", "0")  # it takes minutes
    monkeypatch.setenv("UV_LINK_MODE", "symlink")  # and so does a copy of 9 GB
    origin = tmp_path / "an origin"
    tracked = run("git", "ls-files", "-z", cwd=ROOT).split("\0")[:-1]
    for name in [*tracked, "uv.lock"]:  # The lock file saves resolving, which needs the network.
        (origin / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, origin / name)
    run("git", "init", cwd=origin)
    run("git", "add", "--force", ".", cwd=origin)
    run("git", "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "all", cwd=origin)

    script = (ROOT / "scripts/install.sh").read_text()
    run("sh", "-s", "--", origin.as_uri(), input=script, cwd=tmp_path)
    clone = tmp_path / "p2p-vllm"
    assert "--stages" in run(clone / ".venv/bin/p2p", "generate", "--help")
    shutil.rmtree(clone)


@pytest.mark.system
def test_the_install_script_outside_a_checkout_asks_for_the_url(tmp_path):
    script = (ROOT / "scripts/install.sh").read_text()
    done = subprocess.run(["sh"], input=script, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "URL" in done.stderr
