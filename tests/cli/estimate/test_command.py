"""`p2p estimate` as users run it."""

import json
import re
import shlex
import subprocess
import sys

import pytest

from tests.cli.estimate.configs import QWEN, QWEN_FILE, ROOT

TWO_CARDS = ["--devices", "rtx4090,rtx4090"]
EXAMPLES = re.findall(
    r"^\$ uv run p2p estimate ((?:.*\\\n)*.*)\n([^`]*)```",
    (ROOT / "docs/plan.md").read_text(),
    re.MULTILINE,
)


def test_the_manual_shows_what_the_command_prints(command, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert len(EXAMPLES) == 1
    for arguments, shown in EXAMPLES:
        assert command(*shlex.split(arguments.replace("\\\n", " "))) == shown


def test_the_manuals_table_of_links_is_current(values):
    rows = re.findall(r"^\| `(--rtt [0-9].*)` \|(.*)\|$", (ROOT / "docs/plan.md").read_text(), re.M)
    assert rows
    setups = [(QWEN_FILE, "rtx4090"), (QWEN_FILE.with_name("llama-3.1-405b-fp8.json"), "4xh100")]
    for flags, cells in rows:
        speeds = [
            values("--model", model, "--devices", device, "--stages", 2, *flags.split())["speed"]
            for model, device in setups
        ]
        shown = [float(cell.replace(",", "")) for cell in cells.split("|")]
        assert shown == pytest.approx([speed["tokens_per_s"] for speed in speeds], rel=0.01), flags


def test_a_model_that_does_not_fit_is_an_answer_and_says_what_is_short(command, values):
    one_card = ["--model", QWEN_FILE, "--devices", "RTX-4090"]
    assert re.search(r"no: rank 0 lacks 7\.\d GiB", command(*one_card))
    assert (values(*one_card)["fits"], values(*one_card)["speed"]) == (False, None)
    too_long = command("--model", QWEN_FILE, *TWO_CARDS, "--prompt-tokens", 200_000)
    assert "one request has 200,256" in too_long


def test_a_smaller_card_gets_fewer_layers_unless_the_cut_is_given(values):
    mixed = ["--model", QWEN_FILE, "--devices", "12:1008:165, rtx4090"]
    assert values(*mixed)["fits"]
    assert values(*mixed)["layers"][0] < 13
    assert not values(*mixed, "--layers", "20,20")["fits"]


def test_a_context_that_does_not_fit_is_pointed_out(command):
    assert "--max-model-len" in command(
        "--model", QWEN_FILE, "--devices", "20:900:70", "--stages", 2
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_and_a_file_give_the_same_however_it_was_saved(command, tmp_path, encoding):
    nested = {"architectures": QWEN["architectures"], "text_config": QWEN}
    (tmp_path / "config.json").write_text(json.dumps(nested, indent=1), encoding, newline="\r\n")
    expected = command("--model", QWEN_FILE, *TWO_CARDS)
    assert command("--model", tmp_path, *TWO_CARDS) == expected
    assert command("--model", tmp_path / "config.json", *TWO_CARDS) == expected


def test_a_hub_name_is_read_from_the_cache(values, smol):
    by_name = values("--model", "HuggingFaceTB/SmolLM2-135M-Instruct", *TWO_CARDS)
    assert by_name == values("--model", smol, *TWO_CARDS)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"hidden_size": None}, 'does not give "hidden_size"'),
        ({"intermediate_size": "17408"}, '"intermediate_size" is'),
        ({"vocab_size": 10**400}, '"vocab_size" is'),
        ({"num_experts": 8}, "num_experts_per_tok"),
        ({"moe_experts": 8}, 'does not give "num_experts"'),
        ({"block_configs": [{}] * 40}, '("block_configs"), so its sizes must come from'),
        ({"quantization_config": {"quant_method": "fp8"}, "expert_dtype": "fp4"}, "or several"),
        ({"mamba_d_state": 16}, "recurrent layers"),
        ({"quantization_config": {"quant_method": "new"}}, "cannot read"),
        ({"quantization_config": {"quant_method": "awq", "bits": 0}}, "cannot read"),
        ({"quantization_config": "fp8"}, "cannot read"),
    ],
)
def test_a_config_that_cannot_be_estimated_is_refused_by_name(command, tmp_path, changes, said):
    path = tmp_path / "mine.json"
    path.write_text(json.dumps(QWEN | changes))
    error = command("--model", path, *TWO_CARDS, fails=True)
    assert said in error
    assert str(path) in error


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--devices", "rtx9999"], "one of rtx3090"),
        (["--devices", "24:0:100"], "above zero"),
        (["--devices", "0xh100"], "from 1 to 64"),
        (["--stages", 3], "--devices names 2"),
        (["--devices", "h100", "--stages", 10**8], "up to 16 stages"),
        (["--layers", "20,21"], "adds up to 41"),
        (["--layers", "20,10,10"], "for 3 stages, not 2"),
        (["--rtt", "nan"], "expected a number"),
        (["--requests", 0], "from 1 to"),
        (["--model", "absent.json"], "there is no file"),
    ],
)
def test_bad_arguments_are_refused(command, arguments, said):
    assert said in command("--model", QWEN_FILE, *TWO_CARDS, *arguments, fails=True)


def test_this_machines_cpu_is_measured_without_torch_in_the_command_itself(smol):
    script = (
        "import sys; from p2p.cli.main import main; status = main(sys.argv[1:]);"
        "sys.exit(status or not {'torch', 'vllm'}.isdisjoint(sys.modules))"
    )
    arguments = ["estimate", "--model", smol, "--devices", "cpu,cpu", "--json"]
    found = json.loads(subprocess.check_output([sys.executable, "-c", script, *arguments]))
    assert found["layers"][0] > found["layers"][1]
    assert found["speed"]["tokens_per_s"] > 0


def test_as_a_pool_it_leaves_out_the_devices_that_would_not_help(command, values):
    flags = ["--model", QWEN_FILE, "--devices", "rtx3090,h100,rtx3090", "--rtt", 40, "--pool"]
    found = values(*flags, "--requests", 1)
    assert (found["layers"], found["spares"]) == ([40], ["rtx3090", "rtx3090"])
    assert len(values(*flags[:3], "rtx3090,rtx3090,rtx3090", "--pool")["layers"]) == 3
    assert "Leave out --layers" in command(*flags, "--layers", "10,20,10", fails=True)
