"""What a job asks of SLURM, under the keys that batch and fleet configs share."""

import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    StrictBool,
)

from p2p.configs.values import switch
from p2p.deploy.cluster import variables

_TIME = re.compile(r"(\d+-)?\d+(:\d+){0,2}|infinite|unlimited", re.IGNORECASE)
# Options that a job script sets, with what to use in their place.
_OURS = {
    "job-name": "job_name",
    "partition": "partition",
    "account": "account",
    "qos": "qos",
    "time": "time_limit",
    "cpus-per-task": "cpus_per_node",
    "mem": "memory_per_node",
    "gres": "gres_per_node",
}
_FIXED = (
    *("nodes", "ntasks", "ntasks-per-node", "array", "output", "error", "open-mode", "signal"),
    *("requeue", "no-requeue", "comment", "chdir", "wrap", "wait", "parsable", "export"),
    *("clusters", "test-only", "quiet"),
)
_SHORT = {"J": "job-name", "p": "partition", "A": "account", "q": "qos", "t": "time"}
_SHORT |= {"c": "cpus-per-task", "N": "nodes", "n": "ntasks", "a": "array", "o": "output"}
_SHORT |= {"e": "error", "D": "chdir", "W": "wait", "M": "clusters", "Q": "quiet"}
_SHORT |= {"C": "constraint", "G": "gpus", "w": "nodelist", "x": "exclude", "d": "dependency"}
_SHORT |= {"b": "begin", "L": "licenses", "H": "hold", "s": "oversubscribe"}
_CPU_OPTIONS = {"cpus-per-task", "cpus-per-gpu", "mincpus", "exclusive"}
_SECRET = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|(API_?|ACCESS_|SECRET_|PRIVATE_)KEY|IROH_SEED)$", re.I
)
SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{30,}|\bsk-[\w-]{32,}|://[^\s/:@]+:[^\s/@$]+@")
# Switches and placeholders.
_NO_SECRETS = ("", "0", "1", "true", "false", "yes", "no", "on", "off", "empty", "none")


def is_secret(variable: str, value: str) -> bool:
    return bool(_SECRET.search(variable)) and value.lower() not in _NO_SECRETS


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _one_line(text: str) -> str:
    if not text.isprintable():
        raise ValueError("it must be one line of text")
    return text


def _time(text: str) -> str:
    if not _TIME.fullmatch(text):
        raise ValueError("give minutes, HH:MM:SS or D-HH:MM:SS")
    return text


def _sbatch_options(given: dict[str, Any]) -> dict[str, Any]:
    options = {}
    for key, value in given.items():
        bare = key.lstrip("-").replace("_", "-")
        name = _SHORT.get(bare, bare)
        if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
            raise ValueError(f"{key!r} is not the long name of an sbatch option")
        if name in _OURS:
            raise ValueError(f"{key} clashes with a key of its own. Use {_OURS[name]}")
        if name in _FIXED:
            raise ValueError(f"{key} clashes with what the job script needs. Remove it")
        options[name] = value
    return options


def _variables(given: dict[str, str | None]) -> dict[str, str | None]:
    for name, value in given.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or "\0" in (value or ""):
            raise ValueError(f"{name!r} cannot be a variable")
        is_named_secret = value and is_secret(name, value) and not variables.is_reference(value)
        if is_named_secret or SECRET_TEXT.search(value or ""):
            raise ValueError(
                f"{name} is a secret, and would be written to the job script. Export it in the "
                "shell that submits instead: jobs inherit it"
            )
    return given


Text = Annotated[str, BeforeValidator(_as_text)]
Line = Annotated[Text, AfterValidator(_one_line)]


class Resources(BaseModel):
    """None leaves the choice to the cluster."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    job_name: Line | None = None
    partition: Line | None = None
    account: Line | None = None
    qos: Line | None = None
    time_limit: Annotated[Text, AfterValidator(_time)] | None = None
    cpus_per_node: PositiveInt | None = None
    memory_per_node: Line | None = None
    gres_per_node: Line | None = None
    # True, None or an empty value stands for an option that takes none.
    additional_sbatch_args: Annotated[
        dict[str, Annotated[StrictBool | Line | None, BeforeValidator(switch)]],
        AfterValidator(_sbatch_options),
    ] = Field(default_factory=dict)
    env_vars: Annotated[dict[str, Text | None], AfterValidator(_variables)] = Field(
        default_factory=dict
    )

    @property
    def options(self) -> dict[str, str | None]:
        """As sbatch's long options. None is one that takes no value."""
        own = {name: getattr(self, key) for name, key in _OURS.items()}
        return {name: str(value) for name, value in own.items() if value is not None} | {
            name: value if isinstance(value, str) and value else None
            for name, value in self.additional_sbatch_args.items()
            if value is not False
        }

    def gpus(self, nodes: int) -> int:
        """How many a job of `nodes` nodes asks for in all."""
        return self.gpus_per_node * nodes or _count(self.options.get("gpus"))

    @property
    def gpus_per_node(self) -> int:
        gres = [each.split(":") for each in (self.gres_per_node or "").split(",")]
        if counts := [int(g[-1]) if g[-1].isdecimal() else 1 for g in gres if g[0] == "gpu"]:
            return sum(counts)
        return _count(self.options.get("gpus-per-node") or self.options.get("gpus-per-task"))

    def known_gpus(self, nodes: int) -> int | None:
        """The most that every node has. None if unknown: `--exclusive` brings all of a node's."""
        is_exclusive = self.options.get("exclusive", "") is None
        return None if is_exclusive else self.gpus(nodes) // nodes or None

    def least_cpus(self, nodes: int) -> int | None:
        """Unasked, SLURM gives a node one CPU. vLLM keeps one busy for each GPU, and two more."""
        gpus = self.gpus(nodes) // nodes
        return gpus + 2 if gpus and not self.options.keys() & _CPU_OPTIONS else None

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """With `env_vars` set one after another, as a job's script sets them."""
        values = dict(inherited)
        for name, text in self.env_vars.items():
            if text:
                values[name] = variables.expand(text, values)
        return values


def _count(request: str | None) -> int:
    """Of a request such as 4, or h100:2,a100:2."""
    counts = [each.rpartition(":")[2] for each in (request or "").split(",")]
    return sum(int(count) for count in counts if count.isdecimal())


def seconds(time: str | None) -> int | None:
    """Of a time as sbatch takes it or squeue prints it. None if it has no end, or is unknown."""
    if time is None or not (_TIME.fullmatch(time) and time[0].isdecimal()):
        return None
    days, dash, clock = time.rpartition("-")
    fields = [int(field) for field in clock.split(":")]
    units = (3600, 60, 1) if dash or len(fields) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(f * unit for f, unit in zip(fields, units, strict=False))
