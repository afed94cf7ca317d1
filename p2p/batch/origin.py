"""The origin of a job's results: its rows, and the server that answers them."""

import os
import re
import shlex
from itertools import pairwise
from string import Template

from p2p.batch.job import Job
from p2p.data.results import ledger, manifest, model, options
from p2p.data.results.layout import Layout
from p2p.data.results.origin import Origin, digest
from p2p.data.rows import Rows
from p2p.settings import load_settings

# They say where one job runs, or hold a secret.
_HARMLESS_VARIABLE = re.compile(
    r"(SLURM|MASTER|NCCL|GLOO|OMP|IH)\w*|\w*(PORT|KEY|TOKEN|VISIBLE_DEVICES)"
    r"|(PYTHON|LD_LIBRARY_)?PATH|TMPDIR|HOSTNAME|PWD|RANDOM"
)


def check(job: Job, rows: Rows, layout: Layout) -> None:
    """Refuses an output folder that has the results of another job."""
    # First, or another model that is not here would only be called missing.
    check_rows(job, rows, layout)
    manifest.check(layout, _of_worker(job, rows, layout), _in_version_1(job))


def check_rows(job: Job, rows: Rows, layout: Layout) -> None:
    earlier, hint = manifest.read(layout), ""
    if earlier and earlier.settings is None and not layout.ledger.exists() and rows.misread:
        hint = f"An earlier release misread {rows.misread}, so start again in another folder."
    else:
        ledger.Ledger(rows, layout)  # It knows best what to say of a changed input.
    manifest.check(layout, Origin(ledger.facts(rows, layout)), _in_version_1(job), hint)


def keep(job: Job, rows: Rows, layout: Layout) -> Origin:
    """Call it once the server runs, which may first have downloaded the model."""
    now = _of_worker(job, rows, layout)
    manifest.keep(layout, now, _in_version_1(job))
    return now


def _of_worker(job: Job, rows: Rows, layout: Layout) -> Origin:
    replicate = f"on, with seed {job.data.sample_seed}" if job.replicate else "off"
    return of_job(job, rows).knowing(
        ledger.facts(rows, layout) | {"--replicate setting": replicate}
    )


def _in_version_1(job: Job) -> dict[str, str]:
    return {"model's revision": job.server.flag("revision") or "the default"}


def of_job(job: Job, rows: Rows) -> Origin:
    if job.server.command:
        server = _of_command(job.server.command.replace("\\$", "$"), job.data.model)
    elif job.server.base_url:
        facts = model.of_another_server(job.data.model, None, uses_this_cache=False)
        server = Origin(facts, {"the server": "one that runs already"})
    else:
        server = _of_pipeline(job)
    return server.knowing(rows.settings())


def _of_pipeline(job: Job) -> Origin:
    flags, others = options.parse(job.server.flags)
    settings = load_settings({}, flags.get("config") and str(flags["config"]))
    given = settings.model_dump(exclude_defaults=True, exclude=set(settings.sampling))
    given |= flags | {"model": job.data.model, "other words": others or None}
    return model.of_pipeline(given)


def _of_command(line: str, name: str) -> Origin:
    given, others = options.parse(_words(line))
    chosen = options.deciding(given)
    others = [word for word in others if not _is_harmless(word)]
    settings = options.recorded(chosen) | {"the server's command": digest(others)}

    named = Template(repr([chosen, others])).get_identifiers()
    job_id = os.environ.get("SLURM_JOB_ID", "\0")
    facts = {
        f"variable {variable}": digest(value)
        for variable in named
        if (value := os.environ.get(variable)) and job_id not in value
        if not _HARMLESS_VARIABLE.fullmatch(variable)
    }
    given, others = options.parse(_words(os.path.expandvars(line)))
    served = [after for word, after in pairwise(others) if word == "serve"]
    loaded = str(given.get("model") or [*served, name][0])
    revision = given.get("revision")
    facts |= model.of_another_server(loaded, revision and str(revision), uses_this_cache=True)
    return Origin(facts | model.named_files(options.deciding(given) | {"": others}), settings)


def _words(line: str) -> list[str]:
    words = shlex.shlex(line.replace("\\\n", " "), posix=True, punctuation_chars=True)
    words.whitespace_split, words.commenters = True, ""
    try:
        return list(words)
    except ValueError:  # Bash knows more than shlex does.
        return line.split()


def _is_harmless(word: str) -> bool:
    variable, equals, _ = word.partition("=")
    return bool(equals and _HARMLESS_VARIABLE.fullmatch(variable))
