"""Builds vLLM's configuration for one stage."""

import dataclasses
import difflib
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.usage.usage_lib import UsageContext

from p2p.engine import failures, loader, lone_workers
from p2p.engine.compat import patches
from p2p.engine.leader.executor import RingExecutor
from p2p.engine.leader.scheduler import RingScheduler
from p2p.engine.speculation.overlap import OverlappingScheduler
from p2p.errors import P2PError
from p2p.node.draft_model import lend_embeddings
from p2p.node.holding import Seat, adapters_of, weights_of
from p2p.protocol import speculation as drafting
from p2p.protocol.messages import Assignment, Setup
from p2p.protocol.options import LIMITS, adopt
from p2p.protocol.speculation import MAX_DRAFT_TOKENS, Speculation, is_lookup, with_schedule
from p2p.shards import adapters, pooling
from p2p.shards.locate import StageWeights

# What stages that share a GPU take of it between them, unless the user says.
_SHARED_GPU_UTILIZATION = 0.85
# vLLM says that it can split these, and then cannot build a stage.
_FAIL_WHEN_SPLIT = ("PaliGemmaForConditionalGeneration",)


def adopted_config(seat: Seat, assignment: Assignment, setup: Setup) -> VllmConfig:
    """A worker's: its node's options, under those that the leader decides for all."""
    for name in LIMITS:
        os.environ.pop(name, None)
        if name in setup.limits:
            os.environ[name] = str(setup.limits[name])
    options = adopt(seat.settings.engine_options, setup.options)
    speculation = drafting.adopt(assignment.speculation, setup.draft_tokens, setup.drafts_by_mtp)
    return stage_config(seat, assignment, options, speculation)


def scheduler_config(seat: Seat, assignment: Assignment) -> VllmConfig:
    settings, given = seat.settings, adapters_of(seat.settings)
    config = _speculating(seat, assignment, adapters.engine_options(given, settings.engine_options))
    model = config.model_config
    for adapter in given:
        adapter.check_fit(model.get_total_num_hidden_layers(), model.get_hidden_size())
    return config


def _speculating(seat: Seat, assignment: Assignment, options: dict[str, Any]) -> VllmConfig:
    """Unless told otherwise a ring speculates, if that is exact and costs it little memory."""
    settings = seat.settings
    configure = partial(stage_config, seat, assignment, options)
    on_ring = len(assignment.split) > 1
    if on_ring and assignment.speculation is None and settings.speculate is None:
        room = MAX_DRAFT_TOKENS
        if options.get("enable_lora"):  # vLLM then wants room for every request's longest draft.
            limits = configure(None).scheduler_config
            room = limits.max_num_batched_tokens // limits.max_num_seqs - 1
        has_head = assignment.has_draft_head
        for speculation in drafting.by_default(options, settings.draft_tokens, has_head, room):
            with suppress(ValueError, NotImplementedError):  # vLLM's way to refuse a combination
                if _speculates_freely(config := configure(speculation)):
                    return config
                break
    return configure(assignment.speculation)


def _speculates_freely(config: VllmConfig) -> bool:
    """A recurrent layer keeps a state for each draft, and a processor may not expect drafts."""
    model = config.model_config
    is_recurrent = model.is_hybrid or model.is_attention_free or model.has_inner_state
    return not (is_recurrent or model.logits_processors or model.enable_trace_replay)


def stage_config(
    seat: Seat,
    assignment: Assignment,
    given: Mapping[str, Any],
    speculation: Speculation | None,
) -> VllmConfig:
    options = drafting.without_speculation(given)
    if speculation is not None:
        options["speculative_config"] = speculation
    if (sharing := seat.share.stages_on_gpu) > 1:
        whole = options.get("gpu_memory_utilization", _SHARED_GPU_UTILIZATION)
        # An extensible cache would grow into whatever is free, which is the other stages' share.
        options |= {"gpu_memory_utilization": whole / sharing, "enable_extensible_kv_cache": False}
    weights, split = weights_of(assignment), assignment.split
    config = build_config(weights, len(split), options, assignment.hold is not None)
    if 0 < seat.settings.rank == len(split) - 1 and _needs_embeddings(config):
        lend_embeddings(seat.settings, weights, split)
    return config


