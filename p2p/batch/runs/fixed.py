"""What may not change once a run is created, since its answers must belong together."""

import hashlib
from pathlib import Path

from p2p import files
from p2p.batch.runs import model, server_flags
from p2p.batch.runs.config import Config
from p2p.batch.runs.folder import RECORD_FILE, Run
from p2p.data.rows import Rows
from p2p.errors import P2PError

# A server's flags that make it another model, or give it another prompt.
_FLAGS = ("revision", "tokenizer", "tokenizer_revision", "chat_template", "quantization")
_OWNER_FILE = ".run"  # readers of Parquet skip a name with a dot in front


def digests(config: Config, rows: Rows) -> dict[str, str]:
    """By what the user would call each. A server that could not start is refused."""
    server_flags.check(config)
    flags = server_flags.given(config)
    values = {f"server's {name.replace('_', '-')}": flags.get(name) for name in _FLAGS}
    if "model" in flags:
        values["server's model"] = flags["model"]
    if config.is_own_pipeline:
        values["model's weights"] = model.inspect(config).fingerprint
    hashed = {name: hashlib.sha256(repr(v).encode()).hexdigest()[:16] for name, v in values.items()}
    return rows.fingerprint() | hashed | {"output_format": config.output_format}


def unchanged_rows(run: Run, config: Config) -> Rows:
    """For more work on the run."""
    if config.num_data_shards not in (None, len(run.parts)):
        raise P2PError(
            f"num_data_shards is {config.num_data_shards}, but the run has {len(run.parts)} parts. "
            "Put it back: num_inference_servers is what may change."
        )
    _check_output(run, config)
    rows = Rows(run.data(config), run.index_file)
    _refuse_changes(run, rows.fingerprint())  # first, or a new model would only be called missing
    _refuse_changes(run, digests(config, rows))
    return rows


def unchanged_input(run: Run, config: Config) -> Rows:
    """For reading the run's results, which needs no model."""
    _check_output(run, config)
    rows = Rows(run.data(config), run.index_file)
    now = {"input": rows.fingerprint()["input"], "output_format": config.output_format}
    _refuse_changes(run, now)
    return rows


def _refuse_changes(run: Run, now: dict[str, str]) -> None:
    if changed := [name for name, then in run.record.fixed.items() if now.get(name, then) != then]:
        raise P2PError(
            f"the {' and the '.join(changed)} changed since {run.folder} was created, and a run's "
            "answers must belong together. Undo that, or create another run."
        )


def _check_output(run: Run, config: Config) -> None:
    output = run.output_folder(config)
    if (owner := _owner(output)) is None:
        raise P2PError(
            f"output_path changed: {output} is not where this run keeps its results. Undo that, "
            "or move the whole folder there."
        )
    if owner != run.folder and not output.is_relative_to(run.folder) and _is_a_run(owner):
        raise P2PError(f"{output} holds the results of {owner}. Create another run.")


def check_outside_input(config: Config, path: Path, name: str) -> None:
    """Whatever is written in the input's folder would be read as input."""
    source = Path(config.data.path)
    if source.is_absolute() and path.resolve().is_relative_to(source.resolve()):
        raise P2PError(f"{name} is or lies in the input, {source}. Choose another place.")


def check_new_output(run: Run, config: Config) -> None:
    output = run.output_folder(config).resolve()
    check_outside_input(config, run.folder, "--output")
    check_outside_input(config, output, "output_path")
    if run.folder.is_relative_to(output):
        raise P2PError("output_path is or holds the run's folder. Give results their own.")
    if (owner := _owner(output)) and _is_a_run(owner):
        raise P2PError(f"output_path {output} belongs to the run {owner}. Choose another.")
    if output.exists() and (output.is_file() or set(output.iterdir()) - {output / _OWNER_FILE}):
        raise P2PError(f"output_path {output} is not an empty folder. Choose another.")


def claim_output(run: Run, config: Config) -> None:
    files.replace(run.output_folder(config) / _OWNER_FILE, bytes(run.folder))


def _owner(output: Path) -> Path | None:
    try:
        return Path((output / _OWNER_FILE).read_text(errors="surrogateescape"))
    except OSError:
        return None


def _is_a_run(folder: Path) -> bool:
    return (folder / RECORD_FILE).exists()
