"""Turns what vLLM raises into an error that names the stage and what to change."""

import logging
import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

import pydantic

from p2p.errors import FatalError, P2PError

log = logging.getLogger(__name__)

ONE_STAGE_ONLY = "vLLM runs this architecture on one stage only."

_MAX_DETAIL_CHARS = 1000
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can(no|')t allocate|unable to allocate|free memory on device"
    r"|available memory|available KV cache memory",
    re.IGNORECASE,
)
_USE_LESS = (
    "On rank 0, lower --max-model-len, --max-num-seqs or --max-num-batched-tokens; or give that "
    "stage fewer layers (--layers). On a GPU that other programs use, lower its "
    "--gpu-memory-utilization."
)


def out_of_memory(rank: int, detail: str) -> P2PError:
    return P2PError(f"rank {rank} ran out of memory. {_USE_LESS} vLLM said: {detail}")


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)) is not None


def describe(error: Exception) -> str:
    if isinstance(error, pydantic.ValidationError):
        return "; ".join(
            ": ".join([*map(str, item["loc"][:1]), item["msg"].removeprefix("Value error, ")])
            for item in error.errors()
        )
    return str(error).strip() or type(error).__name__


def explain(rank: int, doing: str, error: Exception) -> P2PError:
    if isinstance(error, P2PError):
        return error
    log.debug("while %s:", doing, exc_info=error)
    detail = textwrap.shorten(describe(error), _MAX_DETAIL_CHARS)
    if is_out_of_memory(error):
        return out_of_memory(rank, detail)
    if isinstance(error, FloatingPointError) or "NaNs detected in logits" in detail:
        return FatalError(
            f"rank {rank} produced NaN or infinity. Its weights may be damaged, or float16 may "
            "be too narrow for this model: try --dtype bfloat16 on rank 0."
        )
    if re.search(r"No \w*MoE layers? found", detail):
        return P2PError(
            f"rank {rank} has no layer with experts, and vLLM needs one on every stage of this "
            "model. Cut it so that this stage has more layers (--layers)."
        )
    if re.search(r"Failed to get checksums\.txt|Could not find nvcc", detail):
        return P2PError(
            f"rank {rank} needs kernels of FlashInfer's that it can neither download nor build. "
            "Run `vllm download-kernels` in its environment, from a machine with the internet."
        )
    if "Pipeline parallelism is not supported" in detail:
        return P2PError(ONE_STAGE_ONLY)
    if "trust_remote_code=True" in detail:
        return P2PError(
            f"this model runs code of its own. If you trust it, start rank {rank} and every "
            "other rank with --trust-remote-code."
        )
    return P2PError(
        f"rank {rank} failed while {doing}: {type(error).__name__}: {detail} "
        "(--log-level debug shows where)."
    )


@contextmanager
def explained(rank: int, doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise explain(rank, doing, error) from None
