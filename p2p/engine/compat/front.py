"""Where the product reaches into vLLM's HTTP server, and its handling of requests."""

import secrets
from collections.abc import Callable
from typing import Any

from vllm.v1.engine.input_processor import InputProcessor


def check_requests_with(check: Callable[[Any, Any], None]) -> None:
    """`check` takes each request of this process's engines, and the config."""
    process_inputs = InputProcessor.process_inputs

    def process_and_check(processor: InputProcessor, *args: Any, **kwargs: Any) -> Any:
        request = process_inputs(processor, *args, **kwargs)
        check(request, processor.vllm_config)
        return request

    InputProcessor.process_inputs = process_and_check


def hide_request_ids() -> None:
    """vLLM's own id for a request starts with the one that its client chose."""

    def assign(request: Any) -> None:
        request.external_req_id, request.request_id = request.request_id, secrets.token_hex(8)

    InputProcessor.assign_request_id = staticmethod(assign)


def wrap_middleware(extend: Callable[[Any, Any, Callable[[], None]], None]) -> None:
    """`extend` takes the arguments, the app, and a function that adds vLLM's own middleware."""
    from vllm.entrypoints.launchers import app

    add = app.init_entrypoints_middleware
    app.init_entrypoints_middleware = lambda args, built, *more: extend(
        args, built, lambda: add(args, built, *more)
    )
