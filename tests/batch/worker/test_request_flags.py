"""The request flags that `batch run` shares with generate.py."""

import argparse

import pytest

from p2p.cli import generate, inputs
from p2p.cli.main import main
from tests.batch.worker.rig import numbered


def test_the_same_flags_ask_a_server_and_the_engine_for_the_same(rig):
    rig.write(["Hi"])
    flags = ["--n", "2", "--top-k", "5", "--seed", "7", "--stop", "\n", "1", "--min-p", "0.1"]
    flags += ["--max-tokens", "9", "--presence-penalty", "-1", "--system", "Be kind"]
    flags += ["--request-values", '{"top_k": 1, "ignore_eos": true}']
    values = {"n": 2, "top_k": 5, "seed": 7, "stop": ["\n", "1"], "min_p": 0.1, "max_tokens": 9}
    values |= {"presence_penalty": -1, "ignore_eos": True}
    messages = [{"role": "system", "content": "Be kind"}, {"role": "user", "content": "Hi"}]

    rig.batch(*flags, "--return-token-ids", "-o", "short")
    assert rig.server.seen == [
        {"model": "m", "messages": messages, "return_token_ids": True, **values}
    ]
    assert (rig.folder / "short/results.jsonl").exists()

    generate.add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_args(["-i", str(rig.input), "-o", "results.jsonl", *flags])
    settings = generate.flags.settings_from(args)
    [request], sampling = inputs.requests_from(args, settings)
    assert (request.messages, sampling) == (messages, values)
    assert args.output_file.name == "results.jsonl"


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--top-k", "few"], '--top-k: "top_k" must be an integer'),
        (["--n", "0"], "--n: "),
        (["--chat", "--api-type", "completion"], "disagree"),
    ],
)
def test_a_bad_value_is_refused_by_its_flags_name(rig, flags, said):
    rig.write(["Hi"])
    assert said in rig.batch(*flags, code=1)
    assert not rig.out.exists()


def test_the_seed_draws_the_sample_unless_that_has_its_own(rig):
    rig.write(numbered(40))

    def sent(name, *flags):
        rig.server.seen = []
        assert main(rig.words("--num-samples", 5, "--experiment-id", name, *flags)) == 0
        return sorted(rig.server.prompts), {body.get("seed") for body in rig.server.seen}

    prompts, seeds = sent("both", "--seed", 3)
    assert seeds == {3} and sent("default")[0] != prompts
    assert sent("sample", "--sample-seed", 3) == (prompts, {None})
    assert sent("apart", "--sample-seed", 3, "--seed", 4) == (prompts, {4})
    changed = ["--num-samples", 5, "--experiment-id", "apart", "--sample-seed", 3, "--seed", 5]
    assert "the request values changed" in rig.batch(*changed, code=1)


def test_replicas_make_their_own_seeds_of_it(rig):
    rig.write(numbered(3))
    rig.batch("--rank", 0, "--num-workers", 2, "--replicate", "--seed", 3)
    seed = rig.metadata(0, 2)["seed"]
    assert sorted(body["seed"] for body in rig.server.seen) == [seed, seed + 1, seed + 2]


def test_a_folder_whose_seed_stayed_out_of_its_requests_goes_on_so(rig):
    rig.write(["[flaky 1] once", *numbered(2)])
    rig.batch("--num-samples", 3, "--sample-seed", 3, "--max-retries", 0)
    added = ["--num-samples", 3, "--sample-seed", 3, "--seed", 4]
    assert "the request values changed" in rig.batch(*added, code=1)
    rig.batch("--num-samples", 3, "--seed", 3, "--retry-failed")
    assert "began without --seed" in rig.log and "3 rows succeeded" in rig.log
    assert [body.get("seed") for body in rig.server.seen if "once" in body["prompt"]] == [None] * 2


def test_chat_makes_a_message_of_text(rig):
    rig.write(["Hi"])
    rig.batch("--chat")
    assert rig.server.seen == [{"model": "m", "messages": [{"role": "user", "content": "Hi"}]}]


@pytest.mark.parametrize("flags", [["--invite"], ["-dp", "2"], ["--invite-file", "here"]])
def test_flags_for_our_own_server_are_refused_beside_another(rig, flags):
    rig.write(["Hi"])
    assert "there is no `p2p serve` to pass it to" in rig.batch(*flags, code=1)
