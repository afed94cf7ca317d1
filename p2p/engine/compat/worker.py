"""What a stage needs of the private parts of vLLM's worker and platform."""

from typing import Any

from vllm.config import VllmConfig
from vllm.platforms import current_platform


def use_transport(worker: Any, transport: Any) -> None:
    worker._pp_transport = transport


def has_attention(config: VllmConfig) -> bool:
    return bool(current_platform._find_non_ssm_backends(config))
