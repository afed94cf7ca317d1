"""The variables that vLLM reads. Set them before it is imported; this module does not import it."""

import contextlib
import gc
import importlib
import logging
import os
import tempfile
import warnings
from functools import partial
from pathlib import Path

from p2p import cpu, telemetry
from p2p.machine import devices, nvml, toolchain

_DEFAULTS = {
    "VLLM_RAISE_ON_LOGIT_NANS": "1",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    # A stage's torch.distributed world never leaves its machine.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # This process has threads by the time that vLLM starts any worker.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}

_MAX_SOCKET_FOLDER_BYTES = 70  # a Unix socket's path has 107, and vLLM's names take 37

# Warnings that every run would print and no user can act on: the logger, and the text.
_NOISE = [
    ("vllm.config.scheduler", "Using custom scheduler class"),
    # For every drafter on a CPU.
    ("vllm.config.vllm", "Inductor compilation was disabled"),
    ("vllm.config.vllm", "based on the speculative decoding settings. This may lead"),
    ("torch.utils.cpp_extension", "No CUDA runtime is found"),
    ("vllm.lora.worker_manager", "Loading LoRA from tensors is a private"),
    ("vllm.v1.engine.input_processor", "different tokenizers for different LoRAs"),
    # Whenever a second config is tried.
    ("vllm.model_executor.model_loader", "is already registered"),
    # Once for each tensor, whenever --dtype is not the checkpoint's.
    ("vllm.model_executor.models.utils", "Attempted to load weight %s with dtype"),
    # The engine's whole state, after a failure that has its own message.
    ("vllm.logging_utils.dump_input", ""),
]


def prepare(rank: int, split: tuple[int, ...], log_level: str | None) -> None:
    telemetry.turn_off()
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    os.environ.setdefault("VLLM_RPC_BASE_PATH", _socket_folder())
    if log_level is None:
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    else:
        os.environ["VLLM_LOGGING_LEVEL"] = log_level.upper()
    if len(split) > 1:
        os.environ["VLLM_PP_LAYER_PARTITION"] = ",".join(map(str, split))
        os.environ["VLLM_CACHE_ROOT"] = str(_stage_cache(rank, len(split)))
    cpu.prepare_environment()
    nvml.pin_by_uuid()
    prepare_worker()


def preload() -> None:
    """Import what workers need, before they are forked. On a GPU each imports for itself, since an
    import may start the driver, which no fork could then use."""
    if devices.runs_on_cpu():
        # The last takes a second, and both the scheduler and many models would import it later.
        for module in ("p2p.engine.stage.loop", "p2p.cpu.worker", "vllm.renderers.hf"):
            importlib.import_module(module)


def is_debug() -> bool:
    return os.environ.get("VLLM_LOGGING_LEVEL", "").upper() == "DEBUG"


def prepare_worker() -> None:
    """The part that a worker's process does not inherit from its stage's."""
    if not is_debug():
        for name, text in _NOISE:
            logging.getLogger(name).addFilter(partial(_lacks, text))
        warnings.filterwarnings("ignore", "`torch.distributed.all_gather_into_tensor` is deprec")
    # Full collections take seconds of vLLM's import and find next to nothing.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)


def _lacks(text: str, record: logging.LogRecord) -> bool:
    return text not in str(record.msg)


def _socket_folder() -> str:
    """Some clusters set a TMPDIR that is too long for a socket."""
    for folder in (tempfile.gettempdir(), "/tmp"):
        if len(os.fsencode(folder)) <= _MAX_SOCKET_FOLDER_BYTES and os.access(folder, os.W_OK):
            return folder
    return "/dev/shm"


def _stage_cache(rank: int, stages: int) -> Path:
    """A cache of the stage's own, so that it can never load another stage's compiled graphs."""
    root = toolchain.cache_root()
    own = root / "p2p" / f"stage_{rank}_of_{stages}"
    # What vLLM learnt about an architecture is the same for all, and takes seconds to learn.
    with contextlib.suppress(OSError):
        own.mkdir(parents=True, exist_ok=True)
        (root / "modelinfos").mkdir(exist_ok=True)
        (own / "modelinfos").symlink_to("../../modelinfos")
    return own
