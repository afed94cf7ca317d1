"""vLLM's scheduler output and runner output, to and from the ring's steps and results."""

import zlib
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from vllm.sampling_params import SamplingParams
from vllm.v1.core.kv_cache_utils import KVCacheBlockCopy
from vllm.v1.core.sched.output import (
    CachedRequestData,
    GrammarOutput,
    NewRequestData,
    SchedulerOutput,
)
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput

from p2p.engine import arrays
from p2p.protocol.messages import (
    Grammar,
    Logprobs,
    NewRequest,
    ProtocolError,
    Result,
    RunningRequests,
    Step,
    Suggestion,
)

MAX_GRAMMAR_BYTES = 1 << 30

# The one field of SamplingParams that msgspec cannot carry by itself is an array of token ids.
sampling_encoder = msgspec.msgpack.Encoder(enc_hook=lambda array: array.tolist())
sampling_decoder = msgspec.msgpack.Decoder(
    SamplingParams, dec_hook=lambda _, rows: np.array(rows, dtype=np.int32)
)
# A stage that does not sample reads only this limit, to skip some work at a request's end.
_UNTOLD = SamplingParams(max_tokens=2**30)


@dataclass
class DraftedOutput(ModelRunnerOutput):
    drafts: list[list[int]] = field(default_factory=list)
    draft_s: float = 0.0
    suggestions: list[Suggestion] = field(default_factory=list)


def to_step(number: int, output: SchedulerOutput, grammar: GrammarOutput | None) -> Step:
    cached = output.scheduled_cached_reqs
    copies = output.kv_cache_block_copies
    return Step(
        number=number,
        new=[
            NewRequest(
                id=request.req_id,
                token_ids=list(request.prefill_token_ids),
                prompt_len=request.prompt_len,
                num_computed_tokens=request.num_computed_tokens,
                replay_start=request.replay_start,
                block_ids=request.block_ids,
                sampling=sampling_encoder.encode(request.sampling_params),
                adapter=request.lora_request and request.lora_request.lora_name,
            )
            for request in output.scheduled_new_reqs
        ],
        running=RunningRequests(
            ids=cached.req_ids,
            block_ids=cached.new_block_ids,
            num_computed_tokens=cached.num_computed_tokens,
            num_output_tokens=cached.num_output_tokens,
        ),
        num_tokens=output.num_scheduled_tokens,
        finished=list(output.finished_req_ids),
        preempted=list(output.preempted_req_ids or ()),
        blocks_to_zero=output.new_block_ids_to_zero,
        block_copies=copies and [(copy.src_block_id, copy.dst_block_id) for copy in copies],
        grammar=grammar and _to_grammar(grammar),
        activations={},
        times=[],
        drafts=output.scheduled_spec_decode_tokens,
        drafts_wanted=output.num_spec_tokens_to_schedule,
        skip_drafts=output.skip_drafts,
        checkpoints=output.mamba_prefill_checkpoints,
        # Our schedulers add these.
        sampled=getattr(output, "sampled", {}),
        anchors=getattr(output, "anchors", {}),
        is_window=hasattr(output, "stream"),
    )


def to_scheduler_output(step: Step) -> SchedulerOutput:
    running = step.running
    return SchedulerOutput(
        scheduled_new_reqs=[
            NewRequestData(
                req_id=request.id,
                prompt_token_ids=request.token_ids[: request.prompt_len],
                prefill_token_ids=request.token_ids,
                num_computed_tokens=request.num_computed_tokens,
                replay_start=request.replay_start,
                block_ids=request.block_ids,
                sampling_params=_to_sampling(request.sampling),
                mm_features=[],
                pooling_params=None,
                lora_request=None,
            )
            for request in step.new
        ],
        scheduled_cached_reqs=CachedRequestData(
            req_ids=running.ids,
            new_token_ids=[],
            new_block_ids=running.block_ids,
            num_computed_tokens=running.num_computed_tokens,
            num_output_tokens=running.num_output_tokens,
        ),
        num_scheduled_tokens=step.num_tokens,
        total_num_scheduled_tokens=sum(step.num_tokens.values()),
        finished_req_ids=set(step.finished),
        preempted_req_ids=set(step.preempted),
        new_block_ids_to_zero=step.blocks_to_zero,
        kv_cache_block_copies=[KVCacheBlockCopy(*pair) for pair in step.block_copies or ()],
        has_structured_output_requests=step.grammar is not None,
        scheduled_spec_decode_tokens=step.drafts,
        num_spec_tokens_to_schedule=step.drafts_wanted,
        skip_drafts=step.skip_drafts,
        mamba_prefill_checkpoints=step.checkpoints,
        scheduled_encoder_inputs={},
        free_encoder_mm_hashes=[],
    )


