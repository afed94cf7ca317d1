"""A config's values mean what was typed, in each kind of config."""

import pytest

from p2p.batch.runs.config import load
from p2p.deploy.fleet import config as fleet
from p2p.errors import P2PError
from p2p.settings import load_settings


@pytest.fixture
def read(tmp_path):
    readers = {
        "stage": lambda path: load_settings({}, str(path)),
        "batch": load,
        "fleet": lambda path: fleet.read(str(path)),
    }

    def read(kind, text):
        path = tmp_path / "c.yaml"
        path.write_text("model: m\n" + "dataset_path: d\n" * (kind == "batch") + text)
        return readers[kind](path)

    return read


def test_a_stages_settings_are_typed_by_their_field(read):
    got = read(
        "stage",
        "stop: [yes, no, 1.10, true]\ntemperature: 5e-2\nrevision: 0123e45\nseed: 010\n"
        "chat: yes\nenforce_eager: Off\nspeculate: off\nmax_tokens: 1_000\ndownload_dir: 2026",
    )
    stop = ["yes", "no", "1.10", "true"]
    assert got.sampling == {"stop": stop, "temperature": 0.05, "seed": 10, "max_tokens": 1000}
    assert (got.revision, got.speculate, str(got.download_dir)) == ("0123e45", "off", "2026")
    assert (got.chat, got.enforce_eager) == (True, False)


def test_an_emoji_may_be_escaped_as_json_does_it(read):
    assert read("stage", r'stop: "\ud83d\ude00"').stop == ["\N{GRINNING FACE}"]


@pytest.mark.parametrize("kind", ["batch", "fleet"])
def test_what_slurm_gets_is_what_was_typed(read, kind):
    got = read(
        kind,
        "account: 0123\npartition: no\nqos: 1.10\ntime_limit: 010\njob_name: 2026-01-02\n"
        "env_vars: {A: 007, B: off, C: True, D: 1e3}\n"
        "additional_sbatch_args: {exclusive: yes, hold: no, kill-on-invalid-dep: 'yes', nice: 010}",
    )
    assert got.options == {
        "account": "0123",
        "partition": "no",
        "qos": "1.10",
        "time": "010",
        "job-name": "2026-01-02",
        "exclusive": None,
        "kill-on-invalid-dep": "yes",
        "nice": "010",
    }
    assert got.env_vars.items() >= {"A": "007", "B": "off", "C": "True", "D": "1e3"}.items()


@pytest.mark.parametrize("kind", ["stage", "batch", "fleet"])
def test_an_engine_flag_may_be_yes_or_no(read, kind):
    text = "{a: yes, b: off, c: 'no', d: {think: no, x: 1e-5}, tokenizer-revision: 12e3}"
    assert read(kind, f"engine_args: {text}").engine_args == {
        "a": True,
        "b": False,
        "c": "no",
        "d": {"think": False, "x": 0.00001},
        "tokenizer-revision": "12e3",
    }


def test_requests_and_loaders_get_words_as_words_and_numbers_as_numbers(read):
    data = read(
        "batch",
        """
completions_kwargs:
  temperature: 5e-2
  stop: &answers [yes, no]
  extra_body:
    guided_choice: [1, 2]
    chat_template_kwargs: {enable_thinking: no}
    guided_json: {enum: *answers, properties: {on: {maximum: 5}}}
dataset_kwargs: {name: no, keep_in_memory: no, revision: 1.10}
apply_udf_kwargs: {zip: 01234, split: 0.9, day: 2026-01-02, strip: false}
""",
    ).data
    assert data.request_values == {
        "temperature": 0.05,
        "stop": ["yes", "no"],
        "extra_body": {
            "guided_choice": ["1", "2"],
            "chat_template_kwargs": {"enable_thinking": False},
            "guided_json": {"enum": ["yes", "no"], "properties": {"on": {"maximum": 5}}},
        },
    }
    assert data.loader_arguments == {"name": "no", "keep_in_memory": False, "revision": "1.10"}
    assert data.udf_arguments == {"zip": "01234", "split": 0.9, "day": "2026-01-02", "strip": False}


def test_a_word_that_only_the_users_function_could_type_is_refused(read):
    with pytest.raises(P2PError, match=r'`language: no` could be .* Write "no" or false'):
        read("batch", "apply_udf_kwargs: {language: no}")


@pytest.mark.parametrize("kind", ["stage", "batch", "fleet"])
def test_aliases_and_merges_are_written_out_within_the_limits(read, kind):
    got = read(kind, "engine_args: {a: &a {x: &n 1, y: 2}, b: {<<: *a, y: *n}}").engine_args
    assert got == {"a": {"x": 1, "y": 2}, "b": {"x": 1, "y": 1}}

    def chain(width, length):
        lines = [f"  k{n}: &a{n + 1} [{f'*a{n},' * width}]" for n in range(length)]
        return "\n".join(["engine_args:", "  first: &a0 []", *lines])

    with pytest.raises(P2PError, match="over 256 KiB with its aliases written out"):
        read(kind, chain(9, 20))
    with pytest.raises(P2PError, match="nested more than 32"):
        read(kind, chain(1, 40))
