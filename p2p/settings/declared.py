"""Each setting, once: its type, default, help and variable."""

import json
import math
import os
import re
import socket
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    SecretStr,
)

from p2p.configs.values import ENGINE_ARGUMENTS, switch
from p2p.protocol.speculation import MAX_DRAFT_TOKENS
from p2p.transport.options import MAX_WORLD_SIZE, LinkOptions, is_address
from p2p.transport.roster_file import read_roster

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_ADAPTERS = 64
HEALTHY_SILENCE_S, SILENCE_S = 2, 10
MAX_SILENCE_S = 30  # QUIC gives a connection up by then, and that cannot be set


def _if_text(change: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: change(value) if isinstance(value, str) else value)


Positive = Annotated[int, Field(ge=1)]
Size = Annotated[int, Field(ge=1, le=MAX_WORLD_SIZE)]
Arguments = Annotated[dict[str, JsonValue], ENGINE_ARGUMENTS]
Texts = Annotated[list[str], _if_text(lambda text: [text])]
Counts = Annotated[tuple[Positive, ...], _if_text(lambda text: text.split(","))]
HomePath = Annotated[Path, _if_text(os.path.expanduser)]
Dtype = Literal["auto", "bfloat16", "float16", "float32", "half", "float"]
LogLevel = Annotated[Literal["debug", "info", "warning", "error"], _if_text(str.lower)]
_OFF_FOR_FALSE = BeforeValidator(lambda value: "off" if switch(value) is False else value)
Relay = Annotated[str, _OFF_FOR_FALSE]
Proxy = Annotated[SecretStr, _OFF_FOR_FALSE]
Length = Annotated[int, Field(ge=-1), _if_text(lambda text: -1 if text == "auto" else text)]
Gibibytes = Annotated[
    float, Field(ge=0, le=2**20), _if_text(lambda text: re.sub(r"(?i)\s*G(i?B)?$", "", text))
]
Name = Annotated[str, Field(pattern=r"^\w[\w.-]{0,63}$")]


def _address(text: str) -> str:
    if not is_address(text):
        raise ValueError("give HOST:PORT, such as home.example.org:4000")
    return text


Address = Annotated[str, AfterValidator(_address)]


def _adapter(text: str) -> str:
    """vLLM also takes a JSON object."""
    if text.lstrip().startswith("{"):
        stated = json.loads(text)
        text = f"{stated.get('name', '')}={stated.get('path', '')}"
    if not all(text.partition("=")):
        raise ValueError("give NAME=PATH")
    return text


def _distinct(adapters: list[str]) -> list[str]:
    if len({each.partition("=")[0] for each in adapters}) < len(adapters):
        raise ValueError("give each adapter a name of its own")
    return adapters


Adapters = Annotated[
    list[Annotated[str, AfterValidator(_adapter)]],
    Field(max_length=MAX_ADAPTERS),
    _if_text(lambda text: [text]),
    AfterValidator(_distinct),
]


class Group:
    """Settings that are shown together. Calling it declares one."""

    def __init__(self, title: str, about: str | None = None) -> None:
        self.title, self.about = title, about

    def __call__(
        self, value: str | None, meaning: str, default: Any = None, env: str = "", **limits: Any
    ) -> Any:
        """`value` stands for the flag's in its help. A switch has "", and None means no flag."""
        field = Field(default, description=meaning, **limits)
        field.metadata.append(Shown(self, value, env))
        return field

    @property
    def names(self) -> list[str]:
        return [name for name in Settings.model_fields if shown(name).group is self]


class Shown:
    def __init__(self, group: Group, value: str | None, variable: str) -> None:
        self.group, self.value, self.variable = group, value, variable


