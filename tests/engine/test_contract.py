"""What the engine assumes of vLLM. When an upgrade fails one of these, it names what moved."""

import ast
import dataclasses
import functools
import inspect
import re
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import pytest
import torch
import vllm
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.core.sched.output import (
    CachedRequestData,
    GrammarOutput,
    NewRequestData,
    SchedulerOutput,
)
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu.pp_utils import PPHandler
from vllm.v1.worker.gpu_worker import Worker

import p2p.engine
from p2p.engine import steps
from p2p.engine.compat import kv_groups, patches, sampled, windows
from p2p.engine.compat.draft_model import DraftPasses
from p2p.engine.compat.sampled import RingPPHandler
from p2p.engine.leader import executor as executor_
from p2p.engine.leader.executor import RingExecutor
from p2p.engine.leader.scheduler import RingScheduler
from p2p.engine.speculation import drafter
from p2p.engine.stage.handoff import RingTransport, SharedTransport
from p2p.engine.stage.worker import StageWorker
from p2p.planning.pacing import max_depth
from p2p.protocol import options
from p2p.protocol.messages import Method

VLLM = Path(vllm.__file__).parent
ENGINE = Path(p2p.engine.__file__).parent
COMPAT = ENGINE / "compat"
RUNNER = "v1/worker/gpu/model_runner.py"

SPECULATION = "v1/worker/gpu/spec_decode"


def words(text):
    return set(text.split())


@functools.cache
def sources():
    files = VLLM.rglob("*.py")
    return {str(f.relative_to(VLLM)): f.read_text(encoding="utf-8") for f in files}


def found(pattern, hint, unless=()):
    """Each match in vLLM's files that hold `hint`, less those whose paths start with `unless`."""
    return {
        name
        for path, text in sources().items()
        if hint in text and not path.startswith(unless)
        for name in re.findall(pattern, text)
    }


def definition(path, dotted):
    node = ast.parse(sources()[path])
    for name in filter(None, dotted.split(".")):
        matches = [child for child in node.body if getattr(child, "name", None) == name]
        assert matches, f"vLLM's {path} no longer defines {dotted}"
        node = matches[-1]
    return node


def names_in(node):
    return {getattr(n, field, None) for n in ast.walk(node) for field in ("attr", "id", "name")}


