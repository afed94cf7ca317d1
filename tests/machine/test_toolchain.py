"""Real Triton, gcc and nvcc, on machines that each lack something. Only the driver is faked."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from p2p.engine.failures import explain
from p2p.errors import P2PError
from p2p.machine import toolchain
from tests.support.gpus import driver, gpus  # noqa: F401
from tests.support.ranks import Ranks

pytestmark = pytest.mark.system

COMPILERS = ("gcc", "c++", "as", "ld", "which")


@pytest.fixture
def machine(gpus, tmp_path, monkeypatch):  # noqa: F811
    """A GPU, no CUDA toolkit, and on the PATH only these programs."""
    monkeypatch.setattr(toolchain, "DEFAULT_CUDA_HOME", tmp_path / "absent")
    for name in ("CC", "CXX"):
        monkeypatch.delenv(name, raising=False)

    def install(*programs, **variables):
        (tmp_path / "bin").mkdir()
        for name in programs:
            (tmp_path / "bin" / name).symlink_to(shutil.which(name))
        gpus("l", PATH=tmp_path / "bin", **variables)

    return install


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def toolkit(folder, release, status):
    """One whose nvcc makes an empty object, or fails."""
    compile_nothing = 'for out; do :; done; gcc -xc -c /dev/null -o "$out"'
    script(
        folder / "bin/nvcc",
        f'[ "$1" = --version ] && echo "release {release}, V" && exit\n'
        f"{compile_nothing}; exit {status}",
    )
    (folder / "lib64").mkdir()
    for name in ("libcudart.so", "libcuda.so"):
        (folder / "lib64" / name).write_text("/* an empty linker script */")
    return folder


def test_with_no_toolkit_and_no_ninja_those_of_our_environment_are_used(machine, driver):  # noqa: F811
    machine(*COMPILERS, CUDA_HOME="/a/runtime/with/no/nvcc")
    assert toolchain.prepare().warnings == ()
    home = Path(os.environ["CUDA_HOME"])
    assert (home / "bin/nvcc").resolve().is_relative_to(Path(sys.prefix).resolve())
    assert (home / "lib64/libcuda.so").samefile(driver / "libcuda.so.1")
    assert Path(shutil.which("ninja")).parent == Path(sysconfig.get_path("scripts"))


@pytest.mark.parametrize(
    ("release", "status", "is_used"),
    [
        ("13.1", 0, True),
        pytest.param("13.1", 1, False, marks=pytest.mark.slow),
        pytest.param("11.5", 0, False, marks=pytest.mark.slow),
    ],
)
def test_the_machines_toolkit_is_used_unless_it_is_old_or_broken(
    machine, tmp_path, release, status, is_used
):
    theirs = toolkit(tmp_path / "cuda", release, status)
    machine(*COMPILERS, CUDA_HOME=theirs)
    assert toolchain.prepare().warnings == ()
    assert (os.environ["CUDA_HOME"] == str(theirs)) == is_used


def test_an_nvcc_that_cannot_build_is_hidden_from_vllm(machine, tmp_path):
    no_cpp = script(
        tmp_path / "cc", 'case "$*" in *c++*) echo "error: no cc1plus" >&2; exit 1; esac; gcc "$@"'
    )
    machine(*COMPILERS, CUDA_HOME=toolkit(tmp_path / "cuda", "13.1", 1), CC=no_cpp)
    (warning,) = toolchain.prepare().warnings
    assert "cannot be built: nvcc said: error: no cc1plus. " in warning
    assert not Path(os.environ["CUDA_HOME"], "bin/nvcc").exists()


def test_a_launcher_that_triton_built_earlier_needs_no_compiler(machine, tmp_path):
    machine("gcc", "as", "ld")
    toolchain.prepare()
    (tmp_path / "bin/gcc").unlink()
    (warning,) = toolchain.prepare().warnings
    assert "there is no c++ on the PATH" in warning


def test_a_python_with_no_headers_is_named(machine, tmp_path):
    headers = f"-I{sysconfig.get_path('include')}"
    without = f'for a; do shift; [ "$a" = "{headers}" ] || set -- "$@" "$a"; done; gcc "$@"'
    machine(*COMPILERS, CC=script(tmp_path / "cc", without), TRITON_CACHE_DIR=tmp_path)
    with pytest.raises(P2PError, match=r"has no Python\.h.* python3\.\d+-dev"):
        toolchain.prepare()


@pytest.mark.parametrize(
    "command",
    [
        ["generate", "--rank=1", "--world-size=2"],
        pytest.param(["generate", "--stages=2"], marks=pytest.mark.slow),
        pytest.param(["serve", "--port=0"], marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_a_stage_with_no_c_compiler_says_so_before_it_loads_weights(
    machine, tmp_path, gpt2, command
):
    machine(TRITON_CACHE_DIR=tmp_path)
    with Ranks(tmp_path) as ranks:
        stage = ranks.start(
            *command, f"--model={gpt2}", script=None, env={"CUDA_VISIBLE_DEVICES": 0}
        )
        assert "there is no C compiler, and vLLM needs one on a GPU" in stage.fails()
        assert "loading layers" not in stage.log


BUILD_WITH_FLASHINFER = """
import pathlib, sys
from flashinfer.jit.core import gen_jit_spec
from vllm.utils.flashinfer import has_flashinfer

source = pathlib.Path(sys.argv[1], "answer.cu")
source.write_text('''
#include <cuda_runtime.h>
#include <tvm/ffi/function.h>
__global__ void kernel() {}
int version() { int found; cudaRuntimeGetVersion(&found); return found; }
TVM_FFI_DLL_EXPORT_TYPED_FUNC(version, version);
''')
print(has_flashinfer(), gen_jit_spec("answer", [source]).build_and_load().version())
"""


@pytest.mark.slow
def test_flashinfer_builds_and_loads_a_module_with_our_toolkit(machine, tmp_path):
    machine(*COMPILERS, FLASHINFER_WORKSPACE_BASE=tmp_path, FLASHINFER_CUDA_ARCH_LIST="8.9")
    toolchain.prepare()
    done = subprocess.run(
        [sys.executable, "-c", BUILD_WITH_FLASHINFER, tmp_path],
        env=os.environ | {"FAKE_GPUS": ""},
        capture_output=True,
        text=True,
    )
    assert done.stdout.split()[-2:] == ["True", "13000"], done.stderr


def test_a_kernel_that_cannot_be_downloaded_names_the_command_that_fetches_it():
    error = AssertionError("Failed to get checksums.txt from fmha/trtllm-gen/checksums.txt")
    assert "Run `vllm download-kernels`" in str(explain(1, "starting", error))
