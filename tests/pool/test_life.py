"""Whole pools of the tiny Llama, whose streams must go on unchanged through every change."""

import json
import shutil
import signal
import stat

import httpx2
import psutil
import pytest

from tests.support.pools import PROMPTS, TOKENS, Traffic, room
from tests.support.ranks import ROOT
from tests.support.serving import eventually


def workers(rank):
    family = psutil.Process(rank.process.pid).children(recursive=True)
    return {each.pid for each in family if each.name().startswith("p2p-worker")}


def test_a_pool_waits_serves_and_heals_with_its_streams_open(pool, model, expected):
    leader = pool.lead(model("llama"), memory=room(2))
    assert stat.S_IMODE(pool.invitation.stat().st_mode) == 0o600
    leader.wait_for("Waiting for 3.6 MiB more memory")
    page = httpx2.get(pool.url(), trust_env=False, follow_redirects=True)
    assert page.url.path == "/ring"
    assert "Recent changes" in page.text
    eventually(lambda: "3.6 MiB more" in httpx2.get(f"{pool.url()}/health", trust_env=False).text)

    ann = pool.join("ann", room(4))
    server = pool.server()
    assert pool.wait_for_stages("lead", "ann") == {"lead": 2, "ann": 4}
    assert "this machine holds layers" in ann.log
    fetched = [path.read_bytes() for path in (pool.folder / "ann/cache").rglob("parts/*")]
    assert 4 * 0.59e6 < sum(map(len, fetched)) < 5 * 0.59e6
    assert not [data for data in fetched if b"<|start|>" in data], "a tokenizer left the leader"

    with Traffic(server, expected("llama")) as traffic:
        bob = pool.join_as_spare("bob", room(4))
        eventually(lambda: pool.member("bob").get("fetched_bytes", 0) > 4 * 0.59e6)
        assert pool.member("bob")["role"] == "spare"
        kept = workers(leader)
        ann.process.kill()
        assert pool.wait_for_stages("lead", "bob") == {"lead": 2, "bob": 4}
        assert workers(leader) == kept
        assert pool.member("bob")["fetched_bytes"] < 5 * 0.59e6
        traffic.goes_on()

        # No one machine can take its place.
        for name in ("cat", "dan"):
            pool.join_as_spare(name, room(2), slower=3000)
        eventually(lambda: all(pool.member(name).get("devices") for name in ("cat", "dan")))
        bob.process.send_signal(signal.SIGINT)
        assert "handing this machine's layers over" in bob.succeeds().log
        assert pool.wait_for_stages("lead", "cat", "dan") == {"lead": 2, "cat": 2, "dan": 2}
        assert "bob is gone" not in leader.log
        traffic.goes_on()

        psutil.Process(workers(pool.members["cat"]).pop()).kill()
        leader.wait_for("cat's worker was killed")
    assert [stage["first_layer"] for stage in server.status()["stages"]] == [0, 2, 4]
    secret = pool.invitation.read_text().strip()
    assert not any(secret in each.log for each in (leader, *pool.members.values()))


@pytest.mark.slow
def test_survivors_take_the_layers_and_a_pool_that_cannot_says_what_it_lacks(pool, model, expected):
    leader = pool.lead(model("llama"), "--speculate", "ngram")
    ann = pool.join("ann", room(6))
    server = pool.server()
    assert pool.wait_for_stages("ann") == {"ann": 6}
    with Traffic(server, expected("llama")) as traffic:
        for name in ("bob", "cat"):
            pool.join(name, room(4))
        eventually(lambda: all(pool.member(name).get("devices") for name in ("bob", "cat")))
        assert "Removed ann" in pool.command("remove", "ann").succeeds().printed
        assert "removed this machine" in ann.fails()
        pool.wait_for_stages("bob", "cat")
        traffic.goes_on()

        pool.members["cat"].process.kill()
        eventually(lambda: pool.status()["state"] == "waiting")
        assert "more memory" in pool.command("status").succeeds().printed
        assert "removed this machine" in pool.join("ann", room(6)).fails()
        pool.join("dan", room(2))
        assert pool.wait_for_stages("bob", "dan") == {"bob": 4, "dan": 2}
    assert "Traceback" not in leader.log


