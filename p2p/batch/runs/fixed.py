"""What may not change once a run is created, since its answers must belong together."""

import hashlib
from dataclasses import replace
from pathlib import Path

from p2p import files
from p2p.batch import origin as origins
from p2p.batch.runs import model, server_flags
from p2p.batch.runs.config import Config
from p2p.batch.runs.folder import RECORD_FILE, Run
from p2p.data.results.layout import Layout
from p2p.data.results.ledger import open_rows
from p2p.data.results.origin import Origin, warn_unrecorded
from p2p.data.results.overlap import would_read, written_by
from p2p.data.rows import Rows
from p2p.errors import P2PError

_OWNER_FILE = ".run"  # readers of Parquet skip a name with a dot in front
_VERSION_1_FLAGS = ("revision", "tokenizer", "tokenizer_revision", "chat_template", "quantization")


def origin(run: Run, config: Config, rows: Rows) -> Origin:
    """Call it as in a job. A server that could not start is refused."""
    server_flags.check(config)
    if config.is_own_pipeline:
        model.inspect(config)
    found = origins.of_job(run.job(config, 0), rows)
    return found.knowing({"output_format": config.output_format})


def unchanged_rows(run: Run, config: Config) -> Rows:
    """For more work on the run. The rows themselves may have changed, but not how they are read."""
    if config.num_data_shards not in (None, len(run.parts)):
        raise P2PError(
            f"num_data_shards is {config.num_data_shards}, but the run has {len(run.parts)} parts. "
            "Put it back: num_inference_servers is what may change."
        )
    _check_output(run, config)
    job = run.job(config, 0)
    rows = open_rows(job.data, layout := _layout(run, config), run.index_file)
    otherwise, settings = "create another run", rows.settings(run.origin.facts)
    # First, or another model that is not here would only be called missing.
    now = Origin(settings | {"output_format": config.output_format})
    run.origin.resumed_by(now, run.folder, otherwise)
    origins.check_rows(job, rows, layout)
    is_version_1 = run.origin.settings is None
    older = _in_version_1(config) if is_version_1 else {}
    now = origin(run, config, rows).knowing(settings)
    kept = run.origin.resumed_by(now, run.folder, otherwise, older)
    if is_version_1:
        warn_unrecorded(run.folder)
        run.save(kept)
    return rows


def unchanged_input(run: Run, config: Config) -> Rows:
    """For reading the run's results, which needs no model and sends no request."""
    _check_output(run, config)
    data = replace(run.data(config), request_values={})
    rows = open_rows(data, _layout(run, config), run.index_file)
    now = {name: rows.settings()[name] for name in ("id column", "prompt", "sample")}
    now["output_format"] = config.output_format
    run.origin.resumed_by(Origin(now), run.folder, "create another run")
    return rows


def _layout(run: Run, config: Config) -> Layout:
    return Layout(run.output_folder(config), config.output_format, 0, len(run.parts))


def _in_version_1(config: Config) -> dict[str, str]:
    flags = server_flags.given(config)
    values = {f"server's {name.replace('_', '-')}": flags.get(name) for name in _VERSION_1_FLAGS}
    if "model" in flags:
        values["server's model"] = flags["model"]
    if config.is_own_pipeline:
        values["model's weights"] = model.inspect(config).fingerprint
    return {name: hashlib.sha256(repr(v).encode()).hexdigest()[:16] for name, v in values.items()}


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
    source, as_folder = Path(config.data.path), Layout(path, config.output_format, 0, 2)
    if source.is_absolute() and would_read(source, path, *written_by(as_folder)):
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
