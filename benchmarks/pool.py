"""A pool against its targets: python -m benchmarks.pool [PART ...]"""

import argparse
import json
import random
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path

from msgspec.structs import replace

from benchmarks import soak
from benchmarks.pools import Pool, pool
from benchmarks.soak import Clients, wait
from p2p.cli.bench import usage
from p2p.cli.bench.isolation import isolate
from p2p.cli.bench.models import fetch_model
from p2p.cli.bench.network import enter
from p2p.errors import P2PError
from p2p.settings import DEFAULT_MODEL
from p2p.shards.checkpoint import read_checkpoint
from p2p.shards.files import GIB
from p2p.shards.headers import encode_header
from p2p.shards.store import open_folder

NEAR = {"rtt_s": 0.04, "bits_per_s": 1e9}
_LENGTH = "--max-model-len=512"


def room(layers: int, value_bytes: int = 4) -> float:
    """The --memory in which so many of SmolLM2-135M's layers fit, at either end of the model."""
    return value_bytes * (layers * 3.77e6 + 28.4e6) / GIB


def _show(title: str, text: str) -> None:
    print(f"| {title} | {text} |", flush=True)


@contextmanager
def _asking(clients: Clients, count: int) -> Iterator[None]:
    threads = soak.together(clients.keep_asking, count)
    yield
    clients.stopping = True
    wait(lambda: not any(thread.is_alive() for thread in threads), "the last answers")


def _serving(group: Pool, model: Path, own: int, members: list[int]) -> tuple[Clients, float]:
    group.lead("serve", model, "--dtype=float32", _LENGTH, "--memory", room(own) * bool(own))
    for layers in members:
        group.join(room(layers))
    wait(soak.is_healthy, "the server to start")
    return (clients := Clients()), soak.learn(clients)


@contextmanager
def _spinning(core: int, count: int) -> Iterator[None]:
    """So many rivals leave a process on that core a share of it."""
    command = ["taskset", "-c", str(core), sys.executable, "-c", "while True: pass"]
    with ExitStack() as stack:
        for _ in range(count):
            # Linux shares a core out by session, and each worker has one of its own.
            rival = stack.enter_context(subprocess.Popen(command, start_new_session=True))
            stack.callback(rival.kill)
        yield


def healing(model: Path, _: argparse.Namespace) -> None:
    """One stream, at 40 ms, through the leader and one member."""
    with pool(**NEAR) as group:
        clients, prefill_s = _serving(group, model, 15, [16])

        def gap(change: Callable[[], object], successor: str) -> str:
            started = time.monotonic()
            change()
            wait(lambda: successor in group.cut(), "the new plan")
            clients.first_token_after(time.monotonic())
            times = [at for at in clients.token_times if at > started - 1]
            return f"{max(after - before for before, after in pairwise(times)):.1f} s"

        def stocked_spare(*flags: object, core: int | None = None) -> str:
            group.wait_until_stocked(name := group.join(room(16), *flags, core=core))
            return name

        with _asking(clients, 1):
            spare = stocked_spare()
            _show("killed, with a warm spare", gap(group.members["m1"].popen.kill, spare))
            leaver, spare = group.members[spare].popen, stocked_spare()
            _show("leaves by Ctrl-C", gap(lambda: leaver.send_signal(signal.SIGINT), spare))
            [lost] = (m.fetched_bytes for m in group.status().members if m.name == spare)
            group.members[spare].popen.kill()
            clients.is_patient = True
            with _spinning(1, 3):
                slow = group.join(room(16), core=1)
                wait(lambda: slow in group.cut(), "the slow member")
                fetched = sum(m.fetched_bytes for m in group.status().members if not m.is_leader)
                _show("bytes fetched after a loss, over the lost stage's", f"{fetched / lost:.2f}")
                clients.first_token_after(time.monotonic())
                time.sleep(1)
                better = group.join(room(16), core=0)
                _show("a better one is brought in", gap(lambda: None, better))
        _show("the prefill of six requests", f"{prefill_s:.1f} s")
        _answers(clients)


def _answers(clients: Clients) -> None:
    changed = clients.answered.count(False)
    counts = f"{len(clients.lost)} lost, {changed} changed, {clients.put_off} told to retry"
    _show(f"{len(clients.answered)} requests", counts)
    if changed or clients.lost:
        raise P2PError(f"requests were lost or changed. {' '.join(set(clients.lost))}")


