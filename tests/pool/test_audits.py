"""Real pools, whose cheats are real members with other weights or code."""

import re

import pytest

from benchmarks.derived import adapter, experts
from p2p.cli.bench.prompts import short
from tests.support.hub import serve_hub
from tests.support.pools import PROMPTS, TOKENS, room
from tests.support.ranks import ROOT


def lead(pool, model, *flags, memory=None, **options):
    flags = ["--no-share-text", "--audit-rate", 1, *flags]
    options = {"script": "benchmarks/eager.py"} | options
    return pool.lead(model, *flags, memory=memory or 2 * room(1), **options)


def cheat(pool, name, how, memory):
    words = [how, "join", "--invite-file", pool.invitation, "--memory", memory]
    return pool.p2p(name, *words, script="benchmarks/cheat.py")


def audits(pool, name):
    counts = pool.member(name)["audits"]
    return counts["passed"], counts["failed"], counts["unclear"]


def wait_until_passed(pool, name, count):
    pool.leader.wait_until(
        lambda: sum(audits(pool, name)) >= count or pool.status()["audit_problem"]
    )
    assert audits(pool, name) == (count, 0, 0)


def test_a_cheat_is_removed_its_neighbour_is_not_blamed_and_the_pool_heals(pool, model, expected):
    adapter(model("llama"), pool.folder / "lora", 0, strength=0.1)
    flags = ["--lora-modules", f"tuned={pool.folder / 'lora'}"]
    leader = lead(pool, model("llama"), *flags)
    pool.join("ann", room(2))
    eve, server = cheat(pool, "eve", "stale", room(2)), pool.server()
    pool.wait_for_stages("lead", "ann", "eve")
    invitation = pool.invitation.read_text()
    for number, prompt in enumerate(PROMPTS[:2]):
        stream = server.stream(prompt, TOKENS, extra_headers={"X-Request-Id": f"spoilt{number}"})
        assert stream.whole() != expected("llama")[prompt]

    assert "it failed two audits" in eve.fails()
    assert re.search(r"eve failed an audit of request \S*spoilt0.* answer .*again", leader.log)
    leader.wait_for("eve touched")
    assert re.search(r"eve touched these requests .*: \S*spoilt0\S* \S*spoilt1", leader.log)
    assert pool.invitation.read_text() != invitation
    pool.join("bob", room(2))
    pool.wait_for_stages("lead", "ann", "bob")

    # Mixed steps, a cached prefix, drafts and an adapter all pass.
    few = {"extra_body": {"allowed_token_ids": [70, 80, 90]}}
    for _ in range(2):
        server.stream("xdxnx" * 9, TOKENS, **few).whole()
    streams = {prompt: server.stream(prompt, TOKENS) for prompt in PROMPTS}
    server.stream(PROMPTS[0], TOKENS, model="tuned").whole()
    assert {prompt: each.whole() for prompt, each in streams.items()} == expected("llama")
    wait_until_passed(pool, "bob", 6)
    assert audits(pool, "ann")[1:] == (0, 0)
    assert re.search(r"bob .* 6 passed", pool.command("status").succeeds().printed)


@pytest.mark.slow
def test_rounding_passes_a_layer_at_a_time(pool, model):
    flags = ["--dtype", "bfloat16", "--activations", "int8", "--max-model-len", 256]
    lead(pool, model("nemotron"), *flags, memory=0.1, script="tests/support/sliced.py")
    pool.join("ann", 0.1)
    server = pool.server()
    pool.wait_for_stages("lead", "ann")
    for stream in [server.stream(prompt * 4, TOKENS) for prompt in PROMPTS]:
        stream.whole()
    wait_until_passed(pool, "ann", len(PROMPTS))
    assert 0.5 < pool.member("ann")["audits"]["error"] < 2
    label = f'member="{pool.member("ann")["id"][:10]}",outcome="passed"'
    assert f"p2p_member_audits_total{{{label}}} 3.0" in server.request("GET", "/metrics").text


