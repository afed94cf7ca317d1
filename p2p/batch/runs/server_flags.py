"""What a config says about its server's flags, and whether that server could start."""

import math
import re
from typing import Any

from p2p.batch.job import Job
from p2p.batch.runs.config import Config
from p2p.batch.worker import pipeline
from p2p.batch.worker.server import Server
from p2p.configs.files import parse_model, spelling
from p2p.deploy.cluster import replica
from p2p.deploy.fleet.launchers.places import Place
from p2p.errors import P2PError
from p2p.settings import Settings

# Each multiplies the GPUs that a server needs. SGLang's data parallelism may share them.
_SIZES = (
    "-tensor[-_]parallel[-_]size|-?tp|-tp[-_]size",
    "-pipeline[-_]parallel[-_]size|pp|-pp[-_]size",
)
_VLLM_SIZES = ("-data[-_]parallel[-_]size|dp",)
# SGLang's names for what vLLM calls otherwise.
_SYNONYMS = {"model_path": "model", "context_length": "max_model_len"}
_SYNONYMS |= {"tokenizer_path": "tokenizer"}


def given(config: Config) -> dict[str, Any]:
    """By name, as in max_model_len. Those of a command are text, as far as it can be read."""
    if config.is_own_pipeline:
        return {spelling(name): value for name, value in config.engine_flags.items()}
    command = re.sub(r"\bserve\s+(?!-)", "--model ", config.inference_server_command or "")
    found = re.findall(r"""--([\w-]+)(?:[= ]+(?!-)("[^"]*"|'[^']*'|\S+))?""", command)
    named = {spelling(name): value.strip("'\"") or True for name, value in found}
    return {_SYNONYMS.get(name, name): value for name, value in named.items()}


def check(config: Config) -> None:
    """Refuses what a worker would refuse of any server. It starts nothing."""
    Server(Job(config.data, config.base, server=config.server), config.base)


def check_start(config: Config) -> None:
    """Refuses a server that every job would fail to start. Call it as in a job."""
    check(config)
    nodes = config.num_nodes_per_inference_server
    gpus = config.known_gpus(nodes)
    if config.is_own_pipeline:
        own = pipeline.read(config.server)
        replica.check_start(config.data.model, own.flags, nodes, _each(own, gpus, config), config)
    elif gpus and (command := config.inference_server_command):
        sizes = _SIZES + _VLLM_SIZES * ("vllm" in command and "sglang" not in command)
        found = [re.findall(rf"\s-(?:{size})[=\s]+(\d{{1,9}})\b", command) for size in sizes]
        needed = math.prod(int(each[-1]) for each in found if each)
        if needed > config.gpus(nodes):
            raise P2PError(
                f"inference_server_command needs {needed} GPUs, but a replica asks for "
                f"{config.gpus(nodes)}. Lower its parallel sizes, or raise gres_per_node."
            )


def _each(own: pipeline.Pipeline, gpus: int | None, config: Config) -> int | None:
    """How many of a node's GPUs a replica gets. Refuses more replicas than the job has room for."""
    if gpus:
        place = own.places(Place(None, tuple(map(str, range(gpus))), ()))[0]
        return place.devices if place else gpus
    if not config.options.keys() & {"exclusive", "mincpus"}:  # These may bring more than is asked.
        own.places(Place(None, (), tuple(range(config.cpus_per_node or 1))))
    return None


def settings(config: Config) -> Settings:
    """Our pipeline's settings."""
    flags = given(config)
    ours = {name: value for name, value in flags.items() if name in Settings.model_fields}
    if ours.get("tensor_parallel_size") == "auto":
        del ours["tensor_parallel_size"]
    if ours.get("speculate") is False:
        ours["speculate"] = "off"
    return parse_model(ours | {"model": config.data.model}, Settings, "engine_args")
