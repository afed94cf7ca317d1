"""Errors that a command reports as one message, with no traceback."""


class P2PError(Exception):
    """Something that the user can put right. The message names the cause and the fix."""