# Where vLLM defines or reads each name that the engine replaces, or reads though it is not public.
SEAMS = [
    ("model_executor/layers/fused_moe/runner/moe_runner.py", "MoERunner", "select_experts"),
    ("v1/worker/gpu/sample/sampler.py", "Sampler.__init__", "thinking_budget_state"),
    (
        "v1/worker/gpu/sample/thinking_budget.py",
        "ThinkingBudgetState.__init__",
        "req_states reasoning_start_token_ids natural_reasoning_end_token_ids",
    ),
    ("v1/worker/gpu_worker.py", "Worker.execute_model", "_pp_transport recv send"),
    ("v1/worker/gpu_worker.py", "Worker.load_model", "_pp_transport"),
    ("v1/worker/gpu_worker.py", "Worker.determine_available_memory", "init_snapshot free_memory"),
    (
        "v1/worker/gpu_worker.py",
        "init_worker_distributed_environment",
        "init_distributed_environment ensure_model_parallel_initialized",
    ),
    ("v1/worker/worker_base.py", "WorkerWrapperBase.initialize_from_config", "global_rank"),
    ("v1/worker/worker_base.py", "WorkerWrapperBase.init_device", "_worker_extension_cls"),
    ("v1/engine/core.py", "EngineCore._initialize_kv_caches", "get_global_kv_cache_groups"),
    (
        "distributed/device_communicators/cuda_communicator.py",
        "CudaCommunicator.broadcast",
        "pynccl_comm",
    ),
    ("distributed/parallel_state.py", "GroupCoordinator.__init__", "mq_broadcaster"),
    ("distributed/device_communicators/shm_broadcast.py", "ShmRingBuffer.__del__", "is_creator"),
    ("distributed/parallel_state.py", "get_pp_group", "_PP"),
    ("platforms/interface.py", "Platform.update_block_size_for_backend", "_find_non_ssm_backends"),
    (
        "platforms/interface.py",
        "Platform._align_hybrid_block_size",
        "block_size mamba_block_size mamba_page_size_padded",
    ),
    (RUNNER, "GPUModelRunner.__init__", "PPHandler pp_handler req_states intermediate_tensors"),
    (RUNNER, "GPUModelRunner.update_pp_decode_requests", "postprocess_sampled"),
    ("v1/worker/gpu/states.py", "RequestState.__init__", "req_id_to_index prefill_len"),
    (
        RUNNER,
        "GPUModelRunner.sample_tokens",
        "speculator propose draft_tokens broadcast_drafts num_spec_tokens_to_schedule",
    ),
    (f"{SPECULATION}/rejection_sampler.py", "RejectionSampler._verify", "rejection_sample"),
    (f"{SPECULATION}/speculator.py", "DraftModelSpeculator", "draft_attn_layer_names"),
    (f"{SPECULATION}/speculator.py", "DraftModelSpeculator.sample_draft", "compute_draft_logits"),
    (
        f"{SPECULATION}/autoregressive/speculator.py",
        "AutoRegressiveSpeculator._multi_step_decode",
        "_decode",
    ),
    (
        "v1/core/sched/scheduler.py",
        "Scheduler.schedule",
        "_get_new_block_ids_to_zero allocate_slots",
    ),
    (
        f"{SPECULATION}/standalone_ar/speculator.py",
        "StandaloneARSpeculator._decode",
        "sample_draft",
    ),
    ("v1/worker/gpu/warmup.py", "_warmup_kernels", "_cap_num_warmup_reqs"),
    ("config/vllm.py", "VllmConfig", "max_concurrent_batches max_in_flight_tokens"),
    ("v1/engine/core.py", "EngineCore.__init__", "max_concurrent_batches scheduler"),
    ("v1/engine/core.py", "EngineCore.step_with_batch_queue", "should_schedule"),
    ("v1/engine/core_client.py", "InprocClient.__init__", "engine_core"),
    (
        "v1/core/sched/scheduler.py",
        "Scheduler.__init__",
        "max_num_scheduled_tokens max_num_active_reqs block_size current_step max_in_flight_tokens",
    ),
    (
        "v1/core/sched/scheduler.py",
        "Scheduler",
        "next_decode_eligible_step num_in_flight_tokens is_prefill_chunk get_request_counts",
    ),
    ("v1/core/sched/scheduler.py", "Scheduler", "_has_decode_awaiting_cadence kv_cache_manager"),
    ("v1/core/sched/scheduler.py", "Scheduler", "finished_req_ids reset_preempted_req_ids"),
    ("v1/core/sched/scheduler.py", "Scheduler._preempt_request", "num_stale_output_tokens"),
    ("v1/engine/core.py", "EngineCore.__init__", "step_fn batch_queue deferred_step"),
    ("v1/engine/core.py", "EngineCoreProc.__init__", "_perform_handshakes _deferred_inputs"),
    ("v1/engine/core.py", "EngineCoreProc.run_busy_loop", "_process_engine_step"),
    ("v1/engine/core.py", "EngineCoreProc._process_input_queue", "has_work input_queue"),
    (
        "v1/engine/core.py",
        "EngineCoreProc._handle_inputs_while_waiting",
        "_handle_inputs_while_waiting _INPUTS_HANDLED_DURING_STEP _handle_client_request",
    ),
    ("utils/argparse_utils.py", "FlexibleArgumentParser", "_actions"),
    ("entrypoints/launchers/app.py", "build_app", "init_entrypoints_middleware"),
    ("entrypoints/launchers/launcher.py", "serve_http", "state server add_signal_handler"),
    ("v1/core/sched/scheduler.py", "Scheduler", "_preempt_request _idle_step"),
    ("v1/core/block_pool.py", "BlockPool.__init__", "num_gpu_blocks blocks free_block_queue"),
    (RUNNER, "GPUModelRunner.execute_model", "update_pp_decode_requests model_state"),
    ("v1/worker/gpu/model_states/mamba_hybrid.py", "MambaHybridModelState", "prefix_caching"),
    ("model_executor/layers/rotary_embedding/__init__.py", "get_rope", "_ROPE_DICT"),
    (
        "model_executor/layers/fused_moe/runner/moe_runner.py",
        "register_layer_for_moe_forward_op",
        "static_forward_context static_all_moe_layers",
    ),
    ("model_executor/model_loader/base_loader.py", "BaseModelLoader.load_model", "create_model"),
    ("v1/core/block_pool.py", "BlockPool", "get_num_free_blocks"),
    ("distributed/parallel_state.py", "single_pp_stage", "_PP_SINGLE_STAGE"),
    (
        "model_executor/model_loader/default_loader.py",
        "DefaultModelLoader.load_weights",
        "get_all_weights counter_before_loading_weights",
    ),
]


