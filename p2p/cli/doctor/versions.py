"""Whether what is installed is what this release pins."""

import platform
import re
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, requires, version

from p2p.cli.doctor.findings import Finding, failed, ok, warning

# Their private names are used, so no other version can be expected to work.
_STRICT = ("vllm", "iroh")
_REINSTALL = "Run `uv sync` in the checkout, or install p2p-vllm again."


def installed(name: str) -> str | None:
    """Without a build's suffix, such as +cu130."""
    try:
        return version(name).partition("+")[0]
    except PackageNotFoundError:
        return None


def check_versions() -> Iterator[Finding]:
    shown = [f"{name} {installed(name)}" for name in ("p2p-vllm", "vllm", "torch", "iroh")]
    wrong = []
    for requirement in requires("p2p-vllm") or []:
        pin = re.fullmatch(r"([\w.-]+)==([\w.]+)", requirement)
        if pin and (found := installed(pin[1])) != pin[2]:
            report = failed if found is None or pin[1] in _STRICT else warning
            text = f"{pin[1]} is {found or 'missing'}, and this release needs {pin[2]}"
            wrong.append(report("versions", text, _REINSTALL))
    yield from wrong or [ok("versions", f"{', '.join(shown)}, Python {platform.python_version()}")]
