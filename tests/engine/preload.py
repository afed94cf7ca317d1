"""What the server of `rings` does once, so that no stage has to."""

import tests.engine.stage_process  # isort: skip  # noqa: F401

import gc

import tilelang.jit.kernel  # noqa: F401  vLLM's JIT monitor imports it

# vLLM collects garbage many times as it starts, and would go through every import each time.
gc.freeze()
gc.unfreeze = lambda: None