@pytest.mark.parametrize(("path", "where", "names"), SEAMS, ids=[seam[1] for seam in SEAMS])
def test_vllm_still_uses_each_name_that_the_engine_leans_on(path, where, names):
    assert words(names) - names_in(definition(path, where)) == set()


def foreign_names(files):
    """The private attributes that these files use of other objects, or inherit from vLLM."""
    trees = [ast.parse(file.read_text()) for file in files]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    used = [n for n in nodes if isinstance(n, ast.Attribute) and re.match(r"_[^_]", n.attr)]
    own = {n.attr for n in used if isinstance(n.ctx, ast.Store) and ast.unparse(n.value) == "self"}
    own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    return {node.attr for node in used if ast.unparse(node.value) != "os"} - own


def test_each_private_name_that_the_engine_uses_has_a_contract():
    foreign = foreign_names(COMPAT.glob("*.py"))
    assert foreign
    assert foreign - words(" ".join(seam[2] for seam in SEAMS)) == set()


def test_no_private_name_of_vllms_is_used_outside_compat():
    others = set(ENGINE.rglob("*.py")) - set(COMPAT.glob("*.py"))
    assert foreign_names(others) == {"_actions", "_option_string_actions"}  # which are argparse's


def test_each_sampling_value_is_known_to_keep_a_state_or_not():
    """Windows of a request overlap only if the sampler would not notice."""
    stateless = """n temperature watermarking top_p top_k min_p seed stop stop_token_ids ignore_eos
        max_tokens min_tokens prompt_logprobs prompt_logprob_token_ids prompt_logprob_start
        flat_logprobs detokenize skip_special_tokens spaces_between_special_tokens output_kind
        include_stop_str_in_output stream_interval skip_clone output_text_buffer_length logit_bias
        allowed_token_ids skip_reading_prefix_cache repetition_detection
        routed_experts_prompt_start"""
    public = {name for name in vllm.SamplingParams.__struct_fields__ if name[0] != "_"}
    assert public == words(stateless) | set(windows.STATEFUL)


def test_a_draft_model_reads_of_a_batch_only_what_a_catching_up_piece_has():
    path = f"{SPECULATION}/standalone_ar/speculator.py"
    propose = definition(path, "StandaloneARSpeculator.propose")
    code = ast.unparse(propose) + ast.unparse(definition(path, "prepare_prefill_inputs"))
    given = set(re.findall(r"(\w+)=", inspect.getsource(DraftPasses._read)))
    assert set(re.findall(r"input_batch\.(\w+)", code)) - given == set()
    assert propose.args.args[2 + drafter._NUM_SAMPLED].arg == "num_sampled"


def test_drafts_are_verified_with_the_arguments_that_the_verifier_expects():
    stock = definition(f"{SPECULATION}/rejection_sampler_utils.py", "rejection_sample")
    expected = """target_logits draft_logits_cache draft_sampled cu_num_logits pos idx_mapping
        expanded_idx_mapping expanded_local_pos temperature seed num_speculative_steps
        synthetic_conditional_rates"""
    assert [argument.arg for argument in stock.args.args[:12]] == expected.split()


def test_the_world_and_group_sizes_are_passed_where_the_patches_replace_them():
    body = definition("v1/worker/gpu_worker.py", "init_worker_distributed_environment")
    calls = {ast.unparse(n.func): n for n in ast.walk(body) if isinstance(n, ast.Call)}
    world, groups = (
        calls["init_distributed_environment"],
        calls["ensure_model_parallel_initialized"],
    )
    assert not world.keywords and not groups.keywords
    assert [argument.attr for argument in (world.args[0], *groups.args[:2])] == [
        "world_size",
        "tensor_parallel_size",
        "pipeline_parallel_size",
    ]


