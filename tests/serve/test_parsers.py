"""Which parsers a chat template leads to. The templates are made up, with each family's marks."""

import json
import shutil

import pytest
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager

from p2p.engine.leader import parsers
from tests.support.ranks import Ranks
from tests.support.serving import Server

TOOLS, THINKING = ToolParserManager.list_registered(), ReasoningParserManager.list_registered()


def test_vllm_has_every_parser_that_we_name():
    assert set(parsers._TOOLS) <= set(TOOLS)
    assert {*parsers._OWN_MARKS, *parsers._THINKING.values(), "deepseek_r1"} <= set(THINKING)


@pytest.mark.parametrize(
    ("kind", "template", "parser"),
    [
        ("qwen3", '<tool_call>\n{"name": ...}', "hermes"),
        ("llama", '<tool_call>\n{"name": ...}', "hermes"),
        ("qwen3_moe", "<tool_call>\n<function=name>", "qwen3_coder"),
        ("llama", "<|start_header_id|>ipython<|end_header_id|>", "llama3_json"),
        ("glm4_moe", "<tool_call>{name}\n<arg_key>", "glm45"),
        ("glm4_moe", "<tool_call>{name}<arg_key>", "glm47"),
        ("deepseek_v3", "<|tool_calls_section_begin|>", "kimi_k2"),
        ("mistral", "[INST]", None),
        ("seed_oss", "", "seed_oss"),
    ],
)
def test_tools(kind, template, parser):
    assert parsers.for_tools(kind, template, TOOLS) == parser


@pytest.mark.parametrize(
    ("kind", "template", "opening", "parser"),
    [
        ("qwen3", "{% if enable_thinking is false %}<think>", "assistant\n", "qwen3"),
        ("qwen3", "{{ content.split('</think>')[-1] }}", "assistant\n", None),
        ("qwen2", "<think>", "assistant<think>\n", "deepseek_r1"),
        ("glm4_moe", "enable_thinking", "<|assistant|>", "glm45"),
        ("llama", "", "", None),
    ],
)
def test_only_a_model_that_thinks_gets_a_reasoning_parser(kind, template, opening, parser):
    assert parsers.for_reasoning(kind, template, opening, THINKING) == parser


@pytest.mark.slow
def test_a_ring_parses_thinking_and_tool_calls_with_no_flags(model, tmp_path):
    from transformers import AutoTokenizer

    folder = shutil.copytree(model("qwen3"), tmp_path / "qwen3")
    saved = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    for mark in (
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
    ):  # in place of the last tokens
        number = vocabulary.pop("".join(saved["model"]["merges"].pop()))
        vocabulary[mark] = number
        saved["added_tokens"].append(
            saved["added_tokens"][0] | {"id": number, "content": mark, "special": False}
        )
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    template = "{# enable_thinking <tool_call> #}{{ messages[-1].content }}<think>"
    (folder / "chat_template.jinja").write_text(template)
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    script = AutoTokenizer.from_pretrained(folder).encode(
        f"hm</think>{call}", add_special_tokens=False
    )

    with Ranks(tmp_path) as ranks:
        flags = [
            "--port",
            0,
            "--logits-processors",
            "tests.support.scripted:Scripted",
            "--stages",
            2,
        ]
        server = Server(ranks.start("serve", folder, *flags, script=None))
        ask = {"model": server.model, "messages": [{"role": "user", "content": "hi"}]}
        tool = {"type": "function", "function": {"name": "f"}}
        replay = {"vllm_xargs": {"script": [*script, 2]}}
        [choice] = server.client.chat.completions.create(
            **ask, tools=[tool], extra_body=replay
        ).choices
        assert (choice.message.reasoning, choice.message.tool_calls[0].function.name) == ("hm", "f")
        budget = {"thinking_token_budget": 3, "return_token_ids": True, "ignore_eos": True}
        [choice] = server.client.chat.completions.create(
            **ask, max_tokens=8, extra_body=budget
        ).choices
        assert choice.token_ids[3] == vocabulary["</think>"]
