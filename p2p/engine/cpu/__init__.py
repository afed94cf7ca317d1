"""A vLLM platform plugin that runs the official wheel on a machine with no GPU."""


def platform_plugin() -> str | None:
    return None