@pytest.mark.parametrize(
    "ours", [RingPPHandler, RingTransport, SharedTransport, RingScheduler, RingExecutor]
)
def test_each_override_takes_as_many_arguments_as_the_method_it_replaces(ours):
    assert not inspect.isabstract(ours)
    for name, method in vars(ours).items():
        theirs = getattr(ours.__base__, name, None)
        if inspect.isfunction(method) and theirs and name != "__init__":
            inspect.signature(method).bind(*inspect.signature(theirs).parameters)


def test_vllm_reads_nothing_from_the_pipeline_group_that_a_stage_would_get_wrong():
    # Other transports, KV connectors and the CPU-only runner, none of which a stage uses.
    unused = (
        "benchmarks/",
        "distributed/pp_transport/",
        "distributed/kv_transfer/",
        "v1/worker/cpu/",
    )
    read = found(r"get_pp_group\(\)\s*\.(\w+)", "get_pp_group", unused)
    for path, text in sources().items():
        if "get_pp_group" in text and not path.startswith(unused):
            for alias in {"pp", "pp_group", *re.findall(r"(\w+) = get_pp_group\(\)\n", text)}:
                read |= set(re.findall(rf"\b{alias}\.(\w+)", text))
    place = set(vars(patches.StageGroup(None, 0, 2))) - {"_alone"}
    right_for_one_rank = words("graph_capture cpu_all_reduce_")
    only_where_we_stand_in = words("last_rank make_sibling_device_group")
    assert read == place | right_for_one_rank | only_where_we_stand_in


def test_the_handler_answers_all_that_vllm_asks_of_one_without_a_collective(monkeypatch):
    monkeypatch.setattr(sampled, "get_pp_group", lambda: SimpleNamespace(is_last_rank=False))
    handler = RingPPHandler(max_num_reqs=1, num_speculative_steps=0, device="cpu")
    assert list(inspect.signature(PPHandler).parameters) == list(
        inspect.signature(RingPPHandler).parameters
    )
    unused = ("v1/worker/cpu/", "benchmarks/", "distributed/pp_transport/")
    asked = found(r"pp_handler\.(\w+)", "pp_handler", unused)
    only_with_speculation = {"broadcast_drafts"}
    assert "receive" in asked
    for name in asked - only_with_speculation:
        member = getattr(handler, name)
        if inspect.ismethod(member):
            code = inspect.getsource(member)
            assert "torch.distributed" not in code, name
            assert [a for a in re.findall(r"self\.(\w+)", code) if not hasattr(handler, a)] == []


def calls_on_workers(node):
    return {
        ast.unparse(call.args[0]).strip("'")
        for call in ast.walk(node)
        if isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "collective_rpc"
    }


def test_every_call_that_the_engine_makes_at_start_up_is_on_the_closed_list():
    executor = definition("v1/executor/abstract.py", "Executor")
    through = {m.name: calls_on_workers(m) for m in executor.body if hasattr(m, "name")}
    core = definition("v1/engine/core.py", "EngineCore")
    methods = {m.name: m for m in core.body if hasattr(m, "name")}
    todo, seen, made = ["__init__", "get_supported_tasks", "reset_mm_cache"], set(), set()
    while todo:
        seen.add(name := todo.pop())
        text = ast.unparse(methods[name])
        made |= calls_on_workers(methods[name]) if name != "collective_rpc" else set()
        for used in re.findall(r"executor\.(\w+)", text):
            made |= through.get(used, set())
        todo += (set(re.findall(r"self\.(\w+)\(", text)) & methods.keys()) - seen
    # These need a KV connector or elastic EP, which a ring refuses; and `shutdown` is overridden.
    never = words("notify_kv_cache_ready get_kv_connector_handshake_metadata shutdown")
    assert "extend_kv_cache" in made
    assert made - never - set(get_args(Method)) == set(executor_._KNOWN_ANSWERS) - {
        "reset_encoder_cache"
    }


def test_a_stage_can_answer_every_call_on_the_closed_list():
    assert [m for m in get_args(Method) if not hasattr(StageWorker, m) | hasattr(Worker, m)] == [
        "configure",
        "set_key",
    ]