@pytest.mark.slow
def test_a_member_that_forges_what_its_neighbour_sent_is_removed(pool, model):
    leader = lead(pool, model("llama"))
    forgers = {name: cheat(pool, name, "forge", room(2)) for name in ("eve", "fay")}
    server = pool.server()
    pool.wait_for_stages("lead", *forgers)
    first, second = sorted(forgers, key=lambda name: pool.member(name)["layers"])
    for prompt in PROMPTS[:2]:
        server.stream(prompt, 4).wait()
    assert "it failed two audits" in forgers[second].fails()
    assert "did not hand over its records" in leader.log
    assert audits(pool, first) == (0, 0, 0)  # The leader has its own copy of what that was sent.
    assert "may join again" in pool.command("remove", second, "--undo").succeeds().printed


@pytest.mark.slow
def test_a_prompt_file_ends_with_its_audits_by_a_leader_that_lacks_the_weights(
    pool, model, expected
):
    hub = pool.enter_context(serve_hub(pool.folder / "hub"))
    hub.publish("org/tiny", model("llama"))
    rows = [
        {"prompt": p, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True} for p in PROMPTS
    ]

    def run(count):
        env = hub.env(pool.folder / "lead") | pool.machine("lead")
        files = pool.files(rows[:count])
        return lead(pool, "org/tiny", *files, "--resume", command="generate", env=env)

    leader, ann = run(2), pool.join("ann", room(4))
    assert "audits will download" in leader.succeeds().log
    assert re.search(r"(?s)generated .*waiting up to 120 s for audits", leader.log)
    assert "undone" not in leader.log
    ann.succeeds()
    assert [r["token_ids"] for r in pool.results()] == [expected("llama")[p] for p in PROMPTS[:2]]

    (pool.folder / "lead/state/p2p-vllm/pools/default/pool.json").unlink()
    leader, eve = run(3), cheat(pool, "eve", "skip=2", room(4))
    assert "eve failed an audit, so the answers" in leader.fails()
    assert "eve touched these requests since its last good audit: 2\n" in leader.log
    assert len(pool.results()) == 3
    eve.succeeds()


@pytest.mark.slow
def test_a_leader_with_one_gpu_holds_both_ends_on_it_and_audits(pool, model, expected):
    flags = ["--max-num-seqs", 2, "--max-num-batched-tokens", 16, "--enforce-eager"]
    flags += ["--engine-arg", "attention_backend=TRITON_ATTN"]
    flags += ["--engine-arg", 'compilation_config={"custom_ops": ["none"]}']
    on_gpu = {"env": {"PYTHONPATH": ROOT}, "script": "tests/engine/on_fake_gpu.py"}
    lead(pool, model("llama"), *flags, **on_gpu).wait_for("on its Imaginary GPU")
    pool.join("ann", room(4))
    assert pool.server().stream(PROMPTS[0], 4).whole() == expected("llama")[PROMPTS[0]][:4]
    assert pool.member("lead")["layers"] == [[0, 0], [5, 5]]
    wait_until_passed(pool, "ann", 1)


@pytest.mark.slow
def test_an_honest_member_that_picks_other_experts_at_near_ties_passes(pool, smol):
    experts(smol, pool.folder / "experts", 0)
    flags = ["--dtype", "bfloat16", "--max-model-len", 512]
    lead(pool, pool.folder / "experts", *flags, memory=61e6 / 2**30)
    cheat(pool, "ann", "other_rounding", 0.1)
    server = pool.server()
    # Against a reference that keeps to its own experts, about one in eight of these fails.
    for stream in [server.stream(prompt, 16) for prompt in short(32)]:
        stream.whole()
    wait_until_passed(pool, "ann", 32)


def test_audits_are_refused_where_a_member_may_sample(pool, model):
    flags = ["--model", model("llama"), "--invite", "--share-text", "--audit-rate", 0.5]
    assert "Leave out --share-text" in pool.p2p("lead", "generate", *flags).fails()
