"""Makes a run's folder from a config."""

import shutil
from pathlib import Path

from p2p import files
from p2p.batch.runs import fixed, jobs, leaks, server_flags
from p2p.batch.runs.config import Config
from p2p.batch.runs.folder import Record, Run, load_config
from p2p.data.neighbours import Neighbours
from p2p.data.results.layout import Layout
from p2p.data.results.ledger import Ledger
from p2p.data.rows import Rows
from p2p.errors import P2PError
from p2p.shards.files import disk_errors

SAMPLE_FILE = "input_sampled.jsonl"


@disk_errors()
def create(
    config_file: Path, folder: Path, num_samples: int | None = None, sample_seed: int = 0
) -> Run:
    config = load_config(config_file)
    leaks.refuse_secrets(config, config_file)
    record = Record(base=str(config.base), num_samples=num_samples, sample_seed=sample_seed)
    record.variables = config.variables
    run = Run(folder.resolve(), record)
    if (existed := run.folder.exists()) and (run.folder.is_file() or any(run.folder.iterdir())):
        raise P2PError(
            f"{folder} exists already. Choose another --output, or resume a run there with "
            "`p2p batch submit`."
        )
    fixed.check_new_output(run, config)

    try:
        run.make_folders()
        files.replace(run.config_file, config_file.read_bytes())
        with config.as_in_a_job():
            server_flags.check_start(config)
            _fill(run, config)
    except BaseException:
        shutil.rmtree(run.folder, ignore_errors=True)
        if existed:
            run.folder.mkdir(exist_ok=True)
        raise
    return run


def _copy_function(file: Path, run: Run) -> None:
    leaks.refuse_secrets_in(file)
    files.replace(run.udf_file, code := file.read_bytes())
    for name, content in Neighbours(file, code).code.items():
        leaks.refuse_secrets_in(file.parent / name)
        if run.folder / name == run.udf_file and content != code:
            raise P2PError(f"{file} imports {name}, a name that a run needs for itself. Rename it.")
        files.replace(run.folder / name, content)


def _fill(run: Run, config: Config) -> None:
    if udf := config.data.udf_file:
        _copy_function(udf, run)
    jobs.write_script(run, config)

    rows = Rows(run.data(config), run.index_file)
    parts = config.num_data_shards or config.num_inference_servers
    layout = Layout(run.output_folder(config), config.output_format, 0, parts)
    run.record.rows = Ledger(rows, layout).sizes()
    origin = fixed.origin(run, config, rows)
    if run.record.num_samples:
        rows.save_sample(run.folder / SAMPLE_FILE)
    fixed.claim_output(run, config)
    run.save(origin)  # last, since it makes the folder a run
