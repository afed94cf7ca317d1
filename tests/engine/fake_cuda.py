"""A one-GPU machine for vLLM's CUDA platform and its base worker, made of host memory.

Importing this changes torch and vLLM for good, so only the processes of `rings` import it.
vLLM takes its CUDA branches throughout, but every tensor is a CPU tensor, Triton kernels are
interpreted, and a CUDA graph is a recording of torch calls on fixed buffers.
"""

import contextlib
import ctypes
import mmap
import os
import sys
import threading
import types

os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
os.environ |= {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_AOT_COMPILE": "0"}

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.interpreter import speed_up_interpreter

MIB = 1 << 20
# vLLM keeps 1 GiB out of an extensible KV cache.
TOTAL = 1024 * MIB + 64 * MIB
_COMPILED_OPS = [
    "cutlass_scaled_mm_supports_block_fp8",
    "cutlass_scaled_mm_supports_fp8",
    "gelu_tanh_and_mul",
    "silu_and_mul",
]


class Device:
    """This process's view of the GPU. `ledger` holds the bytes in use by each process on it."""

    ledger = [0]  # noqa: RUF012
    slot = 0
    waits = []  # noqa: RUF012  the name of each thread that waited for an event
    replays = 0

    @classmethod
    def allocate(cls, size):
        cls.ledger[cls.slot] += size
        if sum(cls.ledger) > TOTAL:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    @classmethod
    def memory_info(cls, device=None):
        return TOTAL - sum(cls.ledger), TOTAL


def _returning(value):
    return lambda *args, **kwargs: value


class Stream(contextlib.nullcontext):
    device = torch.device("cpu")
    wait_stream = wait_event = synchronize = _returning(None)

    def __init__(self, *args, **kwargs):
        super().__init__()


class Event:
    __init__ = record = wait = _returning(None)
    elapsed_time = _returning(0.0)

    def synchronize(self):
        Device.waits.append(threading.current_thread().name)


class Graph(TorchDispatchMode):
    """Like a real graph, a replay runs no model code, and sees only the buffers it captured."""

    def __init__(self):
        super().__init__()
        self._calls = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        from vllm import forward_context

        self._context = forward_context._forward_context or getattr(self, "_context", None)
        result = function(*args, **(kwargs or {}))
        self._calls.append((function, args, kwargs or {}, result))
        return result

    def replay(self):
        from vllm.forward_context import override_forward_context

        Device.replays += 1
        with override_forward_context(self._context):
            for function, args, kwargs, result in self._calls:
                again = function(*args, **kwargs)
                for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


class VmmDriver:
    """The driver calls behind the extensible KV cache."""

    dlpack_device_type = 1  # the CPU
    ensure_context = unusable_runtime_reason = uint8_tensor = _returning(None)
    map = unmap = set_access = free_reserved = _returning(None)
    granularity = _returning(2 * MIB)

    def __init__(self):
        self._reservations = []

    def reserve(self, size):
        self._reservations.append(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
        return ctypes.addressof(ctypes.c_char.from_buffer(self._reservations[-1]))

    def create(self, size, *args):
        Device.allocate(size)
        return size

    def release(self, handle):
        Device.allocate(-handle)


class _Overlay:
    """A module, with some of its names replaced."""

    def __init__(self, module, **instead):
        self.__dict__ |= instead | {"_module": module}

    def __getattr__(self, name):
        return getattr(self._module, name)


def _fake_torch():
    import torch._dynamo  # it takes note of the real functions on import

    for module in (torch.cuda, torch.accelerator):
        for name in ("synchronize", "empty_cache", "reset_peak_memory_stats", "set_stream"):
            setattr(module, name, _returning(None))
        for name in ("memory_reserved", "memory_allocated", "max_memory_allocated"):
            setattr(module, name, _returning(0))
        module.memory_stats = _returning({})
        module.current_stream = _returning(Stream())
    accelerator, cuda = torch.accelerator, torch.cuda
    accelerator.get_memory_info = Device.memory_info
    accelerator.device_count = _returning(1)
    accelerator.set_device_index = _returning(None)
    accelerator.current_device_index = _returning(0)
    torch.Event = cuda.Event = Event
    torch.Stream = cuda.Stream = cuda.stream = Stream
    cuda.CUDAGraph = Graph
    cuda.graph = lambda graph, *args, **kwargs: graph
    cuda.is_current_stream_capturing = _returning(False)
    cuda.set_per_process_memory_fraction = _returning(None)
    cuda.memory.get_allocator_backend = _returning("host")
    cuda.get_device_capability = _returning((8, 0))
    cuda.get_device_name = _returning("Imaginary GPU")
    cuda.get_device_properties = _returning(
        types.SimpleNamespace(total_memory=TOTAL, is_integrated=False, multi_processor_count=4)
    )
    torch.Tensor.record_stream = _returning(None)


def _fake_platform():
    for name in ("vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa2_C"):
        sys.modules[name] = types.ModuleType(name)
    # Layers look these up, and with custom ops off never call them.
    for name in _COMPILED_OPS:
        setattr(torch.ops._C, name, _returning(False))
    torch.ops._C.weak_ref_tensor = lambda tensor: tensor
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class Platform(NonNvmlCudaPlatform):
        device_name = device_type = "cpu"
        dispatch_key = "CPU"
        dist_backend = "gloo"
        import_kernels = classmethod(_returning(None))
        is_pin_memory_available = classmethod(_returning(False))
        is_confidential_compute = classmethod(_returning(False))
        device_count = classmethod(_returning(1))
        graph_pool_handle = _returning((0, 1))

        @classmethod
        def get_default_ir_op_priority(cls, config):
            from vllm.config.kernel import IrOpPriorityConfig

            return IrOpPriorityConfig.with_default(["native"])

    vllm.platforms._current_platform = Platform()


def _fake_triton():
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpretedFunction

    speed_up_interpreter()
    launch = InterpretedFunction.run

    def launch_on_a_copy(kernel, *args, grid, **kwargs):
        # Mamba's grid function writes to the arguments, which only the interpreter would notice.
        sized = (lambda arguments: grid(dict(arguments))) if callable(grid) else grid
        return launch(kernel, *args, grid=sized, **kwargs)

    InterpretedFunction.run = launch_on_a_copy
    Autotuner._bench = _returning([0.0] * 3)
    Autotuner.check_disk_cache = lambda tuner, key, configs, measure: measure()


def _fake_kernels():
    """What can be neither interpreted nor imported without a driver."""
    import vllm.compilation.passes
    from vllm.model_executor.warmup.jit_warmup import JitWarmupRegistry
    from vllm.triton_utils import tl
    from vllm.v1.attention.backends import triton_attn
    from vllm.v1.worker.gpu.sample import sampler, states
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler

    class NoInductorPasses:
        configure = add = _returning(None)

    passes = types.ModuleType("vllm.compilation.passes.pass_manager")
    passes.PostGradPassManager = NoInductorPasses
    sys.modules[passes.__name__] = vllm.compilation.passes.pass_manager = passes
    JitWarmupRegistry.warmup = tl.debug_barrier = _returning(None)
    sampler.get_num_nans = lambda logits: logits.isnan().sum(-1, dtype=torch.int32)
    rejection_sampler.get_num_nans = sampler.get_num_nans
    sampler.apply_top_k_top_p = lambda logits, *args, **kwargs: logits  # the tests are greedy
    states.apply_top_k_top_p = sampler.apply_top_k_top_p
    triton_attn.NUM_PAR_SOFTMAX_SEGMENTS = 2  # not 16, since they are interpreted one by one


def _fake_device():
    from vllm.model_executor.models import registry
    from vllm.utils import extensible_tensor, vmm_driver
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker import utils as worker_utils

    registry._run_in_subprocess = lambda function: function()
    vmm_driver.get_vmm_driver = extensible_tensor.get_vmm_driver = _returning(VmmDriver())
    gpu_worker.vmm_unavailable_reason = _returning(None)
    gpu_worker.torch = _Overlay(torch, device=_returning(torch.device("cpu")))
    on_cuda = extensible_tensor.ExtensibleTensor.__init__
    extensible_tensor.ExtensibleTensor.__init__ = lambda self, size, device, **kwargs: on_cuda(
        self, size, "cuda:0", **kwargs
    )

    init_device, load_model = gpu_worker.Worker.init_device, gpu_worker.Worker.load_model
    allocate_kv = worker_utils._allocate_kv_cache_buffer

    def init_cuda_device(worker):
        worker.device_config.device_type = "cuda"
        init_device(worker)

    def load_and_charge(worker):
        load_model(worker)
        Device.allocate(sum(weight.nbytes for weight in worker.get_model().parameters()))

    def allocate_and_charge(size, device):
        Device.allocate(size)
        return allocate_kv(size, device)

    gpu_worker.Worker.init_device = init_cuda_device
    gpu_worker.Worker.load_model = load_and_charge
    worker_utils._allocate_kv_cache_buffer = allocate_and_charge


_fake_torch()
_fake_platform()
_fake_triton()
_fake_kernels()
_fake_device()
