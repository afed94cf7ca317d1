"""Puts our functions in the place of vLLM's."""

import pkgutil
import sys
from collections.abc import Mapping
from typing import Any

# vLLM's own functions, by "module:name".
originals: dict[str, Any] = {}


def swap(replacements: Mapping[str, Any]) -> None:
    """Replaces each "module:name", also where vLLM has imported it by name. Safe to repeat.

    vLLM's `register_kernels` does as much, but walks every module of every package.
    """
    fresh = {name: pkgutil.resolve_name(name) for name in replacements if name not in originals}
    originals.update(fresh)
    by_identity = {id(original): replacements[name] for name, original in fresh.items()}
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("vllm."):
            names = vars(module)
            names.update({k: by_identity[id(v)] for k, v in names.items() if id(v) in by_identity})
