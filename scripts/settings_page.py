"""Writes docs/settings.md from the settings' declarations."""

from pathlib import Path

from p2p.settings import Settings, declared

PAGE = Path(__file__).parents[1] / "docs/settings.md"

_HEAD = """\
# Settings

<!-- Written by scripts/settings_page.py. -->

These are the settings of `generate.py` and `p2p serve`. A flag, with `-` or `_`, beats a variable,
which beats `.env` in the working folder, which beats the `--config` file. A variable is `P2P_` and
the flag's name, such as `P2P_MAX_TOKENS`, unless another is shown. Under `srun`, the rank, size
and local rank default to SLURM's. `HF_HOME`, `HF_TOKEN` and `VLLM_API_KEY` are variables only.

A config is YAML or JSON with the flags' names as keys, and `engine_args` for `--engine-arg`, as in
[examples/generate.yaml](../examples/generate.yaml). In it, as in a batch's or a fleet's, a value
means what was typed: `0123` is text where text is wanted, `5e-2` is a number, and `yes` is true
only for a switch. With its aliases written out, a file may be 256 KiB long and 32 deep.
"""


def _row(name: str) -> str:
    field, shown = Settings.model_fields[name], declared.shown(name)
    flag = f"`{f'--{name} '.replace('_', '-')}{shown.value}".strip() + "`"
    if shown.value is None:
        flag = "`--engine-arg NAME=VALUE`" if name == "engine_args" else f"`{name}`, with no flag"
    variable = f", `{shown.variable}`" if shown.variable else ""
    default = f" (default: {field.default})" if field.default else ""
    return f"| {flag}{variable} | {field.description}{default} |"


def page() -> str:
    parts = [_HEAD]
    for group in declared.GROUPS:
        parts += [f"## {group.title.capitalize()}\n", *[f"{group.about}\n"] * bool(group.about)]
        rows = ["| Setting | Meaning |", "| --- | --- |", *map(_row, group.names)]
        parts.append("\n".join(rows) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
