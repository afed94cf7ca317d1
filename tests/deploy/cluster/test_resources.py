import pytest

from p2p.configs.files import read_model
from p2p.deploy.cluster.replica import serve_flags
from p2p.deploy.cluster.resources import Resources, seconds
from p2p.deploy.cluster.tunnel import directions
from p2p.errors import P2PError


def read(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    return read_model(tmp_path / "c.yaml", Resources)


def test_values_are_read_as_sbatch_users_mean_them(tmp_path):
    resources = read(
        tmp_path,
        """
        time-limit: 24:00:00
        qos: ""
        account: 1234
        memory_per_node: 0
        gres_per_node: gpu:h100:8,nvme:1
        env_vars:
            # nothing yet
        additional_sbatch_args: {--exclusive: , C: a&b, mail_type: END, contiguous: false}
        """,
    )
    assert resources.options == {
        "time": "24:00:00",
        "account": "1234",
        "mem": "0",
        "gres": "gpu:h100:8,nvme:1",
        "exclusive": None,
        "constraint": "a&b",
        "mail-type": "END",
    }
    assert resources.gpus_per_node == 8


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("partiton: a", "partiton is not a key of this config. Did you mean partition"),
        ("qos: a\nqos: b", "line 2.*qos is given twice"),
        ("time_limit: 2h", "time_limit is '2h': give minutes"),
        ('job_name: "a\\nb"', "one line"),
        ("cpus_per_node: 0", "cpus_per_node is 0"),
        ("additional_sbatch_args: {-t: 5}", "Use time_limit"),
        ("additional_sbatch_args: {--array: 0-3}", "clashes"),
        ("env_vars: {a b: 1}", "cannot be a variable"),
        ("env_vars: {HF_TOKEN: hf_hidden}", "HF_TOKEN is a secret"),
        ("env_vars: {https_proxy: 'http://me:hf_hidden@proxy'}", "https_proxy is a secret"),
        ("env_vars: {HF_TOKEN: '${MINE:-hf_hidden}'}", "HF_TOKEN is a secret"),
    ],
)
def test_a_bad_key_is_refused_by_name(tmp_path, text, words):
    with pytest.raises(P2PError, match=words) as refusal:
        read(tmp_path, text)
    assert "hf_hidden" not in str(refusal.value)


def test_times_have_sbatchs_units():
    times = {"5": 300, "5:07": 307, "1:00:01": 3601, "1-2": 93600, "1-0:01": 86460}
    times |= {"UNLIMITED": None, "NOT_SET": None}
    assert {time: seconds(time) for time in times} == times


def test_engine_arguments_become_flags():
    given = {"max_model_len": 64, "enforce-eager": True, "enable_prefix_caching": False}
    given |= {"tp": 2, "layers": [1, 2], "hf_overrides": {"a": 1}, "dtype": None}
    assert serve_flags(given) == [
        *("--max-model-len=64", "--enforce-eager", "--no-enable-prefix-caching"),
        *("--tensor-parallel-size=2", "--layers=1,2", '--hf-overrides={"a": 1}'),
    ]
    with pytest.raises(P2PError, match="process list"):
        serve_flags({"api_key": "x"})


def test_a_server_on_loopback_is_reached_through_its_own_node():
    job = {"SLURMD_NODENAME": "gpu7", "SLURM_JOB_USER": "me", "SLURM_SUBMIT_HOST": "login1"}
    text = directions(job, "http", 8000, None, has_key=False)
    assert "ssh -N -L 8000:localhost:8000 -J me@login1 me@gpu7\n" in text
    assert "Authorization" not in text
