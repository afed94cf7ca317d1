"""A stage's settings. A flag beats the environment, which beats `.env`, which beats `--config`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import BeforeValidator, Field, JsonValue, NonNegativeInt, PositiveInt
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from p2p.configs.files import read_as_typed, read_dotenv, spelling, suggestion
from p2p.configs.values import ENGINE_ARGUMENTS, for_field, switch
from p2p.errors import P2PError
from p2p.machine.devices import visible_gpus
from p2p.protocol.speculation import MAX_DRAFT_TOKENS
from p2p.transport.options import MAX_WORLD_SIZE, LinkOptions
from p2p.transport.roster_file import KEYS_FOLDER, key_path, read_roster

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_SILENCE_S = 30  # QUIC gives a connection up by then, and that cannot be set

# Any other setting has the variable P2P_ and its name in capitals.
_VARIABLES = {
    "rank": "RANK",
    "world_size": "WORLD_SIZE",
    "local_rank": "LOCAL_RANK",
    "iroh_peer_id": "IROH_PEER_ID",
    "iroh_seed": "IROH_SEED",
    "iroh_port": "IROH_PORT",
    "iroh_relay": "IROH_RELAY",
    "download_dir": "CACHE_DIR",
}
_SLURM_VARIABLES = {
    "rank": "SLURM_PROCID",
    "world_size": "SLURM_STEP_NUM_TASKS",
    "local_rank": "SLURM_LOCALID",
}
_ENGINE_OPTIONS = (
    "dtype",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "gpu_memory_utilization",
    "trust_remote_code",
    "enforce_eager",
    "tensor_parallel_size",
)
_SAMPLING = (
    *("n", "temperature", "top_p", "top_k", "min_p", "max_tokens", "min_tokens", "seed", "stop"),
    *("logprobs", "presence_penalty", "frequency_penalty", "repetition_penalty"),
)


def _if_text(change: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: change(value) if isinstance(value, str) else value)


Counts = Annotated[tuple[PositiveInt, ...], _if_text(lambda text: text.split(","))]
HomePath = Annotated[Path, _if_text(os.path.expanduser)]
Dtype = Literal["auto", "bfloat16", "float16", "float32", "half", "float"]
LogLevel = Annotated[Literal["debug", "info", "warning", "error"], _if_text(str.lower)]
_OFF_FOR_FALSE = BeforeValidator(lambda value: "off" if switch(value) is False else value)
Relay = Annotated[str, _OFF_FOR_FALSE]
Length = Annotated[int, Field(ge=-1), _if_text(lambda text: -1 if text == "auto" else text)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str = Field(default=DEFAULT_MODEL, min_length=1)
    revision: str | None = None
    download_dir: HomePath | None = None
    layers: Counts | None = None

    rank: NonNegativeInt = 0
    world_size: int = Field(default=1, ge=1, le=MAX_WORLD_SIZE)
    local_rank: NonNegativeInt | None = None
    stages: int | None = Field(default=None, ge=1, le=MAX_WORLD_SIZE)
    steps_in_flight: PositiveInt | None = None
    activations: Literal["exact", "int8"] = "exact"
    iroh_peer_id: str | None = None
    iroh_seed: int | None = None
    iroh_port: int = 0
    iroh_relay: Relay | None = None
    relay_proxy: Annotated[pydantic.SecretStr, _OFF_FOR_FALSE] | None = None
    relay_ca: HomePath | None = None
    relay_address: str | None = None
    key_file: HomePath | None = None
    rendezvous: HomePath | None = None
    roster: HomePath | None = None
    keys: HomePath | None = None
    first_rank: NonNegativeInt = 0
    interface: str | None = None
    join_timeout: float = Field(default=7200, gt=0)
    rejoin_timeout: float = Field(default=1800, ge=0)
    silence_timeout: float = Field(default=10, ge=1, le=MAX_SILENCE_S)
    step_timeout: float = Field(default=300, gt=0)
    load_timeout: float = Field(default=3600, gt=0)
    drain_timeout: float = Field(default=30, ge=0)

    host: str = Field(default="127.0.0.1", min_length=1)
    port: int = Field(default=8000, ge=0, le=65535)
    url_file: HomePath | None = None
    max_queued: NonNegativeInt = 1024

    dtype: Dtype | None = None
    max_model_len: Length | None = None
    max_num_seqs: PositiveInt | None = None
    max_num_batched_tokens: PositiveInt | None = None
    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1)
    trust_remote_code: bool | None = None
    enforce_eager: bool | None = None
    tensor_parallel_size: PositiveInt | None = None
    engine_args: Annotated[dict[str, JsonValue], ENGINE_ARGUMENTS] = Field(default_factory=dict)
    log_level: LogLevel | None = None

    speculate: Literal["ngram", "off"] | None = None
    draft_model: str | None = Field(default=None, min_length=1)
    draft_tokens: int | None = Field(default=None, ge=1, le=MAX_DRAFT_TOKENS)

    chat: bool = False
    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    seed: int | None = None
    stop: Annotated[list[str], _if_text(lambda text: [text])] | None = None
    logprobs: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], *others: Any, **sources: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # load_settings gathers the sources, so that an error can say which one is at fault.
        return (sources["init_settings"],)

    @property
    def link_options(self) -> LinkOptions:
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
            silence_timeout_s=self.silence_timeout,
            rejoin_timeout_s=self.rejoin_timeout,
        )

    @property
    def engine_options(self) -> dict[str, Any]:
        """What was given of vLLM's engine arguments."""
        passed = {name.replace("-", "_"): value for name, value in self.engine_args.items()}
        return passed | self._given(_ENGINE_OPTIONS)

    @property
    def sampling(self) -> dict[str, Any]:
        return self._given(_SAMPLING)

    def _given(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}


