"""Real pools, whose cheats are real members with other weights or code."""

import re

import pytest

from benchmarks.derived import adapter, experts
from p2p.cli.bench.prompts import short
from tests.support.pools import PROMPTS, TOKENS, room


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
def test_rounding_passes_a_layer_at_a_time_and_forged_records_do_not(pool, model):
    flags = ["--dtype", "bfloat16", "--activations", "int8", "--max-model-len", 256]
    leader = lead(pool, model("nemotron"), *flags, memory=0.1, script="tests/support/sliced.py")
    ann, server = pool.join("ann", 0.1), pool.server()
    pool.wait_for_stages("lead", "ann")
    for stream in [server.stream(prompt * 4, TOKENS) for prompt in PROMPTS]:
        stream.whole()
    wait_until_passed(pool, "ann", len(PROMPTS))
    assert 0.5 < pool.member("ann")["audits"]["error"] < 2
    label = f'member="{pool.member("ann")["id"][:10]}",outcome="passed"'
    assert f"p2p_member_audits_total{{{label}}} 3.0" in server.request("GET", "/metrics").text

    ann.process.kill()
    eve = cheat(pool, "eve", "forge", 0.1)
    pool.wait_for_stages("lead", "eve")
    for prompt in PROMPTS[:2]:
        server.stream(prompt, 4).wait()
    assert "it failed two audits" in eve.fails()
    assert "did not hand over its records" in leader.log
    assert "eve may join again" in pool.command("remove", "eve", "--undo").succeeds().printed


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
