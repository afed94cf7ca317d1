"""Whether the Hub takes this machine's token."""

from collections.abc import Iterator

import httpx2
import huggingface_hub as hf
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers

from p2p.cli.doctor.findings import Finding, failed, ok, skipped, warning
from p2p.shards.hub import PROBE_TIMEOUT_S, hub_errors


def check_token() -> Iterator[Finding]:
    if not hf.get_token():
        yield ok("token", "none, which public models do not need")
    elif constants.is_offline_mode():
        yield skipped("token", "set, but HF_HUB_OFFLINE forbids asking the Hub about it")
    else:
        with hub_errors("the token"):
            yield _ask_the_hub()


def _ask_the_hub() -> Finding:
    # The client's own `whoami` has no timeout, and a closed network may never answer.
    url = f"{constants.ENDPOINT}/api/whoami-v2"
    try:
        answer = hf.get_session().get(url, headers=build_hf_headers(), timeout=PROBE_TIMEOUT_S)
        if answer.status_code == 200:
            return ok("token", "the Hub accepts it")
        if answer.status_code == 401:
            return failed(
                "token",
                "the Hub rejects it",
                "Set HF_TOKEN to a current token, or unset it and run `hf auth logout`.",
            )
        trouble = f"HTTP {answer.status_code}"
    except httpx2.HTTPError as error:
        trouble = type(error).__name__  # its text can quote the token
    return warning(
        "token",
        f"not checked, since the Hub is out of reach ({trouble})",
        "With no internet, copy the model here and set HF_HUB_OFFLINE=1.",
    )
