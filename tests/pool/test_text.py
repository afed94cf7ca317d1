"""What a stage in the middle is sent: the shape of each batch, and none of its text."""

import json

import msgspec
import pytest

from benchmarks.derived import adapter
from p2p.protocol import messages
from tests.support import reference
from tests.support.pools import TOKENS, Traffic, room
from tests.support.serving import Server

PROMPT = "the marked prompt goes round and round and round and round and"
SCHEMA = {"type": "object", "properties": {"marked-key": {"enum": [1]}}, "required": ["marked-key"]}
LISTENING = "tests/support/listening.py"


def ask(server, model):
    """With all that a request can carry. Returns the marks that a stage might have seen."""
    headers, few = {"X-Request-Id": "marked-id"}, {"allowed_token_ids": [70, 80, 90]}
    for _ in range(2):  # The second finds its prefix cached.
        stream = server.stream(PROMPT * 3, TOKENS, stop="marked-stop", extra_headers=headers)
        assert stream.whole() == reference.greedy(model, PROMPT * 3, TOKENS)
    # Text of so few tokens repeats itself, and is drafted.
    assert set(server.stream("xdxnx" * 9, TOKENS, extra_body=few).whole()) <= {70, 80, 90}
    shaped = {"structured_outputs": {"json": SCHEMA}, "ignore_eos": False}
    stream = server.stream(PROMPT, 200, logprobs=2, extra_body=shaped).wait()
    assert stream.error is None
    assert "marked-key" in stream.text
    prompt = msgspec.msgpack.encode(reference.encode(model, PROMPT * 3)[:12])[1:]
    return {"prompt": prompt, "stop": b"marked-stop", "schema": b"marked-key", "id": b"marked-id"}


def heard(folder, marks):
    """The marks that were found, and the steps."""
    frames = [path.read_bytes() for path in folder.iterdir()]
    kinds = {messages.header_of(frame).kind for frame in frames if frame}
    assert {messages.Step, messages.Call} <= kinds
    found = {name for name, mark in marks.items() if any(mark in frame for frame in frames)}
    steps = [
        messages.decode(f) for f in frames if f and messages.header_of(f).kind is messages.Step
    ]
    return found | {"results"} if messages.Result in kinds else found, steps


def assert_no_text(folder, marks):
    found, steps = heard(folder, marks)
    assert found == set()
    new = [request for step in steps for request in step.new]
    assert any(request.num_computed_tokens for request in new)
    assert {request.sampling for request in new} == {step.grammar for step in steps} == {None}
    assert {token for request in new for token in request.token_ids} == {0}
    assert {t for step in steps for each in step.sampled.values() for t in each.tokens} == {0}
    # Whether a ring drafts depends on its timing.
    assert not any(any(tokens) for step in steps for tokens in step.drafts.values())
    assert not any(each.token for step in steps for each in step.anchors.values())


def test_a_member_hears_no_text_and_neither_does_the_one_that_replaces_it(pool, model, expected):
    adapter(model("llama"), pool.folder / "lora", 0, strength=0.1)
    flags = ["--no-share-text", "--lora-modules", f"tuned={pool.folder / 'lora'}"]
    leader = pool.lead(model("llama"), *flags, memory=2 * room(1))
    leader.wait_for("more memory")
    words = ["join", "--invite-file", pool.invitation, "--memory", room(4)]
    ann, bob = (
        lambda name=name: pool.start(
            *words,
            env=pool.machine(name) | {"HEARD": pool.folder / f"{name}-heard"},
            script=LISTENING,
        )
        for name in ("ann", "bob")
    )
    first, server = ann(), pool.server()
    assert pool.wait_for_stages("lead", "ann") == {"lead": 2, "ann": 4}
    assert pool.member("lead")["layers"] == [[0, 0], [5, 5]]
    marks, tuned = ask(server, model("llama")), server.stream(PROMPT, TOKENS, model="tuned").whole()
    assert tuned != reference.greedy(model("llama"), PROMPT, TOKENS)
    with Traffic(server, expected("llama")):
        bob()
        first.process.kill()
        pool.wait_for_stages("lead", "bob")
    ask(server, model("llama"))
    assert server.stream(PROMPT, TOKENS, model="tuned").whole() == tuned
    for name in ("ann", "bob"):
        assert_no_text(pool.folder / f"{name}-heard", marks)


@pytest.mark.slow
def test_of_fixed_ranks_only_the_first_and_last_hear_text(pool, model):
    ring = {"WORLD_SIZE": 3, "P2P_RENDEZVOUS": pool.folder / "meeting"}
    flags = ["serve", "--model", model("llama"), "--dtype", "float32", "--port", 0]
    leader, *_ = (
        pool.start(*flags, env=ring | {"RANK": n, "HEARD": pool.folder / str(n)}, script=LISTENING)
        for n in range(3)
    )
    marks = ask(Server(leader), model("llama"))
    assert_no_text(pool.folder / "1", marks)
    assert heard(pool.folder / "0", marks)[0] == {"prompt", "stop", "schema", "results"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("memory", "architecture", "reason"),
    [
        (0, None, "with --memory 0"),
        (room(1), None, "too little memory"),
        (1, "HYV4FlashForCausalLM", "middle layers read token ids"),
    ],
)
def test_a_leader_that_cannot_keep_the_text_names_the_flag(
    pool, model, memory, architecture, reason
):
    flags = ["--invite", "--dtype", "float32", "--memory", memory]
    if architecture:
        flags += ["--engine-arg", f"hf_overrides={json.dumps({'architectures': [architecture]})}"]
    leader = pool.p2p(
        "lead", "generate", "--model", model("llama"), *flags, env={"IROH_RELAY": "off"}
    )
    assert reason in (error := leader.fails())
    assert "--share-text" in error
