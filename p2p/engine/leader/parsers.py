"""Which of vLLM's parsers read a model's tool calls and its thinking.

A chat template shows the model how to write both, so its marks say more than the model's name.
"""

import logging
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from vllm.config import VllmConfig
from vllm.config.reasoning import ReasoningConfig
from vllm.parser import ParserManager
from vllm.reasoning import ReasoningParserManager
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.tool_parsers import ToolParserManager

log = logging.getLogger(__name__)

# The first whose pattern is in the template. These are regular expressions.
_TOOLS = {
    "openai": r"<\|channel\|>commentary",
    "seed_oss": r"<seed:tool_call>",
    "minimax_m2": r"<minimax:tool_call>",
    "kimi_k2": r"<\|tool_calls_section_begin\|>",
    "glm45": r"<tool_call>[^<]{0,80}\n[\s\S]{0,300}<arg_key>",
    "glm47": r"<arg_key>",
    "qwen3_coder": r"<tool_call>[\s\S]*<function=",
    "deepseek_v32": r"DSML",
    "deepseek_v3": r"tool▁calls▁begin[\s\S]*```json",
    "deepseek_v31": r"tool▁calls▁begin",
    "mistral": r"\[TOOL_CALLS\]",
    "llama4_pythonic": r"<\|python_start\|>",
    "llama3_json": r"<\|start_header_id\|>ipython",
    "gemma4": r"<\|tool_call>",
    "functiongemma": r"<start_function_call>",
    "granite": r"<\|tool_call\|>",
    "lfm2": r"<\|tool_call_start\|>|<\|tool_list_start\|>",
    "olmo3": r"<function_calls>",
    "apertus": r"<\|tools_prefix\|>",
    "cohere_command3": r"<\|START_ACTION\|>",
    "internlm": r"<\|action_start\|>",
    "hunyuan_a13b": r"<tool_calls>",
    "hermes": r"<tool_call>",
}
_OWN_MARKS = {
    "seed_oss": r"<seed:think>",
    "gemma4": r"<\|channel>thought",
    "mistral": r"\[THINK\]",
    "cohere_command3": r"<\|START_THINKING\|>",
}
# By the start of the model's type, for one that thinks between <think> and </think>.
_THINKING = {
    "qwen3": "qwen3",
    "glm4": "glm45",
    "deepseek_v3": "deepseek_v3",
    "nemotron": "nemotron_v3",
    "ernie": "ernie45",
    "hunyuan": "hunyuan_a13b",
    "smollm3": "qwen3",
}
# A parser with the name of one of these types suits only some of its models.
_MIXED_TYPES = ("mistral", "granite", "qwen3", "deepseek_v3", "olmo3", "lfm2", "mimo", "kimi_k2")


def for_tools(kind: str, template: str, known: Collection[str]) -> str | None:
    if kind in known and kind not in _MIXED_TYPES:
        return kind
    return next((name for name, marks in _TOOLS.items() if re.search(marks, template)), None)


def for_reasoning(kind: str, template: str, opening: str, known: Collection[str]) -> str | None:
    """`opening` is what the template puts before an answer.

    A parser would take all that a model says for thinking, if it is one that never thinks.
    """
    if own := next(
        (name for name, marks in _OWN_MARKS.items() if re.search(marks, template)), None
    ):
        return own
    has_switch = re.search(r"enable_thinking|\bthinking is (not )?defined", template)
    if not (has_switch or opening.rstrip().endswith("think>")):
        return None
    if kind in known and kind not in _MIXED_TYPES:
        return kind
    if not has_switch:
        return "deepseek_r1" if opening.rstrip().endswith("<think>") else None
    return next((name for start, name in _THINKING.items() if kind.startswith(start)), None)


def choose(config: VllmConfig, has_own_reasoning: bool) -> str | None:
    """Sets the reasoning parser in `config`, unless the user has. Returns the one for tools."""
    model = config.model_config
    tokenizer: Any = cached_tokenizer_from_config(model_config=model)
    kind, template, opening = model.hf_text_config.model_type, "", ""
    with suppress(Exception):  # A model may have no template, or one that wants more than this.
        template = tokenizer.get_chat_template(None, tools=[{}])
        question = [{"role": "user", "content": ""}]
        opening = tokenizer.apply_chat_template(
            question, tokenize=False, add_generation_prompt=True
        )

    def works(build: Callable[[], object]) -> bool:
        """A fine-tune may have kept its family's template, and not the tokens."""
        try:
            build()
        except (TypeError, ValueError, RuntimeError) as error:
            log.debug("not using a parser: %s", error)
            return False
        return True

    tools = for_tools(kind, template, ToolParserManager.list_registered())
    if tools and not works(
        lambda: ParserManager.get_parser(tools, None, True, tokenizer=tokenizer)
    ):
        tools = None
    thinking = for_reasoning(kind, template, opening, ReasoningParserManager.list_registered())
    if thinking and not (has_own_reasoning or config.structured_outputs_config.reasoning_parser):
        reasoning = ReasoningConfig(reasoning_parser=thinking)
        if works(lambda: reasoning.initialize_token_ids(model)):
            config.structured_outputs_config.reasoning_parser = thinking
            config.reasoning_config = reasoning
            log.info("telling thinking from answers with vLLM's %s parser", thinking)
    return tools
