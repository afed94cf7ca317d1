"""Errors that a command reports as one message, with no traceback."""


class P2PError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""


class FatalError(P2PError):
    """A fault that starting the stage again would not mend, so that no other stage waits for it."""
