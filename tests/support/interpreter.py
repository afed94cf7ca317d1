"""Makes Triton's interpreter quicker, with the same results."""

import dataclasses

from triton.runtime import interpreter


def speed_up_interpreter():
    # Half of its time goes on overflow checks, whose result it drops unless `debug` is set.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    _patch_language_once_a_launch()


def _patch_language_once_a_launch():
    """It patches all of `triton.language` anew whenever a kernel calls a function, even `cdiv`."""
    patch, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes = {}

    def patch_once(function):
        # What gets patched depends only on the names in the function's module.
        module = id(function.__globals__)
        if module not in scopes:
            scopes[module] = patch(function)
        return scopes[module]

    def launch_unpatched(executor, *args, **kwargs):
        scopes.clear()
        try:
            return launch(executor, *args, **kwargs)
        finally:
            scopes.clear()

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_unpatched
