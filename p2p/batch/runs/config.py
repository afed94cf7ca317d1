"""A run's config, under inference-hive's keys."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, PrivateAttr, model_validator

from p2p.batch.job import Limits, Server
from p2p.configs.files import parse_model, read_as_typed
from p2p.configs.values import ENGINE_ARGUMENTS, arguments, switch
from p2p.data.spec import Api, Data, Kind
from p2p.deploy.cluster import variables as dollars
from p2p.deploy.cluster.replica import serve_flags
from p2p.deploy.cluster.resources import Line, Resources, is_secret
from p2p.errors import P2PError
from p2p.transport.options import MAX_WORLD_SIZE

log = logging.getLogger(__name__)

MAX_PARTS = 10_000
UDF_FILE = "udf.py"

_DO_NOT_APPLY = {
    ("pixi_manifest", "pixi_env"): (
        "Jobs get the environment of the shell that submits them, and of env_activation_command."
    ),
    ("num_workers",): "One process holds all of max_connections.",
    ("base_port",): "Each server gets a free port, in $IH_PORT.",
}
_PATHS = ("model", "dataset_path", "output_path", "udf_file")
_LOADER_TEXT = ("name", "split", "revision", "data_dir", "data_files", "cache_dir", "columns")
_REQUEST_TEXT = (
    *("stop", "bad_words", "guided_choice", "choice", "guided_regex", "regex"),
    *("user", "suffix", "cache_salt"),
)
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def _unescaped(command: str) -> str:
    """inference-hive puts the line in double quotes, so its files write JSON as '{\\"a\\": 1}'."""
    return re.sub(r"""'(?:[^'"\\]|\\")*'""", lambda text: text[0].replace("\\", ""), command)


def _joined(command: str) -> str:
    """YAML's `>` makes a space of a line's end after a backslash, and keeps an indented line's."""
    return re.sub(r"(?<=\s)\\ +|\\ +(?=--)|(?<!\\)\n\s*(?=--)", " ", command.strip())


Values = Annotated[dict[str, Any], Field(default_factory=dict)]
Command = Annotated[str, AfterValidator(_joined), AfterValidator(_unescaped)]
Count = Annotated[int, Field(ge=1, le=MAX_PARTS)]
Duration = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Config(Resources):
    num_inference_servers: Count = 1
    num_nodes_per_inference_server: int = Field(default=1, ge=1, le=MAX_WORLD_SIZE)
    num_data_shards: Count | None = None
    max_restarts: int = Field(default=3, ge=0)
    env_activation_command: str | None = None

    model: Line
    engine_args: Annotated[Values, ENGINE_ARGUMENTS]
    inference_server_command: Command | None = None
    api_base_url: Line | None = None
    health_check_max_wait_minutes: Duration = Server.health_wait_s / 60
    health_check_interval_seconds: Duration = Server.health_interval_s

    dataset_path: Line
    dataset_type: Kind | None = None
    dataset_kwargs: Annotated[Values, arguments(_LOADER_TEXT)]
    id_column_name: Line | None = None
    input_column_name: Line | None = None
    api_type: Api | None = None
    system: str | None = None
    apply_udf: Line | None = None
    apply_udf_kwargs: Annotated[Values, arguments(has_switches=False)]
    udf_file: Line = UDF_FILE
    completions_kwargs: Annotated[Values, arguments(_REQUEST_TEXT)]

    output_path: Line | None = None
    output_format: Literal["parquet", "jsonl"] = "parquet"

    max_connections: int | None = Field(default=None, ge=1)
    max_retries: int = Field(default=Limits.retries, ge=0)
    max_consecutive_failures: int = Field(default=Limits.consecutive_failures, ge=1)
    request_timeout_seconds: Duration = Limits.request_timeout_s

    _base: Path = PrivateAttr()
    _variables: dict[str, str] | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _has_one_server(self) -> Self:
        if self.engine_args and not self.is_own_pipeline:
            raise ValueError(
                "engine_args is for our own pipeline. Remove it, or api_base_url and "
                "inference_server_command"
            )
        return self

    @property
    def base(self) -> Path:
        """Where relative paths start, and where jobs work."""
        return self._base

    @property
    def variables(self) -> dict[str, str] | None:
        """Those that its paths name. A run keeps them, so that it is the same from any shell."""
        return self._variables

    @property
    def is_offline(self) -> bool:
        return self.environment(os.environ)["HF_HUB_OFFLINE"].lower() in ("1", "true", "yes", "on")

    def path(self, text: str) -> Path:
        return Path(os.path.normpath(self.base / os.path.expanduser(text)))  # noqa: PTH111

    @property
    def is_own_pipeline(self) -> bool:
        return not (self.api_base_url or self.inference_server_command)

    @property
    def data(self) -> Data:
        on_disk = self.dataset_type not in (None, "hf")
        return Data(
            path=str(self.path(self.dataset_path)) if on_disk else self.place(self.dataset_path),
            # Another server knows the model by this very name.
            model=self.place(self.model) if self.is_own_pipeline else self.model,
            kind=self.dataset_type,
            loader_arguments=self.dataset_kwargs,
            id_column=self.id_column_name,
            input_column=self.input_column_name,
            api=self.api_type,
            system=self.system,
            udf_file=self.path(self.udf_file) if self.apply_udf else None,
            udf_name=self.apply_udf,
            udf_arguments=self.apply_udf_kwargs,
            request_values=self.completions_kwargs,
            server="own" if self.is_own_pipeline else "other",
        )

    def place(self, text: str) -> str:
        """A whole path, unless `text` can only be a name on the Hub."""
        path = self.path(text)
        return text if _HUB_NAME.fullmatch(text) and not path.exists() else str(path)

    @property
    def server(self) -> Server:
        flags = {"tensor-parallel-size": "auto"} | self.engine_flags
        return Server(
            flags=tuple(serve_flags(flags)) if self.is_own_pipeline else (),
            command=self.inference_server_command,
            base_url=self.api_base_url,
            nodes=self.num_nodes_per_inference_server,
            health_wait_s=self.health_check_max_wait_minutes * 60,
            health_interval_s=self.health_check_interval_seconds,
        )

    @property
    def engine_flags(self) -> dict[str, Any]:
        """`engine_args` in one spelling, as in max-model-len."""
        named = {key.lstrip("-").replace("_", "-"): v for key, v in self.engine_args.items()}
        return {"tensor-parallel-size" if k == "tp" else k: v for k, v in named.items()}

    @property
    def limits(self) -> Limits:
        return Limits(
            connections=self.max_connections,
            retries=self.max_retries,
            consecutive_failures=self.max_consecutive_failures,
            request_timeout_s=self.request_timeout_seconds,
        )

    @contextlib.contextmanager
    def as_in_a_job(self, is_one: bool = False) -> Iterator[None]:
        """With a job's folder, and its variables as far as known. Enter it before any Hub import.

        A job's script has expanded its variables, and a second time could give other values.
        """
        if not self.base.is_dir():
            raise P2PError(f"{self.base} is gone, and the config's paths start there. Put it back.")
        values = self.environment(os.environ)
        changed = {
            name: values[name]
            for name, text in self.env_vars.items()
            if text and not (dollars.unset(text, values) or (is_one and dollars.names(text)))
        }
        before = {name: os.environ.get(name) for name in changed}
        os.environ.update(changed)
        try:
            with contextlib.chdir(self.base):
                yield
        finally:
            for name, value in () if is_one else before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value