@pytest.mark.slow
def test_members_outlast_their_leader_and_follow_it_to_another_model(pool, model, expected, smol):
    leader = pool.lead(model("llama"), cold=True)
    members = [pool.join(name, room(4)) for name in ("ann", "bob")]
    pool.server()
    cut, invitation = pool.wait_for_stages("ann", "bob"), pool.invitation.read_text()
    kept = list(map(workers, members))
    leader.process.send_signal(signal.SIGINT)
    leader.succeeds()

    front = ["--served-model-name", "renamed", "--enable-auto-tool-choice"]
    leader = pool.lead(model("llama"), *front, "--tool-call-parser", "hermes", cold=True)
    server = pool.server()
    assert (server.model, pool.invitation.read_text()) == ("renamed", invitation)
    assert server.stream(PROMPTS[0], TOKENS).whole() == expected("llama")[PROMPTS[0]]
    assert (pool.wait_for_stages("ann", "bob"), list(map(workers, members))) == (cut, kept)
    assert "has a leader already" in pool.p2p("lead", "serve", "--invite", "--port", 0).fails()

    assert "does not fit the pool, which goes on" in pool.command("switch", smol).fails()
    assert "no config.json" in pool.command("switch", pool.folder).fails()
    pool.command("switch", model("gemma3")).succeeds()
    leader.wait_until(lambda: leader.log.count("serving on") == 2)
    server = pool.server()
    assert server.stream(PROMPTS[1], TOKENS).whole() == expected("gemma3")[PROMPTS[1]]

    unknown = shutil.copytree(model("llama"), pool.folder / "unknown")
    config = json.loads((unknown / "config.json").read_text())
    (unknown / "config.json").write_text(
        json.dumps(config | {"model_type": "unheard_of", "architectures": ["U"]})
    )
    pool.command("switch", unknown).succeeds()
    leader.wait_until(lambda: leader.log.count("serving on") == 3)
    assert "going back to the model before" in leader.log
    assert pool.server().stream(PROMPTS[1], TOKENS).whole() == expected("gemma3")[PROMPTS[1]]
    listed = pool.p2p("ann", "cache").succeeds().printed
    assert all(model(kind).name in listed for kind in ("llama", "gemma3"))
    assert pool.p2p("ann", "cache", "clear").succeeds().printed.startswith("Deleted ")
    assert not list((pool.folder / "ann/cache").rglob("parts/[!.]*"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hybrid", "moe"])
def test_a_new_cut_keeps_the_tokens_of_other_kinds_of_layer(pool, model, expected, kind):
    pool.lead(model(kind))
    ann = pool.join("ann", 1, "-tp", 2)
    server = pool.server()
    with Traffic(server, expected(kind)):
        pool.join("bob", 0.003)
        pool.join("cat", 0.004)
        eventually(lambda: all(pool.member(name).get("devices") for name in ("bob", "cat")))
        ann.process.kill()
        pool.wait_for_stages("bob", "cat")


@pytest.mark.slow
def test_a_prompt_file_is_answered_with_a_draft_model_and_members_then_end(pool, model, expected):
    draft = shutil.copytree(model("llama"), pool.folder / "draft")
    files = pool.files([{"prompt": prompt} for prompt in PROMPTS])
    flags = [
        "--invite",
        "--share-text",
        "--dtype",
        "float32",
        "--temperature",
        0,
        "--max-tokens",
        TOKENS,
    ]
    flags += ["--memory", room(3), "--draft-model", draft, "--max-model-len", 128]
    env = pool.machine("lead") | {"IROH_RELAY": "off"}
    leader = pool.start("--model", model("llama"), *flags, *files, env=env)
    leader.wait_until(lambda: leader.printed.endswith("\n"))
    member = pool.p2p("ann", "join", leader.printed.strip(), "--memory", room(4), cold=True)
    member.wait_for("joined")
    assert "p2p1" not in " ".join(psutil.Process(member.process.pid).cmdline())
    assert "draft tokens were right" in leader.succeeds().log
    assert "has finished" in member.succeeds().log
    for row, tokens in zip(pool.results(), expected("llama").values(), strict=True):
        assert row["token_ids"] == tokens[: len(row["token_ids"])] != [], json.dumps(row)


@pytest.mark.slow
def test_a_gpu_takes_a_stage_from_a_cpu_and_runs_beside_another(pool, model, expected):
    limits = ["--max-num-seqs", 2, "--max-num-batched-tokens", 16]
    pool.lead(model("llama"), *limits, memory=room(4))
    ann = pool.join("ann", room(2))
    server = pool.server()
    flags = ["--invite-file", pool.invitation, "--memory", room(2), "--enforce-eager"]
    flags += ["--engine-arg", "attention_backend=TRITON_ATTN"]
    flags += ["--engine-arg", 'compilation_config={"custom_ops": ["none"]}']
    env = pool.machine("gpu") | {"PYTHONPATH": ROOT}
    gpu = pool.start("join", *flags, env=env, script="tests/engine/on_fake_gpu.py")
    gpu.wait_for("on its Imaginary GPU")
    ann.process.send_signal(signal.SIGINT)
    gpu.wait_until(lambda: pool.cut().keys() == {"lead", "gpu"})
    assert server.stream(PROMPTS[0], 4).whole() == expected("llama")[PROMPTS[0]][:4]
