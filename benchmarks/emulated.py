"""Stages that stand in for GPUs, so that a ring can be measured at a GPU's pace without one.

The scheduler, the messages and the links are the real ones. The tokens are random, or replayed.
"""

import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes

from benchmarks.recording import Replay
from p2p.cli.bench.cases import Emulation
from p2p.engine import steps
from p2p.engine.speculation.branches import Branches
from p2p.engine.stage import tensor_parallel
from p2p.protocol.messages import Array, Method, Result, Step

_BLOCK_TOKENS = 16
_CACHED_TOKENS_A_REQUEST = 512


def install(emulation: Emulation) -> None:
    """Make every stage that this process forks an emulated one."""
    vars(tensor_parallel)["StageWorker"] = partial(EmulatedWorker, emulation)


class EmulatedWorker:
    """Like a GPU, it accepts a step at once and runs it in turn. Any size takes as long."""

    asynchronous = True

    def __init__(self, emulation: Emulation, config: VllmConfig, rank: int, *_: Any) -> None:
        width, recording = emulation.width, emulation.recording
        self.config = config
        config.cache_config.kv_cache_layout = "LBHNC"
        self.transport = SimpleNamespace(int8=False)
        self._step_s, self._width = emulation.step_s, width
        self._is_last = rank == config.parallel_config.pipeline_parallel_size - 1
        self._vocabulary: int = config.model_config.get_vocab_size()
        self._free_at = 0.0
        self._replay = Replay(recording, emulation.draft_pass_s) if recording else None
        drafts = self._replay if config.speculative_config and _has_drafter(config) else None
        self.branches = Branches(drafts) if self._is_last else None
        self._prompt_ends: dict[str, int] = {}
        self._random = np.random.default_rng(rank)

        scheduler = config.scheduler_config
        rows = 0 if self._is_last else scheduler.max_num_batched_tokens
        noise = self._random.integers(1 << 16, size=rows * width, dtype=np.uint16)
        noise &= 0xBFFF  # without the exponent's top bit, every value is finite
        self._noise = noise.view(np.uint8).data

        spec = AttentionSpec(_BLOCK_TOKENS, num_kv_heads=1, head_size=8, dtype=torch.bfloat16)
        tokens = scheduler.max_num_seqs * _CACHED_TOKENS_A_REQUEST
        tokens += 2 * config.model_config.max_model_len
        layer = FullAttentionManager.layer_config(spec)
        self._answers: dict[Method, Any] = {
            "get_kv_cache_layer_configs": {f"model.layers.{rank}.attention": layer},
            "extensible_kv_cache_unsupported_reason": "the stages are emulated",
            "get_supported_kv_cache_layouts": ["LBHNC"],
            "determine_available_memory": tokens // _BLOCK_TOKENS * spec.page_size_bytes,
            "compile_or_warm_up_model": CompilationTimes(0.0, 0.0),
        }

    def call(self, method: Method, args: tuple[Any, ...]) -> Any:
        return self._answers.get(method)

    def start(self, step: Step, scheduled: SchedulerOutput) -> Callable[[], Step | Result | None]:
        for id_ in step.finished:
            self._prompt_ends.pop(id_, None)
        self._prompt_ends |= {request.id: len(request.token_ids) for request in step.new}
        if self._replay:
            for request in step.new:
                self._replay.add(request.id, request.token_ids[: request.prompt_len])
        if not step.num_tokens:
            return lambda: None if self._is_last else step

        self._free_at = max(self._free_at, time.perf_counter()) + self._step_s
        if self._is_last:
            return partial(_at, self._free_at, steps.to_result(step, self._sample(step)))
        shape = scheduled.total_num_scheduled_tokens, self._width
        data = self._noise[: 2 * shape[0] * shape[1]]
        step.activations = {"hidden_states": Array("bfloat16", shape, data)}
        return partial(_at, self._free_at, step)

    def _sample(self, step: Step) -> ModelRunnerOutput:
        computed = dict(zip(step.running.ids, step.running.num_computed_tokens, strict=True))
        computed |= {request.id: request.num_computed_tokens for request in step.new}
        # Clear of the special tokens, which are at one end of a vocabulary or the other.
        drawn = self._random.integers(self._vocabulary // 8, self._vocabulary // 2, len(computed))
        tokens = [
            [token] if computed[id_] + count >= self._prompt_ends[id_] else []
            for (id_, count), token in zip(step.num_tokens.items(), drawn.tolist(), strict=True)
        ]
        for row, (id_, count) in enumerate(step.num_tokens.items() if self._replay else ()):
            if self._replay and tokens[row]:
                drafts = step.drafts.get(id_, [])
                tokens[row] = self._replay.sample(
                    id_, computed[id_] + count - len(drafts) - 1, drafts
                )
        return ModelRunnerOutput(req_ids=list(step.num_tokens), sampled_token_ids=tokens)


def _has_drafter(config: VllmConfig) -> bool:
    return bool(config.speculative_config.method == "draft_model")


def _at(instant: float, message: Step | Result) -> Step | Result:
    time.sleep(max(0.0, instant - time.perf_counter()))
    return message
