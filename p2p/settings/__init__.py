"""A node's settings. Flags, variables, config keys and their reference all come from `declared`."""

from p2p.settings.declared import DEFAULT_MODEL, Settings, variable
from p2p.settings.sources import load_settings

__all__ = ["DEFAULT_MODEL", "Settings", "load_settings", "variable"]
