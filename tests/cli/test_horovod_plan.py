"""Which Horovod gets built for which machine."""

import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from packaging.version import Version

from hvtrain.cli.install_horovod import cuda, machine
from hvtrain.cli.install_horovod.machine import Torch
from hvtrain.cli.install_horovod.patches import Patch
from hvtrain.cli.install_horovod.plan import Plan
from hvtrain.cli.install_horovod.shortcuts import shortcuts_for
from hvtrain.errors import InputError
from tests.cli.fake_tools import write_tool

CPU_TORCH = Torch("2.13.0+cpu", "abc", None, Path("site-packages"))
CPU_PLAN = Plan(CPU_TORCH, "Open MPI 4.1.4", None)


@pytest.fixture(autouse=True)
def tools(tmp_path, monkeypatch):
    """An empty machine. What a test writes into the returned folder is on its PATH."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for name in ["CUDA_HOME", "HOROVOD_CUDA_HOME", "HOROVOD_NCCL_HOME", "HOROVOD_WITHOUT_MPI"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(cuda, "_SYSTEM_PREFIX", tmp_path / "usr")
    monkeypatch.setattr(sys, "executable", str(tmp_path / "venv/bin/python"))
    return tmp_path / "bin"


@pytest.fixture
def cuda_torch(tmp_path):
    return Torch("2.14.1+cu130", "abc", "13.0", tmp_path / "site-packages")


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def make_toolkit(home, release):
    write_tool(home / "bin/nvcc", f"echo 'Cuda compilation tools, release {release}, V1.2.3'")
    touch(home / "include/cuda_runtime.h")
    return home


def make_nccl(home, lib="lib"):
    touch(home / "include/nccl.h")
    touch(home / lib / "libnccl.so.2")
    return home


def test_torch_is_described_as_it_describes_itself():
    found = machine.find_torch()
    assert (found.version, found.cuda) == (torch.__version__, torch.version.cuda)
    assert found.site_packages / "torch" == Path(torch.__file__).parent


@pytest.mark.parametrize(
    ("version", "standard"),
    [("2.11.0", 17), ("2.13.0+cpu", 17), ("2.14.1+cu130", 20), ("3.0.0a0+git1234", 20)],
)
def test_both_cmake_files_get_the_standard_that_torch_demands(version, standard):
    plan = replace(CPU_PLAN, torch=replace(CPU_TORCH, version=version))
    files = [p.file for p in plan.patches if p.new == f"set(CMAKE_CXX_STANDARD {standard})"]
    assert files == ["CMakeLists.txt", "horovod/torch/CMakeLists.txt"]


def test_a_patch_changes_only_its_own_text(tmp_path):
    (tmp_path / "file").write_text("one two three")
    Patch("file", "two", "2").apply(tmp_path)
    assert (tmp_path / "file").read_text() == "one 2 three"


@pytest.mark.parametrize("text", [None, "other", "old old"])
def test_a_patch_without_exactly_one_place_fails(tmp_path, text):
    if text:
        (tmp_path / "file").write_text(text)
    with pytest.raises(InputError, match="does not apply: Horovod's file"):
        Patch("file", "old", "new").apply(tmp_path)


@pytest.mark.parametrize("mpi", ["Open MPI 4.1.4", None])
def test_horovodrun_knows_its_controllers_without_asking_the_extension(mpi, tmp_path):
    launcher = tmp_path / "horovod/runner/launch.py"
    touch(launcher)
    launcher.write_text(
        "def run_controller():\n"
        "    # keep logic in sync with is_gloo_used(...)\n"
        "    return mpi_built(verbose=False), gloo_built(verbose=False)\n"
    )
    for patch in shortcuts_for(replace(CPU_PLAN, mpi=mpi)):
        if tmp_path / patch.file == launcher:
            patch.apply(tmp_path)
    assert runpy.run_path(str(launcher))["run_controller"]() == (mpi is not None, True)


def test_builds_that_cannot_replace_each_other_have_different_versions():
    plans = [
        CPU_PLAN,
        replace(CPU_PLAN, mpi=None),
        replace(CPU_PLAN, mpi="Open MPI 5.0.0"),
        replace(CPU_PLAN, torch=replace(CPU_TORCH, version="2.13.1+cpu")),
        replace(CPU_PLAN, torch=replace(CPU_TORCH, commit="def")),
        replace(CPU_PLAN, cuda=cuda.Cuda(Path(), (13, 0), Path(), Path())),
        replace(CPU_PLAN, cuda=cuda.Cuda(Path(), (13, 1), Path(), Path())),
        replace(CPU_PLAN, targets={"HOROVOD_BUILD_ARCH_FLAGS": "-mavx"}),
    ]
    assert len({plan.version for plan in plans}) == len(plans)
    # If pip respelled one, an installed build would never be recognised.
    assert all(str(Version(plan.version)) == plan.version for plan in plans)


def test_another_environment_with_the_same_torch_shares_the_build():
    elsewhere = replace(CPU_PLAN, torch=replace(CPU_TORCH, site_packages=Path("elsewhere")))
    assert elsewhere.version == CPU_PLAN.version


def test_stray_horovod_settings_do_not_reach_the_build():
    plan = replace(CPU_PLAN, mpi=None, targets={"HOROVOD_BUILD_ARCH_FLAGS": "-mavx"})
    stray = {"HOROVOD_GPU_OPERATIONS": "NCCL", "HOROVOD_WITH_MPI": "1"}
    environment = plan.build_environment(stray | {"CXX": "g++-13"})
    assert not stray.keys() & environment.keys()
    assert environment["HOROVOD_WITHOUT_MPI"] == environment["HOROVOD_WITH_GLOO"] == "1"
    assert (environment["CXX"], environment["HOROVOD_BUILD_ARCH_FLAGS"]) == ("g++-13", "-mavx")


def test_mpi_needs_its_launcher_and_its_headers_and_can_be_switched_off(tools, monkeypatch):
    write_tool(tools / "mpicc", "exit 0")
    assert machine.find_mpi() is None
    write_tool(tools / "mpirun", "echo 'mpirun (Open MPI) 4.1.4'")
    assert machine.find_mpi() == "mpirun (Open MPI) 4.1.4"
    monkeypatch.setenv("HOROVOD_WITHOUT_MPI", "1")
    assert machine.find_mpi() is None
    monkeypatch.delenv("HOROVOD_WITHOUT_MPI")
    write_tool(tools / "mpicc", "echo 'mpi.h: No such file or directory' >&2; exit 1")
    assert machine.find_mpi() is None


def test_a_missing_compiler_or_make_gets_a_remedy(tools):
    with pytest.raises(InputError, match=r"C\+\+ compiler.*apt-get install build-essential"):
        machine.require_compiler()
    write_tool(tools / "c++", "echo 'c++ 12.2.0'")
    with pytest.raises(InputError, match=r"needs make.*apt-get install build-essential"):
        machine.require_compiler()


def test_the_remedy_for_an_old_cmake_works_without_activating_the_environment(tools):
    write_tool(tools / "cmake", "echo 'cmake version 3.9.6'")
    with pytest.raises(InputError, match="pip install --upgrade cmake"):
        machine.find_cmake()
    from_pip = write_tool(Path(sys.executable).with_name("cmake"), "echo 'cmake version 4.1.0'")
    assert machine.find_cmake() == str(from_pip)


def test_a_cpu_torch_ignores_a_toolkit(tmp_path):
    make_toolkit(tmp_path / "usr/local/cuda", "13.0")
    assert cuda.find_cuda(CPU_TORCH) is None


def test_a_cuda_torch_builds_with_its_own_nccl_and_the_real_toolkit(tmp_path, tools, cuda_torch):
    toolkit = make_toolkit(tmp_path / "usr/local/cuda", "13.0")
    write_tool(tools / "nvcc", f'exec {toolkit}/bin/nvcc "$@"')
    make_nccl(tmp_path / "usr")
    bundled = make_nccl(cuda_torch.site_packages / "nvidia/nccl")

    plan = Plan(cuda_torch, None, cuda.find_cuda(cuda_torch))
    environment = plan.build_environment({"PATH": "/bin"})

    assert environment["HOROVOD_GPU_OPERATIONS"] == "NCCL"
    assert environment["HOROVOD_CUDA_HOME"] == environment["CUDA_HOME"] == str(toolkit)
    assert environment["PATH"] == f"{toolkit}/bin:/bin"
    assert environment["HOROVOD_NCCL_INCLUDE"] == str(bundled / "include")
    assert environment["HOROVOD_NCCL_LIB"] == str(bundled / "lib")
    edits = " ".join(patch.new for patch in plan.patches)
    assert "CMAKE_CUDA_STANDARD 17" in edits
    assert "$ORIGIN/../../nvidia/nccl/lib" in edits


def test_a_cuda_torch_without_a_toolkit_gets_a_remedy(cuda_torch):
    with pytest.raises(InputError, match=r"CUDA 13 toolkit.*none was found.*set CUDA_HOME"):
        cuda.find_cuda(cuda_torch)


def test_a_named_toolkit_of_another_major_version_is_refused(tmp_path, monkeypatch, cuda_torch):
    make_toolkit(tmp_path / "usr/local/cuda", "13.0")
    monkeypatch.setenv("CUDA_HOME", str(make_toolkit(tmp_path / "old", "12.4")))
    with pytest.raises(InputError, match=r"CUDA 13 toolkit.*old is CUDA 12"):
        cuda.find_cuda(cuda_torch)


def test_the_system_nccl_serves_a_torch_that_brings_none(tmp_path, cuda_torch):
    make_toolkit(tmp_path / "usr/local/cuda-13.0", "13.0")
    with pytest.raises(InputError, match="HOROVOD_NCCL_HOME"):
        cuda.find_cuda(cuda_torch)
    make_nccl(tmp_path / "usr", "lib/x86_64-linux-gnu")
    assert cuda.find_cuda(cuda_torch).nccl_lib == tmp_path / "usr/lib/x86_64-linux-gnu"
