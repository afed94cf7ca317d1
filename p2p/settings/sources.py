"""Gathers settings. A flag beats the environment, which beats `.env`, which beats `--config`."""

import os
from collections.abc import Mapping
from typing import Any

import pydantic

from p2p.configs.files import read_as_typed, read_dotenv, spelling, suggestion
from p2p.configs.values import for_field
from p2p.errors import P2PError
from p2p.machine.devices import visible_gpus
from p2p.settings.declared import Settings, variable
from p2p.transport.roster_file import KEYS_FOLDER, key_path, read_roster

_SLURM_VARIABLES = {
    "rank": "SLURM_PROCID",
    "world_size": "SLURM_STEP_NUM_TASKS",
    "local_rank": "SLURM_LOCALID",
}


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
