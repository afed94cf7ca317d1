"""The processes of `rings.Ring`: the product's own, on the fake GPU, and watched."""

from tests.engine.fake_cuda import TOTAL, Device  # isort: skip

import multiprocessing
import os
import pickle
import threading

import vllm.compilation.backends
import vllm.model_executor.models.transformers  # noqa: F401  once, and not in every stage
from vllm.compilation.caching import aot_compile_hash_factors
from vllm.compilation.counter import compilation_counter

from p2p.data.prompts import requests_from_texts
from p2p.engine import config, environment, launch
from p2p.engine.leader.generator import Generator  # noqa: F401
from p2p.engine.stage.loop import StageLoop
from p2p.engine.stage.worker import StageWorker
from p2p.machine import devices
from p2p.planning.overlap import WindowCosts
from p2p.settings import Settings


def run(ring, folder):
    stages, build = len(ring.split), config.build_config
    ledger = multiprocessing.RawArray("q", stages)
    os.environ["VLLM_CACHE_ROOT"] = str(ring.cache)
    # The keys must keep the stages' graphs apart even without a folder for each.
    environment._stage_cache = lambda *_: ring.cache
    environment.preload = lambda: None
    devices.share_out = lambda *_: [devices.Share(None, stages if ring.one_gpu else 1)] * stages
    WindowCosts.have_room_for = lambda *_: ring.overlaps
    place = {"rank": 0}

    def build_on_the_gpu(weights, count, options, *more):
        built = build(weights, count, options | ring.own_options.get(place["rank"], {}), *more)
        built.device_config.device_type = "cuda"
        return built

    def run_worker(holdings, leads, rank, node, run=launch.run_worker):
        place["rank"] = rank
        if ring.one_gpu:
            Device.ledger, Device.slot = ledger, rank
        _observe(folder / str(rank))
        run(holdings, leads, rank, node)

    config.build_config, launch.run_worker = build_on_the_gpu, run_worker
    given = {"stages": stages, "layers": ring.split, "rejoin_timeout": 0}
    settings = Settings(model=str(ring.model), engine_args=ring.options, **given)
    with launch.lead(launch.generator, settings) as generator:
        sampling = {"temperature": 0, "max_tokens": ring.max_tokens}
        answers = list(generator.generate(requests_from_texts(ring.prompts), sampling))
        answers.sort(key=lambda answer: answer.position)
        tokens = [answer.completions[0].token_ids for answer in answers]
        _save(folder / "leader", {"tokens": tokens, "preemptions": generator.executor.preemptions})


def _save(path, report):
    draft = path.with_suffix(f".{threading.get_ident()}")
    draft.write_bytes(pickle.dumps(report))
    draft.replace(path)


def _observe(path):
    """A worker is killed at the end, so it saves its report before each frame that it sends."""
    report = {"calls": {}, "states": [], "sent": [], "waits": Device.waits}
    call, send = StageWorker.call, StageLoop._send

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
            report["inductor_key"] = (
                *aot_compile_hash_factors(stage.config),
                stage.config.parallel_config.rank,
            )
            _note_states(stage.runner, report["states"])
        return answer

    def noting_send(loop, message, stage):
        report["sent"].append((type(message).__name__, threading.current_thread().name))
        built = loop._worker.config
        now = {
            "extensible": built.cache_config.enable_extensible_kv_cache,
            "blocks": built.cache_config.num_gpu_blocks,
            "block_size": built.cache_config.block_size,
            "gpu_bytes": TOTAL,
            "graph_folder": built.compilation_config.local_cache_dir,
            "compiled": compilation_counter.num_graphs_seen,
            "captured": compilation_counter.num_cudagraph_captured,
            "replays": Device.replays,
            "bytes_used": Device.ledger[Device.slot],
        }
        _save(path, report | now)
        send(loop, message, stage)

    StageWorker.call, StageLoop._send = noting_call, noting_send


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
