"""Who gets in. The leader here offers no memory and waits, so no engine runs."""

import asyncio
import json
import secrets
import shutil
import signal

import pytest

from p2p.node.pool import member as member_module
from p2p.transport import invitation
from p2p.transport.door import Knock, Refused, call
from p2p.transport.endpoint import Endpoint
from p2p.transport.options import LinkOptions
from p2p.transport.peers import Peer
from tests.support.pools import Pool
from tests.support.serving import eventually


@pytest.fixture(scope="module")
def waiting(tmp_path_factory, model):
    with Pool(tmp_path_factory.mktemp("waiting")) as pool:
        pool.lead(model("llama"))
        yield pool


def knock(peer, **fields):
    """What a caller with a fresh key is told."""

    async def ask():
        options = LinkOptions(0, 1, relay="off", purpose="pool")
        endpoint = await Endpoint.bind(options, secrets.token_bytes(32))
        try:
            with pytest.raises(Refused) as refusal:
                await call(endpoint, lambda: peer, Knock(**fields), print)
            return str(refusal.value)
        finally:
            await endpoint.close()

    return asyncio.run(ask())


def test_a_stranger_learns_nothing_and_another_version_is_told_what_to_install(waiting):
    found = invitation.read(waiting.invitation)
    leader = Peer(found.key.hex(), found.addresses)
    for purpose in ("member", "steps", "side"):
        told = knock(leader, purpose=purpose, version="0.0", secret=b"a guess")
        assert "p2p-vllm" not in told
        assert "llama" not in told
    told = knock(leader, purpose="member", version="p2p-vllm 0.0", secret=found.secret)
    assert f"the leader runs {member_module.own_version()}, and this machine p2p-vllm 0.0" in told


def test_a_new_invitation_revokes_the_old_and_members_stay(waiting):
    old = waiting.command("invite").succeeds().printed.strip()
    assert old == waiting.invitation.read_text().strip()
    ann, twin = (waiting.p2p(home, "join", old, "--memory", 0, "--name", "ann") for home in "ab")
    eventually(lambda: waiting.member("ann") and waiting.member("ann-2"))
    new = waiting.command("invite", "--new").succeeds().printed.strip()
    assert new == waiting.invitation.read_text().strip() != old
    assert "has been revoked" in waiting.p2p("c", "join", old, "--memory", 0).fails()
    assert "cut short: its last 9 characters" in waiting.p2p("c", "join", new[:-9]).fails()

    ann.process.send_signal(signal.SIGTERM)
    ann.succeeds()
    again = waiting.p2p("a", "join", old, "--memory", 0, "--name", "ann")
    again.wait_for("joined the pool")
    status = json.loads(waiting.command("status", "--json").succeeds().printed)
    assert (status["version"], status["state"]) == (1, "waiting")
    assert "It has " in waiting.command("remove", "nobody").fails()
    assert twin.process.poll() is None


def test_commands_say_so_where_no_pool_is_led(pool):
    for words in (["status"], ["invite"], ["remove", "ann"], ["switch", "gpt2"]):
        assert "has been led from here" in pool.command(*words).fails()
    assert "give the invitation" in pool.p2p("ann", "join").fails()
    assert (
        "Leave out --stages"
        in pool.p2p("lead", "serve", "--invite", "--stages", 2, "--port", 0).fails()
    )


@pytest.mark.slow
def test_a_leader_with_no_gpu_waits_for_gpus_for_a_model_that_needs_them(pool, model):
    folder = shutil.copytree(model("llama"), pool.folder / "fp8")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "fbgemm_fp8",
        "activation_scale_ub": 1200,
        "modules_to_not_convert": [],
    }
    (folder / "config.json").write_text(json.dumps(config))
    flags = ["--dtype", "bfloat16", "--engine-arg", "allow_deprecated_quantization"]
    leader = pool.lead(folder, *flags, "--rejoin-timeout", 20, memory=1)
    assert "no plan for 20 s" in (error := leader.fails())
    assert "It runs only on GPUs" in error
