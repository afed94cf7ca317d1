"""A leader as of a large model: it holds one layer at each end, and audits one layer at a time."""

import runpy

import numpy as np

from p2p.node.pool import auditor
from p2p.planning.search import Search

allowed, auditor.SLICE_BYTES = Search.allowed, 0


def allowed_one_layer(search, ground, number, *load):
    table = allowed(search, ground, number, *load)
    return np.tril(table, 1) if number in ground.ends else table


Search.allowed = allowed_one_layer
runpy.run_module("benchmarks.eager", run_name="__main__")
