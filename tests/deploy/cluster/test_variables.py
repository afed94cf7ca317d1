import json
import random
import subprocess
import sys

from p2p.deploy.cluster import script
from p2p.deploy.cluster.resources import Resources

REPORT = [
    sys.executable,
    "-c",
    "import json, os, sys; print(json.dumps([sys.argv, {**os.environ}]))",
]
SET = {"A": "a  b*'\"$B `id`", "B": "b", "EMPTY": ""}


def run(tmp_path, resources, activation=None):
    (tmp_path / "job").write_text(script.render(resources, 1, REPORT, {}, activation))
    printed = subprocess.check_output(["/bin/bash", "job", "--part=1"], env=SET, cwd=tmp_path)
    arguments, env = json.loads(printed)
    assert arguments == ["-c", "--part=1"]
    return env


def test_variables_are_expanded_and_no_command_is_run(tmp_path):
    meant = {
        "$B/x:${B}y:$UNSET": "b/x:by:",
        "${UNSET:-$B z}${EMPTY:-${B}}${B:-no}": "b zbb",
        "$A": SET["A"],
        r"\$B 5$ ~ $V0": "$B 5$ ~ b/x:by:",
        "$(touch ran) `touch ran` ${UNSET:-$(touch ran)}": "$(touch ran) `touch ran` $(touch ran)",
    }
    env = run(tmp_path, Resources(env_vars={f"V{n}": text for n, text in enumerate(meant)}))
    assert [env[f"V{n}"] for n in range(len(meant))] == list(meant.values())
    assert not (tmp_path / "ran").exists()


def test_a_job_script_and_a_local_replica_expand_alike(tmp_path):
    pieces = ["$", "${", "$A", "${U:-", "${B:-", "}", "A", "\\", "'", '"', " ", "\n", "(", "*", "~"]
    draw = random.Random(0)
    texts = {f"V{n}": "".join(draw.choices(pieces, k=draw.randint(1, 8))) for n in range(1000)}
    resources = Resources(env_vars=texts)
    assert run(tmp_path, resources).items() >= resources.environment(SET).items()


def test_an_activation_runs_first_and_sees_no_arguments(tmp_path):
    (tmp_path / "activate").write_text('export PREFIX="/env$UNSET$#"\n')
    env = run(tmp_path, Resources(env_vars={"LIB": "$PREFIX/lib"}), "source ./activate # it's")
    assert env["LIB"] == "/env0/lib"
