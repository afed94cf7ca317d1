"""One stage with no ring runs on vLLM's own executor. This readies the workers that it spawns."""

import multiprocessing
import os
from collections.abc import Mapping
from typing import Any

from p2p.engine import environment, loader
from p2p.engine.compat import verify
from p2p.errors import P2PError
from p2p.node.process import kill_on_close
from p2p.shards.locate import StageWeights


def engine_options(weights: StageWeights, options: Mapping[str, Any]) -> dict[str, Any]:
    if (options.get("tensor_parallel_size") or 1) == 1:
        return {}
    if not loader.is_plain_folder(weights):
        raise P2PError(
            "one stage with --tensor-parallel-size needs a whole model in one folder, with its "
            "JSON files in UTF-8. Give the original model, or use several stages."
        )
    ours = f"{__name__}.{Extension.__name__}"
    return {"worker_extension_cls": options.get("worker_extension_cls", ours)}


class Extension:
    """vLLM mixes this into its worker's class."""

    speculative_config: Any

    def init_worker_extension(self) -> None:
        # vLLM's workers notice that their parent has gone only when they wait for work.
        if (parent := multiprocessing.parent_process()) is not None:
            kill_on_close(parent.sentinel, os.getpid())
            if not parent.is_alive():
                os._exit(1)
        environment.prepare_worker()
        if self.speculative_config is not None:
            verify.verify_by_sampling()
