"""The compilers that vLLM runs on a GPU, each tried before any weights are fetched.

Triton cannot start without a C compiler. FlashInfer and DeepGEMM build their kernels with nvcc, and
vLLM does without them if it finds none. It crashes if it finds one that does not work.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, distribution
from importlib.util import find_spec
from pathlib import Path

from p2p.errors import P2PError
from p2p.machine import devices, nvml

DEFAULT_CUDA_HOME = Path("/usr/local/cuda")
_MIN_RELEASE = (12, 9)  # for DeepGEMM, and for FlashInfer on the RTX 50 series
_NEEDS_CUBINS = 10  # the compute capability of the B200 and its kin

# The first thing that Triton does on a GPU. It keeps the result, and this starts no CUDA context.
_BUILD_LAUNCHER = """
from triton.backends.nvidia import driver
print(driver.libcuda_dirs()[0], flush=True)
driver.CudaUtils()
"""
_KERNEL = """
#if !__has_include(<curand_kernel.h>)
#error the toolkit has no curand_kernel.h
#endif
#include <cmath>
__global__ void root(float* x) { *x = std::sqrt(*x); }
"""
_INSTALL_COMPILER = "Install gcc and g++ (`apt install build-essential`, `module load gcc`)"


@dataclass(frozen=True)
class Toolchain:
    description: str
    warnings: tuple[str, ...]  # each a cause in one sentence, and then its fix


class _Unusable(Exception):
    pass


def cache_root() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("VLLM_CACHE_ROOT") or caches / "vllm").expanduser()


def prepare() -> Toolchain | None:
    """Sets CUDA_HOME and PATH for this process and its children. None with no NVIDIA GPU."""
    if devices.runs_on_cpu() or os.environ.get("VLLM_TARGET_DEVICE") == "cpu" or not nvml.visible():
        return None
    # It is not on the PATH after `uv tool install`, or when p2p is run by its full name.
    if not shutil.which("ninja"):
        path = os.environ.get("PATH", os.defpath)
        os.environ["PATH"] = os.pathsep.join([path, sysconfig.get_path("scripts")])
    driver, warnings = _try_triton()
    try:
        home = _choose_toolkit(driver)
        description = "nvcc {}.{} in {}".format(*_release(home), home)
        os.environ["CUDA_HOME"] = str(home)
    except _Unusable as cause:
        description = "FlashInfer's precompiled kernels"
        _hide_nvcc()
        if not find_spec("flashinfer_jit_cache"):
            os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")
            warnings.append(
                f"FlashInfer's and DeepGEMM's kernels cannot be built: {cause}. vLLM uses others "
                "where it has them. Put that right, or run `vllm download-kernels`."
            )
    majors = {gpu.capability[0] for _, gpu in nvml.visible().values()}
    if _NEEDS_CUBINS in majors and not find_spec("flashinfer_cubin"):
        warnings.append(
            "on this GPU vLLM downloads kernels from NVIDIA as it starts. With no internet here, "
            "first run `vllm download-kernels` in this environment from a machine that has it."
        )
    return Toolchain(description, tuple(warnings))


def _try_triton() -> tuple[Path, list[str]]:
    """The driver's library, and any trouble that may not stop vLLM, which moves Triton's cache."""
    done = _run([sys.executable, "-P", "-c", _BUILD_LAUNCHER])
    if not done.stdout:
        raise P2PError(
            f"Triton cannot find the driver's libcuda.so.1: {_cause(done)}. Set "
            "TRITON_LIBCUDA_PATH to its folder."
        )
    driver = Path(done.stdout.splitlines()[0], "libcuda.so.1")
    if done.returncode == 0:
        return driver, []
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not (compiler and shutil.which(compiler)):
        lack = f"CC is {compiler}, which is no program" if compiler else "there is no C compiler"
        raise P2PError(
            f"{lack}, and vLLM needs one on a GPU. {_INSTALL_COMPILER}, or name one in CC."
        )
    if "Python.h" in _cause(done):
        python = sysconfig.get_python_version()
        raise P2PError(
            f"this Python has no Python.h, which vLLM needs on a GPU. Install it (`apt install "
            f"python{python}-dev`), or use a Python of uv's (`uv sync --managed-python`)."
        )
    if "CalledProcessError" in done.stderr:
        raise P2PError(
            f"{compiler} cannot build Triton's launcher: {_cause(done)}. {_INSTALL_COMPILER}, or "
            "name another compiler in CC."
        )
    return driver, [f"Triton did not start: {_cause(done)}. See that TRITON_CACHE_DIR is yours."]


def _choose_toolkit(driver: Path) -> Path:
    """The machine's, which may know newer systems than ours, unless it is old or broken."""
    for program in ("ninja", _cxx()[0]):
        if not shutil.which(program):
            raise _Unusable(f"there is no {program} on the PATH")
    workspace = os.environ.get("FLASHINFER_WORKSPACE_BASE") or Path.home()
    for folder in (sys.prefix, workspace):
        if " " in str(folder):  # FlashInfer does not quote paths
            raise _Unusable(f"there is a space in {folder}")
    theirs = _machines_toolkit()
    is_recent = _release(theirs) >= _MIN_RELEASE
    with suppress(_Unusable):
        if is_recent:
            return _tried(theirs)
    try:
        return _tried(_own_toolkit(driver))
    except _Unusable:
        with suppress(_Unusable):
            if not is_recent:
                return _tried(theirs)
        raise


