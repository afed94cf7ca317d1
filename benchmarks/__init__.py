"""Studies, speed targets and emulated stages. They run from a checkout."""
