"""Checks a config, its model and its data as a job would meet them."""

import re
from dataclasses import replace
from pathlib import Path

from p2p.batch.runs import fixed, leaks, model, server_flags
from p2p.batch.runs.folder import load_config
from p2p.data.checks import Findings, check


def validate(config_file: Path, num_samples: int | None = None, sample_seed: int = 0) -> Findings:
    config = load_config(config_file)
    leaks.refuse_secrets(config, config_file)
    if udf := config.data.udf_file:
        leaks.refuse_secrets_in(udf)
    if config.output_path:
        fixed.check_outside_input(config, config.path(config.output_path), "output_path")
    with config.as_in_a_job():
        server_flags.check_start(config)
        found = model.inspect(config)
        data = replace(config.data, num_samples=num_samples, sample_seed=sample_seed)
        tokenizer = str(found.folder) if found.folder else None
        findings = check(data, found.max_length, tokenizer, found.trusts_code)

    if config.inference_server_command and not found.folder:
        findings.notes.append(
            f"{config.model} is no folder here and is not in the cache. Jobs work offline, so "
            "download it if the server needs it."
        )
    findings.notes += [
        f"env_vars.{name} holds a command, which stays text. Use env_activation_command to run it."
        for name, text in config.env_vars.items()
        if re.search(r"(?<!\\)\$\(|`", text or "")
    ]
    if config.is_own_pipeline and not config.gpus(1):
        findings.notes.append("gres_per_node asks for no GPU.")
    if config.num_inference_servers > (config.num_data_shards or config.num_inference_servers):
        findings.notes.append("There are more replicas than parts, so some will never start.")
    return findings