def load(
    path: Path,
    base: Path | None = None,
    quiet: bool = False,
    variables: Mapping[str, str] | None = MappingProxyType({}),
) -> Config:
    """Relative paths start at `base`, which is the file's own folder by default.

    `variables` are those that a run has kept. A run with None has digests of its config as
    YAML 1.1, in which `$` is text.
    """
    given = read_as_typed(str(path), yaml_1_1=variables is None)
    for keys, reason in _DO_NOT_APPLY.items():
        unused = [key for key in keys if given.pop(key, None)]
        if unused and not quiet:
            verb = "are" if unused[1:] else "is"
            log.info("%s: %s %s not used. %s", path, " and ".join(unused), verb, reason)
    config = parse_model(_renamed(given, path), Config, str(path))
    exported = config.env_vars | {"HF_HUB_OFFLINE": config.env_vars.get("HF_HUB_OFFLINE") or "1"}
    if variables is None:
        exported = {name: text and dollars.escape(text) for name, text in exported.items()}
    else:
        config = _with_paths_expanded(config, variables, path)
    config = config.model_copy(update={"env_vars": exported})
    config._base = base or path.expanduser().absolute().parent.resolve()
    return config


def _with_paths_expanded(config: Config, kept: Mapping[str, str], path: Path) -> Config:
    values, paths = config.environment(os.environ) | dict(kept), {}
    used: dict[str, str] = {}
    for key in _PATHS:
        text = getattr(config, key) or ""
        used |= {name: values.get(name, "") for name in dollars.names(text)}
        for name in dollars.unset(text, values):
            raise P2PError(
                f"{path}: {key} uses ${name}, which is not set. Export it, or write \\$ for a "
                "dollar sign."
            )
        for name in (name for name, value in used.items() if is_secret(name, value)):
            raise P2PError(f"{path}: {key} uses ${name}, and a path would show that secret.")
        if text:
            paths[key] = dollars.expand(text, values)
    expanded = config.model_copy(update=paths)
    expanded._variables = used
    return expanded


def _renamed(given: dict[Any, Any], path: Path) -> dict[Any, Any]:
    """With today's keys in place of those of older files."""
    from_disk = switch(given.pop("use_load_from_disk", None))
    if from_disk not in (None, "", True, False):
        raise P2PError(f"{path}: use_load_from_disk must be true or false, without quotes.")
    for old, new, value in (
        ("use_load_from_disk", "dataset_type", "hf-disk" if from_disk else None),
        ("load_dataset_kwargs", "dataset_kwargs", given.pop("load_dataset_kwargs", None)),
    ):
        if value:
            if given.get(new) and given[new] != value:
                raise P2PError(f"{path}: {old} disagrees with {new}. Keep only {new}.")
            given[new] = value
    return given