MODEL = Group("model")
ENGINE = Group("engine", "vLLM's options. The first four are rank 0's to decide for all.")
PIPELINE = Group("pipeline")
POOL = Group("pool", "Machines join with `p2p join`, and the leader places the layers.")
RECOVERY = Group("recovery")
SPECULATION = Group("speculation", "Check several draft tokens in a trip. The output is unchanged.")
SERVER = Group("server", "Any other flag is read as `vllm serve` reads it.")
PROMPTS = Group("prompts")
SAMPLING = Group("sampling", "A row's own value comes first, then these, then the model's config.")
GROUPS = MODEL, ENGINE, POOL, PIPELINE, RECOVERY, SPECULATION, SERVER, PROMPTS, SAMPLING


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str = MODEL(
        "MODEL", "a whole model or shards, in a folder or on the Hub", DEFAULT_MODEL, min_length=1
    )
    revision: str | None = MODEL("REV", "a branch, tag or commit on the Hub")
    layers: Counts | None = MODEL("A,B,...", "each stage's layer count, for a whole model")
    lora_modules: Adapters | None = MODEL("NAME=PATH...", "LoRA adapters, which rank 0 hands out")
    download_dir: HomePath | None = MODEL("DIR", "where models are cached", env="CACHE_DIR")
    log_level: LogLevel | None = MODEL("LEVEL", "debug, info, warning or error, for vLLM too")

    dtype: Dtype | None = ENGINE("TYPE", "auto, bfloat16, float16 or float32")
    max_model_len: Length | None = ENGINE("N", "longest prompt plus answer, or auto for what fits")
    max_num_seqs: Positive | None = ENGINE("N", "most requests running at once")
    max_num_batched_tokens: Positive | None = ENGINE("N", "most tokens in a step")
    gpu_memory_utilization: float | None = ENGINE("SHARE", "of the GPU's memory", gt=0, le=1)
    trust_remote_code: bool | None = ENGINE("", "run the model's own code")
    enforce_eager: bool | None = ENGINE("", "no compiling, no CUDA graphs")
    enable_lora: bool | None = ENGINE("", "as in vLLM; --lora-modules implies it")
    tensor_parallel_size: Positive | None = ENGINE("N", "this stage's GPUs, or auto for all")
    engine_args: Arguments = ENGINE(None, "any other of vLLM's engine arguments", {})

    invite: bool = POOL("", "lead a pool, and print its invitation", False)
    invite_file: HomePath | None = POOL("FILE", "the invitation, which the leader writes there")
    share_text: bool = POOL(
        "", "let members hold the first or last layers, and so read text", False
    )
    audit_rate: float = POOL(
        "X", "the share of requests on which members are checked", 0.01, ge=0, le=1
    )
    memory: Gibibytes | None = POOL("GIB", "for weights and KV cache; by default what is free")
    cache_size: Gibibytes | None = POOL("GIB", "for fetched weights; by default half the free disk")
    name: Name | None = POOL("NAME", "of this machine; by default its host name")
    advertise: Address | None = POOL("HOST:PORT", "a UDP port that a router forwards here")
    pool: str = POOL("NAME", "which of the pools that this user leads", "default")

    stages: Size | None = PIPELINE("N", "run a whole pipeline of N stages on this machine")
    rank: int = PIPELINE("N", "this stage", 0, env="RANK", ge=0)
    world_size: Size = PIPELINE("N", "the number of stages", 1, env="WORLD_SIZE")
    local_rank: int | None = PIPELINE("N", "which of the visible GPUs", env="LOCAL_RANK", ge=0)
    iroh_peer_id: str | None = PIPELINE("PEER", "the next stage's ticket or id", env="IROH_PEER_ID")
    iroh_seed: int | None = PIPELINE("N", "derive a key that is no secret", env="IROH_SEED")
    iroh_port: int = PIPELINE("PORT", "the UDP port to bind; 0 is any", 0, env="IROH_PORT")
    iroh_relay: Relay | None = PIPELINE("RELAY", "default, off or a URL", env="IROH_RELAY")
    relay_proxy: Proxy | None = PIPELINE(None, "an HTTP proxy on the way to your relay, or off")
    relay_ca: HomePath | None = PIPELINE("FILE", "a private CA that signed the relay")
    relay_address: str | None = PIPELINE("HOST:PORT", "a port that is forwarded to the relay")
    key_file: HomePath | None = PIPELINE("FILE", "where the key is kept")
    rendezvous: HomePath | None = PIPELINE("DIR", "a folder that all stages see")
    roster: HomePath | None = PIPELINE("FILE", "every stage's id, from `p2p roster init`")
    keys: HomePath | None = PIPELINE("DIR", "this site's keys, if not keys/ beside the roster")
    first_rank: int = PIPELINE("N", "where this site starts on the roster; RANK is added", 0, ge=0)
    interface: str | None = PIPELINE("NAME", "link through this network interface alone")
    join_timeout: float = PIPELINE("SECONDS", "how long to wait for the others", 7200, gt=0)
    steps_in_flight: Positive | None = PIPELINE("N", "1 is lockstep; by default as the ring needs")
    activations: Literal["exact", "int8"] = PIPELINE("KIND", "int8 halves the bytes", "exact")

    rejoin_timeout: float = RECOVERY("SECONDS", "for a lost stage; 0 ends the run", 1800, ge=0)
    silence_timeout: float | None = RECOVERY(
        "SECONDS",
        f"until a silent link is lost; by default {HEALTHY_SILENCE_S} to {SILENCE_S}",
        ge=1,
        le=MAX_SILENCE_S,
    )
    step_timeout: float = RECOVERY("SECONDS", "after which a step counts as frozen", 300, gt=0)
    load_timeout: float = RECOVERY("SECONDS", "the same for loading or compiling", 3600, gt=0)
    drain_timeout: float = RECOVERY("SECONDS", "for running requests, after Ctrl-C", 30, ge=0)

    speculate: Literal["ngram", "off"] | None = SPECULATION(
        "HOW", "ngram, or off; a ring speculates unless told"
    )
    draft_model: str | None = SPECULATION("MODEL", "a small model that drafts", min_length=1)
    draft_tokens: int | None = SPECULATION("N", "the most in a trip", ge=1, le=MAX_DRAFT_TOKENS)

    host: str = SERVER("HOST", "the address to listen on", "127.0.0.1", min_length=1)
    port: int = SERVER("PORT", "0 is any that is free", 8000, ge=0, le=65535)
    url_file: HomePath | None = SERVER("FILE", "write the server's address there")
    parsers: Annotated[Literal["auto", "off"], _OFF_FOR_FALSE] = SERVER(
        "HOW", "for tool calls and thinking: auto or off", "auto"
    )
    max_queued: int = SERVER("N", "waiting requests, beyond which 503", 1024, ge=0)

    chat: bool = PROMPTS("", "apply the chat template to each prompt", False)

    n: int | None = SAMPLING("N", "completions for each prompt")
    temperature: float | None = SAMPLING("X", "0 is greedy")
    top_p: float | None = SAMPLING("X", "sample among the likeliest tokens that add up to this")
    top_k: int | None = SAMPLING("N", "sample among so many of the likeliest tokens")
    min_p: float | None = SAMPLING("X", "leave out tokens below this share of the likeliest")
    max_tokens: int | None = SAMPLING("N", "by default, until it ends or the context is full")
    min_tokens: int | None = SAMPLING("N", "before an answer may end")
    seed: int | None = SAMPLING("N", "for repeatable samples")
    stop: Texts | None = SAMPLING("TEXT...", "end an answer at any of these")
    logprobs: int | None = SAMPLING("N", "report each token's logprob and the N likeliest")
    presence_penalty: float | None = SAMPLING("X", "for a token that the answer has")
    frequency_penalty: float | None = SAMPLING("X", "for each time that it has it")
    repetition_penalty: float | None = SAMPLING("X", "for a token that the prompt or answer has")

    @property
    def stage_count(self) -> int:
        return self.stages or self.world_size

    @property
    def link_options(self) -> LinkOptions:
        # Where a loss would end the run, a false one costs more than a late one.
        is_adaptive = self.silence_timeout is None and self.rejoin_timeout > 0
        return LinkOptions(
            rank=self.rank,
            world_size=self.world_size,
            peers=self.iroh_peer_id,
            seed=self.iroh_seed,
            key_file=self.key_file,
            port=self.iroh_port,
            relay=self.iroh_relay,
            relay_proxy=self.relay_proxy.get_secret_value() if self.relay_proxy else None,
            relay_ca=self.relay_ca,
            relay_address=self.relay_address,
            rendezvous=self.rendezvous,
            roster=read_roster(self.roster).stages if self.roster else (),
            interface=self.interface,
            join_timeout_s=self.join_timeout,
            silence_timeout_s=self.silence_timeout or SILENCE_S,
            healthy_silence_s=HEALTHY_SILENCE_S if is_adaptive else None,
            rejoin_timeout_s=self.rejoin_timeout,
        )

    @property
    def leads_a_pool(self) -> bool:
        return self.invite or self.invite_file is not None

    @property
    def audited_share(self) -> float:
        """A member that samples can give any answer, whatever its layers computed."""
        return self.audit_rate if self.leads_a_pool and not self.share_text else 0.0

    @property
    def machine_name(self) -> str:
        return self.name or socket.gethostname().partition(".")[0][:64]

    @property
    def cache_bytes(self) -> float | None:
        return None if self.cache_size is None else self.cache_size * 2**30

    @property
    def patience_s(self) -> float:
        """A pool waits for ever for what it lacks, unless told otherwise."""
        return self.rejoin_timeout if "rejoin_timeout" in self.model_fields_set else math.inf

    def pool_link_options(self, leaders_relay: str | None) -> LinkOptions:
        alone = {
            "rank": 0,
            "world_size": 1,
            "iroh_peer_id": None,
            "rendezvous": None,
            "roster": None,
        }
        forwarded = int(self.advertise.rpartition(":")[2]) if self.advertise else 0
        return replace(
            self.model_copy(update=alone).link_options,
            seed=None,
            port=self.iroh_port or forwarded,
            relay=self.iroh_relay or leaders_relay,
            purpose="pool",
        )

    @property
    def engine_options(self) -> dict[str, Any]:
        """What was given of vLLM's engine arguments."""
        named = self._given(ENGINE)
        passed = {name.replace("-", "_"): value for name, value in named.pop("engine_args").items()}
        return passed | named

    @property
    def sampling(self) -> dict[str, Any]:
        return self._given(SAMPLING)

    def _given(self, group: Group) -> dict[str, Any]:
        return {name: value for name in group.names if (value := getattr(self, name)) is not None}


def shown(name: str) -> Shown:
    return next(each for each in Settings.model_fields[name].metadata if isinstance(each, Shown))


def variable(name: str) -> str:
    return shown(name).variable or f"P2P_{name.upper()}"
