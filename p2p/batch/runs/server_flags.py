"""What a config says about its server's flags, learnt without starting or importing vLLM."""

import importlib.util
import re
from pathlib import Path
from typing import Any

from p2p.batch.job import Job
from p2p.batch.runs.config import Config
from p2p.batch.worker.server import Server
from p2p.errors import P2PError
from p2p.settings import Settings
from p2p.settings_files import parse_model, spelling, suggestion

# The files of vLLM that declare its flags, each as a field or in an add_argument call.
_DECLARING = ("engine/arg_utils.py", "entrypoints/common/cli_args.py")
_DECLARED = re.compile(r'^    (\w+): |"--([\w-]+)"', re.MULTILINE)
_ALSO_OURS = ("engine_arg", "config")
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


def settings(config: Config) -> Settings:
    """Our pipeline's settings. A misspelt flag is refused here, and not hours later in a job."""
    flags = given(config)
    known = {*Settings.model_fields, *_ALSO_OURS, *_of_vllm()}
    for name in flags:
        if name.partition(".")[0].removeprefix("no_") not in known:
            hint = suggestion(name, known).replace("_", "-") or "See `vllm serve --help=all`."
            flag = name.replace("_", "-")
            raise P2PError(f"engine_args: {flag} is not a flag of `p2p serve`. {hint}")
    ours = {name: value for name, value in flags.items() if name in Settings.model_fields}
    if ours.get("tensor_parallel_size") == "auto":
        del ours["tensor_parallel_size"]
    if ours.get("speculate") is False:
        del ours["speculate"]
    return parse_model(ours | {"model": config.data.model}, Settings, "engine_args")


def _of_vllm() -> set[str]:
    spec = importlib.util.find_spec("vllm")
    assert spec and spec.origin
    text = "".join((Path(spec.origin).parent / name).read_text() for name in _DECLARING)
    return {spelling(field or flag) for field, flag in _DECLARED.findall(text)}