def _machines_toolkit() -> Path:
    """Where vLLM, FlashInfer and DeepGEMM look."""
    if named := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return Path(named)
    return Path(nvcc).parent.parent if (nvcc := shutil.which("nvcc")) else DEFAULT_CUDA_HOME


def _own_toolkit(driver: Path) -> Path:
    """NVIDIA's wheels, laid out as a toolkit: they lack `lib64`, and the names that `-l` takes."""
    try:
        wheel = distribution("nvidia-cuda-nvcc")
    except PackageNotFoundError:
        raise _Unusable("the package nvidia-cuda-nvcc is not installed") from None
    root = Path(str(wheel.locate_file(f"nvidia/cu{wheel.version.partition('.')[0]}")))
    links = {name: root / name for name in ("bin", "include", "nvvm")}
    for library in (*sorted(root.glob("lib/lib*")), driver):
        links[f"lib64/{re.sub(r'[.]so[.].*', '.so', library.name)}"] = library
    return _folder_of(links)


def _hide_nvcc() -> None:
    """The headers stay, for kernels that are built with NVRTC."""
    theirs = _machines_toolkit()
    with suppress(_Unusable):
        if shutil.which(theirs / "bin/nvcc"):
            os.environ["CUDA_HOME"] = str(_folder_of({"include": theirs / "include"}))


def _folder_of(links: dict[str, Path]) -> Path:
    """Named for its contents, since machines with different drivers may share a cache."""
    digest = hashlib.sha256(repr(links).encode()).hexdigest()[:12]
    folder = cache_root().absolute() / "p2p" / f"cuda-{digest}"
    try:
        for name, target in links.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                (folder / name).symlink_to(target.absolute())
    except OSError as error:
        raise _Unusable(f"cannot write to {folder} ({error.strerror})") from None
    return folder


def _tried(home: Path) -> Path:
    """Compiles and links a kernel as FlashInfer would."""
    if " " in str(home):
        raise _Unusable(f"there is a space in {home}")
    nvcc = os.environ.get("FLASHINFER_NVCC") or f"{home}/bin/nvcc"
    host = ["-ccbin", os.environ["CC"]] if "CC" in os.environ else []
    flags = [*host, "-std=c++17", "-Xcompiler=-fPIC", *_flags("FLASHINFER_EXTRA_CUDAFLAGS")]
    libraries = [f"-L{home}/lib64", f"-L{home}/lib64/stubs", "-lcudart", "-lcuda"]
    libraries += _flags("FLASHINFER_EXTRA_LDFLAGS")
    with tempfile.TemporaryDirectory(prefix="p2p-") as folder:
        source, code, library = (f"{folder}/kernel.{suffix}" for suffix in ("cu", "o", "so"))
        Path(source).write_text(_KERNEL)
        for command in (
            [nvcc, *flags, "-c", source, "-o", code],
            [*_cxx(), code, "-shared", *libraries, "-o", library],
        ):
            if (done := _run(command)).returncode != 0:
                raise _Unusable(f"{Path(command[0]).name} said: {_cause(done)}")
    return home


def _release(home: Path) -> tuple[int, int]:
    found = re.search(r"release (\d+)\.(\d+)", _run([f"{home}/bin/nvcc", "--version"]).stdout)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def _cxx() -> list[str]:
    return _flags("CXX") or ["c++"]


def _flags(variable: str) -> list[str]:
    return os.environ.get(variable, "").split()


def _run(command: list[str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        return subprocess.CompletedProcess(command, 127, "", str(error))


def _cause(done: subprocess.CompletedProcess[str]) -> str:
    """A compiler's first error, or a traceback's, as part of a sentence."""
    found = re.search(r"^\S*ld: .*|\berror\b.*|^\w+Error: .*", done.stderr, re.MULTILINE)
    line = found[0] if found else done.stderr.strip() or f"exit code {done.returncode}"
    return " ".join(line.split())[:300].replace(". ", "; ").rstrip(".!")
