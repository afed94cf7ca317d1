"""A fleet's config file."""

import dataclasses
import hashlib
import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from p2p.configs.files import parse_model, read_model, spelling
from p2p.configs.values import ENGINE_ARGUMENTS
from p2p.deploy.cluster import replica
from p2p.deploy.cluster.replica import serve_flags
from p2p.deploy.cluster.resources import Line, Resources, Text, seconds
from p2p.deploy.fleet.scaling import Policy
from p2p.errors import P2PError
from p2p.settings import Settings
from p2p.transport.options import MAX_WORLD_SIZE

MAX_REPLICAS = 1024
_REQUESTS_PER_REPLICA = 256


def _address(url: str) -> str:
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("give each as http://HOST:PORT")
    if parts.username is not None or parts.query:
        raise ValueError("a URL cannot hold a key. Set VLLM_API_KEY")
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


def _name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,63}", name, re.ASCII):
        raise ValueError(
            "it names a folder, so use up to 64 ASCII letters, digits, dots and dashes"
        )
    return name


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Config(Resources):
    model_config = ConfigDict(allow_inf_nan=False)

    model: Line
    name: Annotated[Text, AfterValidator(_name)] | None = None
    stages: int = Field(default=1, ge=1, le=MAX_WORLD_SIZE)
    tensor_parallel_size: PositiveInt | Literal["auto"] = 1
    engine_args: Annotated[dict[str, JsonValue], ENGINE_ARGUMENTS] = Field(default_factory=dict)

    launcher: Annotated[Literal["local", "slurm"], BeforeValidator(spelling)] = "local"
    nodes: PositiveInt | None = None
    replica_urls: Annotated[
        tuple[Annotated[Line, AfterValidator(_address)], ...], BeforeValidator(_as_list)
    ] = Field(default=(), max_length=MAX_REPLICAS)

    min_replicas: int = Field(default=Policy.min_replicas, ge=0)
    max_replicas: int = Field(default=Policy.max_replicas, ge=0, le=MAX_REPLICAS)
    target_requests: PositiveInt | None = None
    target_kv_use: float = Field(default=Policy.target_kv_use, gt=0, le=1)
    scale_up_after_s: NonNegativeFloat = Policy.scale_up_after_s
    scale_down_after_s: PositiveFloat = Policy.scale_down_after_s

    max_requests_per_replica: PositiveInt | None = None
    max_queued: PositiveInt = 1024
    hold_timeout_s: PositiveFloat = 900
    start_timeout_s: PositiveFloat = 3600
    broken_timeout_s: PositiveFloat = 600
    drain_timeout_s: NonNegativeFloat = 600
    successor_lead_s: PositiveFloat | None = None

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError(
                f"min_replicas is {self.min_replicas}, but max_replicas is {self.max_replicas}"
            )
        if not (self.max_replicas or self.replica_urls):
            raise ValueError("max_replicas is 0. Raise it, or list replicas under replica_urls")
        if self.nodes not in (None, 1, self.stages):
            raise ValueError(f"nodes is {self.nodes}. Give 1, or {self.stages} for a stage on each")
        if (self.successor_lead_s or 0) >= (seconds(self.time_limit) or float("inf")):
            raise ValueError("successor_lead_s must be shorter than time_limit")
        for name in self._engine:
            if name in ("stages", "tensor_parallel_size", "tp"):
                key = "stages" if name == "stages" else "tensor_parallel_size"
                raise ValueError(f"engine_args holds {name}. Use the config's own key {key}")
            if name.startswith("ssl_"):
                raise ValueError(f"engine_args holds {name}, but replicas speak plain HTTP")
        if self.model.startswith(("/", "./", "../", "~")) and not self._model_is_here():
            raise ValueError(f"model is {self.model}, and there is no such folder")
        return self

    def _model_is_here(self) -> bool:
        """A job's nodes, or listed replicas, may have folders that this machine lacks."""
        runs_here = self.launcher == "local" and self.max_replicas
        return not runs_here or Path(self.model).expanduser().exists()

    @property
    def _engine(self) -> dict[str, Any]:
        return {spelling(name).lstrip("_"): value for name, value in self.engine_args.items()}

    @property
    def flags(self) -> list[str]:
        """For `p2p serve`, without those that say where the stages run."""
        size = self.tensor_parallel_size
        return serve_flags(self.engine_args | ({} if size == 1 else {"tp": size}))

    @property
    def served_names(self) -> list[str]:
        names = self._engine.get("served_model_name") or self.model
        given = {"lora_modules": self._engine.get("lora_modules")}
        adapters = parse_model(given, Settings, "engine_args").lora_modules or []
        own = [str(name) for name in (names if isinstance(names, list) else [names])]
        return own + [each.partition("=")[0] for each in adapters]

    @property
    def requests_per_replica(self) -> int:
        running = str(self._engine.get("max_num_seqs"))
        return self.max_requests_per_replica or (
            int(running) if running.isdecimal() else _REQUESTS_PER_REPLICA
        )

    @property
    def policy(self) -> Policy:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(Policy)}
        target = self.target_requests or min(Policy.target_requests, self.requests_per_replica)
        return Policy(**values | {"target_requests": target})

    @property
    def fingerprint(self) -> str:
        """Of what a running replica cannot change. A replica with another is not adopted."""
        fixed = [self.model, self.stages, self.nodes, sorted(self.flags), self.env_vars]
        return hashlib.sha256(json.dumps(fixed, sort_keys=True).encode()).hexdigest()[:16]


def read(path: str) -> Config:
    config = read_model(path, Config)
    try:
        serve_flags(config.engine_args)
    except P2PError as error:
        raise P2PError(f"{path}: {error}") from None
    return config


def check_start(config: Config, path: str) -> None:
    """Refuses a config whose replicas could not start. The local launcher counts its own GPUs."""
    if not config.max_replicas:
        return
    is_job = config.launcher == "slurm"
    nodes = (config.nodes or config.stages) if is_job else 1
    flags = [f"--stages={config.stages}"] * (nodes == 1) + config.flags
    gpus = config.known_gpus(nodes) if is_job else None
    try:
        replica.check_start(config.model, flags, nodes, gpus, config)
    except P2PError as error:
        raise P2PError(f"{path}: {error}") from None
