"""Lets a plain completion run until it ends, as a chat does.

vLLM's server has no way to ask for that: it takes null for 16, and refuses more than there is
room for.
"""

from typing import Any

from vllm.entrypoints.openai.completion import protocol, serving

from p2p.data.sampling import NO_LIMIT


def install() -> None:
    length, tokenizing = serving.get_max_tokens, protocol.CompletionRequest.build_tok_params

    def get_max_tokens(context: int, asked: int | None, *args: Any, **options: Any) -> int:
        return length(context, None if asked == NO_LIMIT else asked, *args, **options)

    def build_tok_params(request: Any, config: Any) -> Any:
        if request.max_tokens == NO_LIMIT:
            request = request.model_copy(update={"max_tokens": 1})
        return tokenizing(request, config)

    serving.get_max_tokens = get_max_tokens
    protocol.CompletionRequest.build_tok_params = build_tok_params