def build_config(
    weights: StageWeights, stages: int, options: Mapping[str, Any], in_pool: bool = False
) -> VllmConfig:
    on_ring = stages > 1 or in_pool
    known = [field.name for field in dataclasses.fields(EngineArgs)]
    for name in options.keys() - known:
        hint = "".join(f" Did you mean {m}?" for m in difflib.get_close_matches(name, known, 1))
        raise P2PError(f"vLLM has no engine option {name}.{hint}")

    # Requests are text, so no stage needs to build a vision or audio tower.
    arguments: dict[str, Any] = {"language_model_only": True, **options}
    arguments |= _sections(options)
    if speculation := options.get("speculative_config"):
        arguments["speculative_config"] = _speculative_config(speculation, on_ring)
    if on_ring:
        patches.allow_many_steps_in_flight()
        arguments |= {
            "pipeline_parallel_size": stages,
            "distributed_executor_backend": RingExecutor,
            "scheduler_cls": OverlappingScheduler if speculation else RingScheduler,
            "async_scheduling": False,
            "pp_microbatch_min_tokens": 0,
        }
    else:
        arguments |= lone_workers.engine_options(weights, options)
    if on_ring or not loader.is_plain_folder(weights):
        arguments["load_format"] = loader.register(weights)
    args = EngineArgs(model=str(weights.folder), **arguments)
    config = args.create_engine_config(UsageContext.LLM_CLASS)
    if on_ring and config.model_config.runner_type != "generate":
        raise P2PError(pooling.ONE_STAGE_ONLY)
    if on_ring and config.model_config.architecture in _FAIL_WHEN_SPLIT:
        raise P2PError(failures.ONE_STAGE_ONLY)
    if speculation and "num_speculative_tokens" not in speculation:
        # Only now has vLLM read from the checkpoint what the table of draft lengths needs.
        stated = speculation | {"num_speculative_tokens": _checkpoints_draft_tokens(config)}
        return build_config(weights, stages, {**options, "speculative_config": stated}, in_pool)
    return config


def _checkpoints_draft_tokens(config: VllmConfig) -> int:
    drafter = config.speculative_config.draft_model_config
    predicted = drafter and getattr(drafter.hf_config, "n_predict", None)
    return int(min(predicted or config.num_speculative_tokens, MAX_DRAFT_TOKENS))


def _sections(options: Mapping[str, Any]) -> dict[str, Any]:
    """vLLM's objects for options that came as JSON. It makes only some of them itself."""
    return {
        field.name: field.type(**value)
        for field in dataclasses.fields(EngineArgs)
        if isinstance(value := options.get(field.name), dict)
        and isinstance(field.type, type)
        and dataclasses.is_dataclass(field.type)
    }


def _speculative_config(speculation: Speculation, on_ring: bool) -> Speculation:
    config = with_schedule(speculation)
    if config.get("method", "").endswith("mtp"):
        # vLLM uses the number before it looks for it in the checkpoint.
        config = {"num_speculative_tokens": 1, **config}
    if is_lookup(config) and "prompt_lookup_min" not in config:
        # A ring learns what a match of each length is worth. One stage takes any that it finds.
        shortest = min(1 if on_ring else 3, config.get("prompt_lookup_max", 5))
        config = {"prompt_lookup_min": shortest, "prompt_lookup_max": 5, **config}
    if "model" in config:
        # The stage's loader would give it the target's tensors.
        config = {"draft_load_config": {"use_tqdm_on_load": False}, **config}
    return dict(config)


def _needs_embeddings(config: VllmConfig) -> bool:
    """Whether the last stage's draft head may read the token embeddings."""
    speculation = config.speculative_config
    if not (speculation and speculation.uses_target_hidden_states):
        return False
    return not getattr(get_model_cls(speculation.draft_model_config), "has_own_embed_tokens", False)