def variable(name: str) -> str:
    return _VARIABLES.get(name, f"P2P_{name.upper()}")


def load_settings(
    flags: Mapping[str, Any], config_file: str | None = None, gpus: int | None = None
) -> Settings:
    """`flags` holds the command line's values, None where one was not given.

    `gpus` is how many the stage's machine has, if it is not this one.
    """
    names = Settings.model_fields.keys()
    found: dict[str, tuple[Any, str]] = {}  # each value, and what the user calls it
    # A batch script has SLURM_PROCID too, but only a task of srun is a rank.
    if _SLURM_VARIABLES["world_size"] in os.environ:
        found |= {n: (os.environ[v], v) for n, v in _SLURM_VARIABLES.items() if v in os.environ}
    if config_file is not None:
        found |= {n: (v, f"{n} in {config_file}") for n, v in _config_values(config_file).items()}
    for source, place in ((read_dotenv(), " in .env"), (os.environ, "")):
        for name in names - {"engine_args"}:
            if value := source.get(variable(name), "").strip():
                found[name] = (value, variable(name) + place)
    for name in names & flags.keys():
        if (value := flags[name]) is not None:
            if name == "engine_args" and isinstance(earlier := found.get(name, [None])[0], dict):
                value = earlier | value
            found[name] = (value, "--" + name.replace("_", "-"))

    values = {name: value for name, (value, _) in found.items()}
    takes_every_gpu = values.get("tensor_parallel_size") == "auto"
    if takes_every_gpu:
        del values["tensor_parallel_size"]
    try:
        settings = Settings(**values)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        value, called = found[str(problem["loc"][0])]
        hidden = isinstance(value, dict) or problem["loc"][0] == "relay_proxy"
        shown = "not valid" if hidden else repr(value)[:80]
        raise P2PError(f"{called} is {shown}. {problem['msg']}.") from None

    derived = _from_roster(settings, {name: called for name, (_, called) in found.items()})
    if takes_every_gpu and "tensor_parallel_size" not in settings.engine_options:
        count = len(visible_gpus()) if gpus is None else gpus
        derived["tensor_parallel_size"] = max(1, count // (settings.stages or 1))
    return settings.model_copy(update=derived)


def _from_roster(settings: Settings, called: Mapping[str, str]) -> dict[str, Any]:
    """What a roster decides. `called` has the user's name for each setting that was given."""
    if settings.roster is None:
        for name in called.keys() & {"keys", "first_rank"}:
            raise P2PError(f"{called[name]} is for a pipeline with a roster. Add --roster.")
        return {}
    for name in called.keys() & {"stages", "iroh_peer_id", "iroh_seed"}:
        raise P2PError(f"{called[name]} and {called['roster']} are both set. Unset one of them.")
    roster, first = read_roster(settings.roster), settings.first_rank
    size, here = len(roster.stages), settings.rank + 1
    if called.get("world_size") == _SLURM_VARIABLES["world_size"]:
        here = max(here, settings.world_size)
    elif "world_size" in called and settings.world_size != size:
        raise P2PError(
            f"{called['world_size']} is {settings.world_size}, but {settings.roster} has {size} "
            "stages. Unset it."
        )
    if first + here > size:
        raise P2PError(
            f"this site would run rank {first + here - 1}, but {settings.roster} has ranks 0 to "
            f"{size - 1}. Check --first-rank, and the number of nodes."
        )
    rank = first + settings.rank
    defaults = {
        "key_file": key_path(settings.keys or settings.roster.parent / KEYS_FOLDER, rank),
        "iroh_relay": roster.relay,
        "iroh_port": roster.stages[rank].port,
        # A requeued job waits for its turn as it did the first time.
        "rejoin_timeout": settings.join_timeout,
    }
    unset = {name: value for name, value in defaults.items() if name not in called}
    return unset | {"rank": rank, "world_size": size}


def _config_values(path: str) -> dict[str, Any]:
    by_spelling = {variable(name).lower(): name for name in Settings.model_fields}
    by_spelling |= {name: name for name in Settings.model_fields}
    settings = {}
    for key, value in read_as_typed(path).items():
        spelt = spelling(key)
        if spelt not in by_spelling:
            hint = suggestion(spelt, by_spelling) or "vLLM's options go under engine_args."
            raise P2PError(f"{path}: {key} is not a setting. {hint}")
        if value not in (None, ""):
            name = by_spelling[spelt]
            if name in settings:
                raise P2PError(f"{path}: {name} is given twice. Keep one.")
            settings[name] = for_field(value, Settings.model_fields[name].annotation)
    return settings