LEFT_OUT = {
    SchedulerOutput: {
        "multimodal input": "encoder_input_updates encoder_cache_events encoder_cache_epoch",
        "asynchronous scheduling": "has_structured_output_spec_decode",
        "connectors": "kv_connector_metadata has_sync_kv_loads has_pending_kv_transfers "
        "kv_connector_block_state aux_output_connector_metadata ec_connector_metadata "
        "kv_checksum_scheduled kv_checksums_to_send",
        "rank 0's own use": "iteration_details pending_structured_output_tokens",
    },
    NewRequestData: {"prompt embeddings": "prompt_embeds prompt_is_token_ids prompt_embeds_offset"},
    CachedRequestData: {},
    GrammarOutput: {},
    ModelRunnerOutput: {
        "pooling": "pooler_output",
        "adaptive verification": "num_drafted_tokens_per_req num_verified_tokens_per_req",
        "connectors": "kv_connector_output ec_connector_output aux_output_connector_output "
        "aux_dropped_objects",
        "an option that a ring refuses": "sampling_masks",
        "statistics": "num_nans_in_logits cudagraph_stats iteration_records",
    },
}


@pytest.mark.parametrize("kind", LEFT_OUT, ids=lambda kind: kind.__name__)
def test_each_field_of_a_step_and_its_output_is_carried_or_knowingly_left_out(kind):
    fields = [field.name for field in dataclasses.fields(kind)]
    ours = steps.DraftedOutput if kind is ModelRunnerOutput else kind
    [built] = [
        node
        for node in ast.walk(ast.parse(inspect.getsource(steps)))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == ours.__name__
    ]
    named = [keyword.arg for keyword in built.keywords if keyword.arg in fields]
    carried = [*fields[: len(built.args)], *named]
    assert sorted(fields) == sorted([*carried, *" ".join(LEFT_OUT[kind].values()).split()])


def test_every_option_that_the_ring_names_is_one_of_vllms():
    tables = [
        v for k, v in vars(options).items() if k.isupper() and isinstance(v, frozenset | dict)
    ]
    named = set().union(*tables)
    assert "dtype" in named
    assert named - {field.name for field in dataclasses.fields(EngineArgs)} == set()


@pytest.mark.parametrize("chunked", [True, False])
def test_sliding_windows_keep_blocks_for_what_can_be_in_flight_and_no_more(chunked):
    budget = 8192
    config = SimpleNamespace(
        parallel_config=SimpleNamespace(pipeline_parallel_size=2),
        num_speculative_tokens=0,
        cache_config=SimpleNamespace(block_size=16, mamba_block_size=None),
        scheduler_config=SimpleNamespace(
            max_num_batched_tokens=budget, max_num_seqs=256, enable_chunked_prefill=chunked
        ),
    )
    tokens = patches._max_in_flight_tokens(config)
    # vLLM's own two stages keep room for two full steps.
    assert budget < tokens <= 2 * budget if chunked else tokens == max_depth(2) * budget


def test_stages_of_different_sizes_share_their_kv_cache_groups():
    def stage(name, kv_heads):
        spec = AttentionSpec(16, num_kv_heads=kv_heads, head_size=8, dtype=torch.float32)
        return {
            f"{name}.full": FullAttentionManager.layer_config(spec),
            f"{name}.window": SlidingWindowManager.layer_config(spec, sliding_window=32),
        }

    config = SimpleNamespace(
        num_reprefillable_tokens=0,
        model_config=SimpleNamespace(supports_kv_cache_grouping=False),
        scheduler_config=SimpleNamespace(disable_hybrid_kv_cache_manager=False),
        cache_config=SimpleNamespace(get_resolved_kv_cache_layout=lambda: KVCacheLayout.LBHNC),
    )
    stages = [stage("a", 4), stage("b", 1)]
    layers = stages[0] | stages[1]
    assert [group.kv_cache_specs for group in kv_groups.group_layers(config, stages)] == [
        {name: layers[name].spec for name in (f"a.{kind}", f"b.{kind}")}
        for kind in ("full", "window")
    ]
    # Once vLLM finds these two by itself, ours can go.
    assert len(kv_groups.get_global_kv_cache_groups(config, stages)) == 4