def _to_sampling(data: bytes | None) -> SamplingParams:
    if data is None:
        return _UNTOLD
    try:
        return sampling_decoder.decode(data)
    except Exception as error:  # vLLM checks the values as it builds them, in many ways
        raise ProtocolError(f"a peer sent sampling values that are not allowed: {error}") from None


def _to_grammar(output: GrammarOutput) -> Grammar:
    # A mask has a bit for every token of the vocabulary, and most of its words are alike.
    mask = np.ascontiguousarray(output.grammar_bitmask, dtype=np.int32)
    rows, words = mask.shape
    return Grammar(output.structured_output_request_ids, (rows, words), zlib.compress(mask.data, 1))


def to_grammar_output(grammar: Grammar) -> GrammarOutput:
    size = 4 * grammar.shape[0] * grammar.shape[1]
    if not 0 < size <= MAX_GRAMMAR_BYTES:
        raise ProtocolError(f"a peer sent a grammar mask of {size} bytes.")
    try:
        data = bytearray(zlib.decompressobj().decompress(grammar.deflated_mask, size))
    except zlib.error:
        data = bytearray()
    if len(data) != size:
        raise ProtocolError("a peer sent a garbled grammar mask.")
    return GrammarOutput(grammar.request_ids, np.frombuffer(data, np.int32).reshape(grammar.shape))


def to_result(step: Step, output: ModelRunnerOutput) -> Result:
    return Result(
        number=step.number,
        request_ids=output.req_ids,
        tokens=output.sampled_token_ids,
        logprobs=output.logprobs and _to_logprobs(output.logprobs),
        prompt_logprobs={
            id_: _to_logprobs(values)
            for id_, values in output.prompt_logprobs_dict.items()
            if values is not None
        },
        prompt_token_logprobs={
            id_: arrays.from_tensor(values)
            for id_, values in output.prompt_token_id_logprobs_dict.items()
        },
        times=step.times,
    )


def to_runner_output(result: Result) -> DraftedOutput:
    logprobs = None
    if result.logprobs is not None:
        columns = (tensor.numpy() for tensor in _columns(result.logprobs))
        logprobs = LogprobsLists(*columns, result.logprobs.row_starts)
    return DraftedOutput(
        drafts=result.drafts,
        draft_s=result.draft_s,
        suggestions=result.suggestions,
        req_ids=result.request_ids,
        sampled_token_ids=result.tokens,
        logprobs=logprobs,
        prompt_logprobs_dict={
            id_: LogprobsTensors(*_columns(values), values.row_starts)
            for id_, values in result.prompt_logprobs.items()
        },
        prompt_token_id_logprobs_dict={
            id_: arrays.to_tensor(values) for id_, values in result.prompt_token_logprobs.items()
        },
    )


def _to_logprobs(logprobs: LogprobsLists | LogprobsTensors) -> Logprobs:
    token_ids, values, ranks = map(arrays.from_tensor, logprobs[:3])
    return Logprobs(token_ids, values, ranks, logprobs.cu_num_generated_tokens)


def _columns(logprobs: Logprobs) -> list[Any]:
    return [arrays.to_tensor(a) for a in (logprobs.token_ids, logprobs.values, logprobs.ranks)]