def soaking(model: Path, args: argparse.Namespace) -> None:
    """The leader and two to four members, of which it needs two."""
    rng, slot_s = random.Random(args.seed), 60 * args.minutes / args.changes
    with pool(**NEAR) as group:
        clients, _ = _serving(group, model, 8, [13] * 4)
        clients.is_patient, kinds, memory = True, [], []
        with _asking(clients, soak.CLIENTS):
            started = time.monotonic()
            for number in range(args.changes):
                time.sleep(max(0, started + (number + rng.random()) * slot_s - time.monotonic()))
                family = usage.family(group.leader.popen.pid)
                own = [each for each in family if not each.name().startswith("p2p-worker")]
                memory.append(sum(each.memory_full_info().uss for each in own) / 1e6)
                count = len(group.members)
                kinds.append(
                    rng.choice(["join"] * 2 * (count < 4) + ["kill", "leave"] * (count > 2))
                )
                if kinds[-1] == "join":
                    group.join(room(13))
                else:
                    name = rng.choice(sorted(group.members))
                    stop = signal.SIGKILL if kinds[-1] == "kill" else signal.SIGINT
                    group.members.pop(name).popen.send_signal(stop)
            time.sleep(max(20, started + 60 * args.minutes - time.monotonic()))
        changes = ", ".join(f"{kinds.count(kind)} {kind}s" for kind in sorted(set(kinds)))
        _show("changes", f"{changes}; {group.status().plans} plans")
        third = max(1, len(memory) // 3)
        early, late = statistics.median(memory[:third]), statistics.median(memory[-third:])
        _show("the leader's own memory, first and last third", f"{early:.0f} and {late:.0f} MB")
        _answers(clients)


def speeds(model: Path, _: argparse.Namespace) -> None:
    _cuts(model, rivals=2, share=1, sweep=(21, 24, 27, 29))


def memories(model: Path, _: argparse.Namespace) -> None:
    _cuts(model, rivals=0, share=1 / 3, sweep=(24, 26, 28))


def _cuts(model: Path, rivals: int, share: float, sweep: tuple[int, ...]) -> None:
    """128 requests on a core each, by the planner's cut and by others with fixed ranks.

    The second machine has so many `rivals` for its core, and this `share` of the first's memory.
    """
    # The leader cannot hold all the layers, so that it waits for the other.
    memory = (29.5 * (7.08e6 + 768 * 8192) + 56.6e6) / GIB
    with pool(bits_per_s=1e9) as group, _spinning(1, rivals):
        run = [*group.generating(model, 128, 32), "--output-file"]
        group.lead(*run, group.folder / "pool", "--memory", memory, core=0)
        group.join(share * memory, core=1)
        wait(group.cut, "the plan")
        planned, rates = group.cut(), {}
        rate = group.leader.rate()
        for first in sweep:
            ring = ["--world-size=2", "--rendezvous", group.folder / f"meet-{first}"]
            ring += ["--layers", f"{first},{30 - first}"]
            group.run("second", 1, ["generate", "--model", model, "--rank=1", *ring], core=1)
            leader = group.run("first", 0, [*run, group.folder / str(first), *ring], core=0)
            rates[first] = leader.rate()
        figures = f"{planned} gives {rate:.0f} tokens/s; by the first's layers: {rates}"
        _show("the planner's cut, over the best", f"{rate / max(rates.values()):.2f}: {figures}")


def adding(model: Path, _: argparse.Namespace) -> None:
    """A machine 200 ms away joins a leader that holds the whole model, and leaves, five times."""
    with pool(rtt_s=0.2, bits_per_s=1e8) as group:
        clients, _prefill_s = _serving(group, model, 30, [])

        def rate() -> float:
            started = time.monotonic()
            return len(clients.ask("Once upon a time", 128)) / (time.monotonic() - started)

        ratios = []
        for _round in range(5):
            before, name = rate(), group.join(room(30))
            wait(lambda: (m := group.member(name)) and m.devices, "its measure")  # noqa: B023
            time.sleep(6)
            ratios.append(rate() / before)
            group.members[name].popen.terminate()
            group.members[name].popen.wait()
        spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        _show("with a distant machine, over without", f"{spread}; {group.status().plans} plan")


def weights(model: Path, _: argparse.Namespace) -> None:
    """1.3 GB of zeros as 180 layers, at 50 ms and 1 Gbit/s."""
    with pool(rtt_s=0.05, bits_per_s=1e9) as group:
        folder = shutil.copytree(
            model, group.folder / "long", ignore=lambda *_: ["model.safetensors"]
        )
        layout = read_checkpoint(open_folder(model)).layout
        tensors = layout.outside_layers(True, True) + [
            replace(tensor, name=f"{layout.prefix}{number}.{layout.within_layer(tensor)}")
            for number in range(180)
            for tensor in layout.layers[0]
        ]
        config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 180}
        (folder / "config.json").write_text(json.dumps(config))
        size = sum(tensor.size for tensor in tensors)
        with (folder / "model.safetensors").open("wb") as file:
            file.truncate(file.write(encode_header(tensors, {})) + size)
        group.lead("generate", "--model", folder, _LENGTH, "--memory=0")
        time.sleep(20)  # while the leader imports vLLM
        member = group.members[group.join(2)]
        began = member.said("downloading")[0]
        rate = size / (member.said("loading layers")[0] - began)
        member.popen.kill()
        tcp = _tcp_rate(group, size)
        _show("weights, over TCP", f"{rate / tcp:.2f}: {rate / 1e6:.0f} and {tcp / 1e6:.0f} MB/s")


def _tcp_rate(group: Pool, size: int) -> float:
    with socket.create_server(("", 0)) as server:

        def send() -> None:
            with server.accept()[0] as sender:
                for _ in range(size >> 20):
                    sender.sendall(bytes(2**20))

        threading.Thread(target=send, daemon=True).start()
        started, room_for = time.monotonic(), bytearray(2**20)
        with enter(group.network.namespace(1)):
            receiver = socket.create_connection((group.network.address(0), server.getsockname()[1]))
        with receiver:
            return sum(iter(lambda: receiver.recv_into(room_for), 0)) / (time.monotonic() - started)


PARTS = {each.__name__: each for each in (healing, weights, adding, speeds, memories, soaking)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[[], *PARTS], metavar="|".join(PARTS))
    parser.add_argument("--minutes", type=float, default=30, help="of the soak")
    parser.add_argument("--changes", type=int, default=30, help="in the soak")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    try:
        model = fetch_model(DEFAULT_MODEL)
        isolate()
        for name in args.parts or PARTS:
            PARTS[name](model, args)
    except P2PError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
