"""Which of a pipeline's or a server's options decide its answers: all that are not listed here."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from p2p.data.results.origin import digest

# They decide where and how fast answers are computed. Each may move a rounding, as a batch's
# shape does. Ours and vLLM's come first, and then SGLang's and llama.cpp's.
_HARMLESS_SWITCHES = """
    enforce-eager enable-prefix-caching enable-chunked-prefill async-scheduling
    enable-extensible-kv-cache enable-expert-parallel disable-custom-all-reduce
    disable-hybrid-kv-cache-manager disable-log-stats disable-log-requests enable-log-requests
    enable-log-outputs disable-uvicorn-access-log disable-fastapi-docs use-tqdm-on-load
    enable-request-id-headers allow-credentials numa-bind headless chat invite share-text

    disable-cuda-graph disable-radix-cache disable-overlap-schedule enable-torch-compile
    enable-metrics enable-dp-attention enable-p2p-check enable-mixed-chunk skip-server-warmup
"""
_HARMLESS_VALUES = """
    rank world-size local-rank stages layers steps-in-flight iroh-peer-id iroh-seed iroh-port
    iroh-relay relay-proxy relay-ca relay-address key-file rendezvous roster keys first-rank
    interface join-timeout rejoin-timeout silence-timeout step-timeout load-timeout drain-timeout
    shutdown-timeout host port url-file max-queued api-key hf-token download-dir log-level
    invite-file audit-rate memory cache-size name advertise pool
    speculate draft-model draft-tokens speculative-config spec-method spec-model spec-tokens
    max-model-len max-num-seqs max-num-batched-tokens max-num-active-seqs max-num-queued-reqs
    max-num-queued-tokens max-num-scheduled-tokens long-prefill-token-threshold scheduling-policy
    gpu-memory-utilization device-memory-utilization kv-cache-memory-bytes num-gpu-blocks-override
    block-size cpu-offload-gb swap-space kv-offloading-size max-logprobs stream-interval
    tensor-parallel-size pipeline-parallel-size data-parallel-size data-parallel-size-local
    data-parallel-address data-parallel-rpc-port data-parallel-start-rank device-ids nnodes
    node-rank master-addr master-port distributed-executor-backend distributed-timeout-seconds
    api-server-count max-parallel-loading-workers safetensors-load-strategy
    compilation-config cudagraph-capture-sizes max-cudagraph-capture-size optimization-level
    performance-mode attention-backend served-model-name allowed-origins allowed-hosts
    allowed-methods allowed-headers root-path ssl-certfile ssl-keyfile ssl-ca-certs
    uvicorn-log-level max-log-len sse-keep-alive-interval otlp-traces-endpoint

    context-length mem-fraction-static max-running-requests max-total-tokens max-prefill-tokens
    chunked-prefill-size cuda-graph-max-bs schedule-policy schedule-conservativeness tp-size
    pp-size dp-size ep-size dist-init-addr nccl-port base-gpu-id watchdog-timeout dist-timeout
    log-level-http decode-log-interval ctx-size parallel threads n-gpu-layers
"""
_SWITCHES = frozenset(_HARMLESS_SWITCHES.split())
HARMLESS = _SWITCHES | frozenset(_HARMLESS_VALUES.split())

_SYNONYMS = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "cc": "compilation-config",
    "q": "quantization",
    "model-path": "model",
}
_DEFAULTS = {"dtype": "auto", "kv-cache-dtype": "auto", "activations": "exact"}
_DTYPES = {"half": "float16", "float": "float32"}
_FLAG = re.compile(r"--?([A-Za-z][\w.-]*)(?:=(.*))?", re.DOTALL)
_SHELL = re.compile(r"[;&|<>()]+")
# Anything longer, or under such a name, may be a secret, and is kept as a digest.
_PLAIN, _SECRET = re.compile(r"[\w.+-]{1,15}"), re.compile(r"key|secret|pass|token(?!s|izer)")


def parse(words: Iterable[str]) -> tuple[dict[str, Any], list[str]]:
    """A command line's options by name, and its other words. No parser of any server is asked."""
    found: dict[str, list[Any]] = {}
    others: list[str] = []
    takes, room = others, 0
    for word in words:
        if flag := _FLAG.fullmatch(word):
            name = _spelling(flag[1])
            takes = found.setdefault(name, [])
            takes += [] if flag[2] is None else [flag[2]]
            if flag[2] is not None or name.removeprefix("no-") in _SWITCHES:
                room = 0
            else:  # A harmless option must not hide a word after its value.
                room = 1 if name in HARMLESS else -1
        elif room and not _SHELL.fullmatch(word):
            takes.append(word)
            room -= 1
        else:
            others.append(word)
            room = 0
    for name, equals, value in (each.partition("=") for each in found.pop("engine-arg", [])):
        found[_spelling(name)] = [value] if equals else []
    options: dict[str, Any] = {}
    for name, texts in found.items():
        values = [_value(text) for text in texts]
        if not values:
            options[name.removeprefix("no-")] = not name.startswith("no-")
        else:
            options[name] = values if values[1:] else values[0]
    return options, others


def spelt(options: Mapping[str, Any]) -> dict[str, Any]:
    """As `parse` would give them."""
    return {_spelling(name): value for name, value in options.items()}


def deciding(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not known to be harmless, and do not just restate a default."""
    return {
        name: _DTYPES.get(str(value), value) if name == "dtype" else value
        for name, value in options.items()
        if name.partition(".")[0] not in HARMLESS and value not in (None, _DEFAULTS.get(name))
    }


def recorded(options: Mapping[str, Any]) -> dict[str, str]:
    """As an origin's settings."""
    return {f"--{name}": _text(name, _plain(value)) for name, value in options.items()}


def _spelling(name: str) -> str:
    name, dot, field = name.strip().lstrip("-").replace("_", "-").partition(".")
    return _SYNONYMS.get(name, name) + dot + field


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _text(name: str, value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return text if _PLAIN.fullmatch(text) and not _SECRET.search(name) else digest(value)
