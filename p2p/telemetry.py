"""Turns off what libraries report to their makers, here and in every program started from here."""

import os

_OFF = {
    "VLLM_NO_USAGE_STATS": "1",
    # Also the reports that hf_xet sends on each transfer.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # `datasets` would send the name of each dataset, even a private one, to a bucket on S3.
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "WANDB_ERROR_REPORTING": "false",
}


def turn_off() -> None:
    """Call it before those libraries are imported. A value that the user has set stands."""
    for name, value in _OFF.items():
        os.environ.setdefault(name, value)
