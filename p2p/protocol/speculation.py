"""Turns the speculation flags into vLLM's `speculative_config`, and says who must know what."""

import json
from collections.abc import Mapping
from typing import Any

from p2p.errors import P2PError

MAX_DRAFT_TOKENS = 32

_LOOKUP_METHODS = ("ngram", "ngram_gpu", "[ngram]")
_SHORTHANDS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}
_OPTIONS = ("speculative_config", *_SHORTHANDS)
_TABLE = "num_speculative_tokens_per_batch_size"
_DEFAULT_TOKENS = {"ngram": 16, None: 12, "draft_model": 12, "eagle": 4, "eagle3": 4}
_HEAD_TOKENS = 8
# Each changes a step's shape on the last stage, after the others have run it.
_ONE_STAGE_ONLY = ("enable_adaptive_verification", "prefill_context_kv_only")
# The tokens that a device verifies in about the time of one.
_FREE_TOKENS = 96

Speculation = dict[str, Any]


def without_speculation(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _OPTIONS}


def asked_for(
    options: Mapping[str, Any], how: str | None, model: str | None, tokens: int | None, stages: int
) -> Speculation | None:
    """The flags, laid over whatever vLLM's own options say."""
    if how == "off":
        return None
    given = options.get("speculative_config") or {}
    if not isinstance(given, dict):
        raise P2PError('speculative_config must be a JSON object, such as {"method": "mtp"}.')
    config = {key.replace("-", "_"): value for key, value in given.items() if value is not None}
    config |= {key: options[name] for name, key in _SHORTHANDS.items() if options.get(name)}
    for key in ("method", "model", "revision"):
        if not isinstance(config.get(key, ""), str):
            raise P2PError(f"the {key} in speculative_config must be text.")
    if config.get("model") in _LOOKUP_METHODS or config.get("method") in _LOOKUP_METHODS:
        config = {key: value for key, value in config.items() if key != "model"}
        config["method"] = "ngram"
    if how is not None and config.setdefault("method", how) != how:
        raise P2PError(f"--speculate {how} clashes with speculative_config. Give one of them.")
    if model is not None:
        config["model"] = model
    if not config:
        return None
    if is_lookup(config) and "model" in config:
        raise P2PError("n-gram speculation takes no draft model. Give one or the other.")

    if length := tokens or config.get("num_speculative_tokens", _default_tokens(config)):
        if type(length) is not int or not 1 <= length <= MAX_DRAFT_TOKENS:
            raise P2PError(f"num_speculative_tokens must be from 1 to {MAX_DRAFT_TOKENS}.")
        config["num_speculative_tokens"] = length
    for key in _ONE_STAGE_ONLY:
        if stages > 1 and config.get(key):
            raise P2PError(f"{key} in speculative_config works only with one stage. Leave it out.")
    return config


def by_default(
    options: Mapping[str, Any], tokens: int | None, has_head: bool, room: int = 99
) -> list[Speculation]:
    """What to try, best first. A head is run again on its own drafts, and lookups get as many."""
    limits = (options.get(name) for name in ("max_num_batched_tokens", "max_model_len"))
    # vLLM warms up on several drafts of full length.
    room = min([room, *(limit // 8 for limit in limits if type(limit) is int and limit > 0)])
    head, lookup = (tokens or min(most, room) for most in (_HEAD_TOKENS, _DEFAULT_TOKENS["ngram"]))
    tried: list[Speculation] = [{"method": "ngram", "num_speculative_tokens": lookup}]
    if has_head:
        tried[:0] = {"method": "mtp", "num_speculative_tokens": head}, {"method": "mtp"}
    return tried if room else []


def max_logits(max_num_seqs: int) -> int:
    """The rows of a step, drafts included. vLLM sets memory aside for one a request."""
    return max(max_num_seqs, _FREE_TOKENS)


def _default_tokens(config: Speculation) -> int | None:
    """None where the checkpoint says how many tokens its head predicts."""
    return _DEFAULT_TOKENS.get(config.get("method"))


def is_lookup(config: Speculation) -> bool:
    return config.get("method") == "ngram"


def to_match(config: Speculation | None, drafter: str | None) -> dict[str, str]:
    """What each rank must have been given itself, since it names files. `drafter` tells which."""
    if config is None or is_lookup(config):
        return {}
    local = ("model", "revision", "num_speculative_tokens")
    shared = {key: value for key, value in config.items() if key not in local}
    if drafter is not None:
        shared["model"] = drafter
    return {"speculative_config (--draft-model)": json.dumps(shared, sort_keys=True)}


def adopt(own: Speculation | None, draft_tokens: int, by_mtp: bool = False) -> Speculation | None:
    """A follower's config, given the most drafts that rank 0 will send."""
    if not draft_tokens:
        return None
    return (own or {"method": "mtp" if by_mtp else "ngram"}) | {
        "num_speculative_tokens": draft_tokens
    }


def may_be_a_head(config: Speculation | None) -> bool:
    return config is not None and not is_lookup(config)


def handed_out(config: Speculation | None) -> dict[str, int | str] | None:
    """What a pool's leader tells its members."""
    if not may_be_a_head(config):
        return None
    assert config is not None
    sent = {key: value for key, value in config.items() if key not in ("model", _TABLE)}
    taken(sent, None)
    return sent


def taken(sent: Mapping[str, int | str] | None, model: str | None) -> Speculation | None:
    """A member's config. `model` is where it has put the draft model, if there is one."""
    if sent is None:
        return None
    for key, value in sent.items():
        if key not in ("method", "num_speculative_tokens") or "custom" in str(value):
            raise P2PError(
                f"{key[:80]} in speculative_config cannot be used in a pool. Leave it out."
            )
    return dict(sent) | ({"model": model} if model else {})


def lengths(most: int) -> list[int]:
    """The draft lengths that a model drafts at, longest first. Each has CUDA graphs of its own."""
    return sorted({most * eighths // 8 for eighths in (8, 6, 4, 3, 2)} - {0} | {1}, reverse=True)


def with_schedule(config: Speculation) -> Speculation:
    """Add vLLM's table of a draft length for each batch size.

    One stage drafts by it. On a ring it says which shapes get CUDA graphs, and without one vLLM
    would pad a request that starts with one token, with drafts that are no tokens.
    """
    if (most := config.get("num_speculative_tokens")) is None:
        return config
    table, done = [], 0
    for length in lengths(most):
        table.append((done + 1, done := max(done + 1, _FREE_TOKENS // (length + 1)), length))
    return {**config, _TABLE: config.get(_TABLE) or [*table, (done + 1, done + 1, 0)]}
