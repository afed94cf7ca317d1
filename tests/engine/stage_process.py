"""One stage of `rings.Ring`: the product's engine, on the fake GPU, with queues for links."""

from tests.engine.fake_cuda import TOTAL, Device  # isort: skip

import os
import threading
import time
from types import SimpleNamespace

import vllm.compilation.backends
import vllm.model_executor.models.transformers  # noqa: F401  once, and not in every stage
from p2p.engine.stage.program import Stage
from p2p.transport.channel import Received
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.compilation.counter import compilation_counter

from p2p.data.prompts import Request
from p2p.engine import environment
from p2p.engine.config import build_config, model_wide
from p2p.engine.leader.executor import RingExecutor
from p2p.engine.leader.generator import Generator
from p2p.engine.stage.worker import StageWorker
from p2p.planning.pacing import Pacer
from p2p.protocol import messages, options
from p2p.shards.locate import locate


class QueueChannel:
    def __init__(self, rank, inboxes):
        self.rank, self.stages = rank, len(inboxes)
        self.has_run = False
        self._inboxes = inboxes
        self.sent = []  # each message's kind, and the thread that sent it

    def send(self, rank, message):
        self.sent.append((type(message).__name__, threading.current_thread().name))
        self._inboxes[rank].put((self.rank, b"".join(messages.encode(message))))

    def receive(self, *kinds, waiting_for=""):
        sender, frame = self._inboxes[self.rank].get()
        message = messages.decode(frame, sender, self.rank, self.stages)
        assert isinstance(message, kinds), message
        return Received(sender, message, time.perf_counter(), len(frame))

    def has_message(self):
        return not self._inboxes[self.rank].empty()

    def link_status(self, rank):
        return SimpleNamespace(rtt_s=0.0)

    def check(self):
        pass

    def fail(self, reason):
        self._inboxes[self.rank].put(
            (self.rank, b"".join(messages.encode(messages.Abort(f"{reason}"))))
        )


def run(ring, rank, inboxes, ledger):
    stages = len(ring.split)
    if ring.one_gpu:
        Device.ledger, Device.slot = ledger, rank
    os.environ["VLLM_CACHE_ROOT"] = str(ring.cache)
    environment.prepare(rank, ring.split, None)
    # That gave each stage a folder of its own. The keys must keep them apart even without.
    os.environ["VLLM_CACHE_ROOT"] = str(ring.cache)
    weights = locate(str(ring.model), rank, stages).prepare(ring.split)
    channel = QueueChannel(rank, inboxes)
    report = {"calls": {}, "states": [], "sent": channel.sent, "waits": Device.waits}
    _observe(report)

    own = ring.own_options.get(rank, {})
    if rank == 0:
        config = _config(weights, stages, ring.options | own)
        for other in range(1, stages):
            channel.send(other, messages.Setup(model_wide(config, ring.options | own)))
        executor = RingExecutor(config, channel, Pacer(stages), [ring.one_gpu] * stages)
        generator = Generator(config, executor)
        requests = [Request(i, prompt, None, {}, "a test") for i, prompt in enumerate(ring.prompts)]
        sampling = {"temperature": 0, "max_tokens": ring.max_tokens}
        answers = sorted(generator.generate(requests, sampling), key=lambda a: a.position)
        report["tokens"] = [answer.completions[0].token_ids for answer in answers]
        report["preemptions"] = generator.ring.preemptions
        for other in range(1, stages):
            channel.send(other, messages.Finish())
    else:
        adopted, _ = options.adopt(ring.options, channel.receive(messages.Setup).message.options)
        config = _config(weights, stages, adopted | own)
        Stage(config, channel, ring.one_gpu).follow()

    return report | {
        "extensible": config.cache_config.enable_extensible_kv_cache,
        "blocks": config.cache_config.num_gpu_blocks,
        "block_size": config.cache_config.block_size,
        "gpu_bytes": TOTAL,
        "graph_folder": config.compilation_config.local_cache_dir,
        "inductor_key": (*aot_compile_hash_factors(config), config.parallel_config.rank),
        "compiled": compilation_counter.num_graphs_seen,
        "captured": compilation_counter.num_cudagraph_captured,
        "replays": Device.replays,
        "bytes_used": Device.ledger[Device.slot],
    }


def _config(weights, stages, given):
    config = build_config(weights, stages, given)
    config.device_config.device_type = "cuda"
    return config


def _observe(report):
    call = StageWorker.call

    def noting_call(stage, method, args):
        answer = call(stage, method, args)
        report["calls"][method] = answer if isinstance(answer, int | str) else None
        if method == "load":
            report["worker"] = type(stage._wrapper.worker).__qualname__
            report["weight_bytes"] = sum(w.nbytes for w in stage.runner.model.parameters())
        if method == "compile_or_warm_up_model":
            report["sent_in_warm_up"] = {kind for kind, _ in report["sent"]}
            report["measured_blocks"] = answer.num_kv_blocks
            report["warm_up_replays"] = Device.replays
            _note_states(stage.runner, report["states"])
        return answer

    StageWorker.call = noting_call


def _note_states(runner, noted):
    """After each forward pass, what the stage believes about the requests in it."""
    sample_tokens, states = runner.sample_tokens, runner.req_states

    def note_and_sample(grammar):
        step = {}
        for id_ in runner.execute_model_state.input_batch.req_ids:
            slot = states.req_id_to_index[id_]
            total, computed = int(states.total_len.gpu[slot]), states.num_computed_tokens.gpu[slot]
            decoding = computed >= states.prefill_len.np[slot]
            step[id_] = {
                "tokens": states.all_token_ids.gpu[slot, :total].tolist(),
                "computed": int(computed),
                "prompt_len": int(states.prompt_len.np[slot]),
                "prefill_len": int(states.prefill_len.np[slot]),
                "last_sampled": int(states.last_sampled_tokens[slot]) if decoding else None,
            }
        noted.append(step)
        return sample_tokens(grammar)

    runner.sample_tokens = note_and_sample
