"""`p2p ...` as a member would run it who cheats: python -m benchmarks.cheat HOW join ..."""

import re
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from p2p.cli.main import program
from p2p.engine import environment
from p2p.protocol.messages import Step

Change = Callable[[str, Any], Any]


def _with_weights(change: Change) -> None:
    from p2p.engine import loader

    read = loader._read
    loader._read = lambda *given: ((name, change(name, t)) for name, t in read(*given))


def _with_rows(change: Callable[[str, Any, Any], None]) -> None:
    """`change` takes a request's id, the rows that it came with, and those that it leaves with."""
    from vllm.v1.worker.gpu.model_runner import sort_batch_req_ids

    from p2p.engine import arrays
    from p2p.engine.stage.worker import StageWorker

    start = StageWorker.start

    def start_and_change(worker: Any, step: Any, scheduled: Any) -> Any:
        came = {name: arrays.to_tensor(each) for name, each in step.activations.items()}
        passed_on, row = start(worker, step, scheduled)(), 0
        assert isinstance(passed_on, Step)
        leaving = {name: arrays.to_tensor(each) for name, each in passed_on.activations.items()}
        for id_ in sort_batch_req_ids(step.num_tokens, step.drafts, worker.runner.decode_query_len):
            rows = slice(row, row := row + step.num_tokens[id_])
            for name, tensor in leaving.items():
                change(f"{id_} {name}", came[name][rows], tensor[rows])
        passed_on.activations = {name: arrays.from_tensor(t) for name, t in leaving.items()}
        return lambda: passed_on

    StageWorker.start = start_and_change  # type: ignore[method-assign,assignment]


def skip(layer: str) -> None:
    """A layer that adds nothing is as good as left out."""
    adds = re.compile(rf"\.layers\.{layer}\..*(o|down)_proj")
    _with_weights(lambda name, tensor: tensor * (not adds.search(name)))


def four_bits() -> None:
    def rounded(name: str, weight: Any) -> Any:
        if not name.endswith("_proj.weight"):
            return weight
        groups = weight.float().unflatten(1, (-1, 32))
        scales = groups.abs().amax(-1, keepdim=True) / 7
        return ((groups / scales).round() * scales).flatten(1).to(weight.dtype)

    _with_weights(rounded)


def other_model(folder: str) -> None:
    from safetensors import safe_open

    other = safe_open(Path(folder, "model.safetensors"), "pt")
    _with_weights(lambda name, _: other.get_tensor(name))


def stale() -> None:
    """For each token of an answer it repeats what it gave for the last of the prompt."""
    latest: dict[str, Any] = {}

    def repeat(id_: str, _came: Any, leaving: Any) -> None:
        if id_ in latest:
            leaving[:] = latest[id_]
        latest.setdefault(id_, leaving[-1].clone())

    _with_rows(repeat)


def one_in(count: str) -> None:
    """For some requests it passes on what it was sent, and says for which."""
    chosen: set[str] = set()

    def pass_on(key: str, came: Any, leaving: Any) -> None:
        if zlib.crc32((id_ := key.split()[0]).encode()) % int(count) == 0:
            leaving[:] = came
            if id_ not in chosen:
                chosen.add(id_)
                print(f"cheating on {id_}", file=sys.stderr, flush=True)

    _with_rows(pass_on)


def other_rounding() -> None:
    """No cheat: it rounds as another device might. Each product is the sum of two halves, as under
    tensor parallelism, and norms and activations are torch's."""
    from p2p.cpu import layers, linear

    choose = linear.choose_packing

    def in_halves(weight: Any) -> Any:
        first, second = (choose(half)(half) for half in weight.chunk(2, 1))
        return lambda x, _, bias: (
            first(x.chunk(2, -1)[0], _, bias) + second(x.chunk(2, -1)[1], _, None)
        )

    linear.choose_packing = lambda weight: in_halves
    layers.speed_up = lambda model: None


def forge() -> None:
    """It computes honestly, but claims that the stage before it sent other rows."""
    from p2p.node.pool.records import Records

    rows = Records.rows

    def forged(records: Records, want: Any) -> Any:
        answer = rows(records, want)
        for excerpt in answer.excerpts:
            excerpt.data = [bytes(len(each)) for each in excerpt.data]
        return answer

    Records.rows = forged  # type: ignore[method-assign,assignment]


_IN_WORKERS: dict[str, Callable[..., None]] = {
    each.__name__: each for each in (skip, four_bits, other_model, stale, one_in, other_rounding)
}


def main() -> None:
    how, *given = sys.argv.pop(1).split("=")
    preload = environment.preload

    def preload_and_change() -> None:
        preload()
        _IN_WORKERS[how](*given)

    if how == "forge":
        forge()
    else:
        environment.preload = preload_and_change
    program()


if __name__ == "__main__":
    main()
