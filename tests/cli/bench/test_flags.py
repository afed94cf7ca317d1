"""What `p2p bench` refuses before it starts anything."""

import argparse
import os

import pytest

from p2p.cli.bench import command as bench
from p2p.errors import P2PError


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("P2P_", "IROH_", "SLURM_", "RANK", "WORLD_SIZE")):
            monkeypatch.delenv(name)

    def run(words):
        parser = argparse.ArgumentParser()
        bench.add_arguments(parser)
        with pytest.raises((P2PError, SystemExit)) as caught:
            bench.run(parser.parse_args(words.split()))
        assert list(tmp_path.iterdir()) == []
        return f"{caught.value} {capsys.readouterr().err}"

    return run


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--rtt 100ms", "'100ms' is not a number from 0 to 5000, with no unit"),
        ("--rtt 0,,100", "'' is not a number"),
        ("--bandwidth nan", "'nan' is not a number"),
        ("--loss 100", "from 0 to 50"),
        ("--requests 1.5", "not a whole number"),
        ("--requests 5000", "from 1 to 4096"),
        ("--rounds 0", "from 1 to 100"),
        ("--prompts edit --requests 4", "3 at most with --prompts edit"),
        ("--stages 1", "2 or more"),
        ("--stages 3 --layers 15,15", "--layers has 2 counts, but --stages is 3"),
        ("--cores 1000", "--cores is 1000, but this machine has"),
        ("--baselines stok", "'stok' is not a baseline here. Give none, or alone, lockstep"),
        ("--emulate-gpus 12 --baselines stock", "Give none, or lockstep."),
        ("--emulate-gpus 12 --draft-model M", "cannot run a drafter"),
        ("--model ./missing", "./missing is not a folder"),
        ("--targets speed", "'speed' is not a target. There are: distance"),
        ("--targets --rtt 50", "Leave out --rtt"),
        ("--targets --speculate ngram", "Leave out --speculate"),
        ("--ring", "needs WORLD_SIZE"),
        ("--ring --stages 2 --loss 1", "--ring emulates nothing. Leave out --loss"),
        ("--ring --rank 1 --world-size 2 --rendezvous .", "On rank 1, run `p2p generate`"),
    ],
)
def test_bad_flags_are_named(refusal, words, message):
    assert message in refusal(words)


def test_lists_that_would_run_for_days_are_refused(refusal):
    many = ",".join(map(str, range(1, 21)))
    assert "8,000 combinations" in refusal(f"--rtt {many} --jitter {many} --requests {many}")


def test_a_cut_that_does_not_fit_the_model_is_refused(refusal, smol):
    assert "30 layers" in refusal(f"--model {smol} --layers 15,16")


def test_an_output_folder_that_cannot_be_made_is_refused_before_the_runs(refusal, smol):
    assert "cannot write to /dev/null/out" in refusal(f"--model {smol} --output /dev/null/out")
