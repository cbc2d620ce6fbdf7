"""Find the CUDA toolkit and the NCCL that suit a CUDA build of PyTorch."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from hvtrain.cli.install_horovod.machine import Torch, major_minor, output_of
from hvtrain.errors import InputError

NCCL_LIBRARY = "libnccl.so.2"
_SYSTEM_PREFIX = Path("/usr")


@dataclass(frozen=True)
class Cuda:
    home: Path
    version: tuple[int, ...]
    nccl_include: Path
    nccl_lib: Path


def find_cuda(torch: Torch) -> Cuda | None:
    """None for a CPU build of PyTorch. For a CUDA build, Horovod can't do without a toolkit."""
    if torch.cuda is None:
        return None
    major = major_minor(torch.cuda)[0]
    toolkits = {home: _toolkit_version(home) for home in _toolkit_candidates(torch.cuda)}
    for home, version in toolkits.items():
        if version[:1] == (major,):
            return Cuda(home, version, *_find_nccl(torch, home))
    others = [f"{home} is CUDA {version[0]}" for home, version in toolkits.items() if version]
    raise InputError(
        f"torch {torch.version} needs a CUDA {major} toolkit to build Horovod, and "
        f"{others[0] if others else 'none was found'}. Install one and set CUDA_HOME, or install "
        "a CPU build of torch, or launch with torchrun, which needs no Horovod."
    )


def _toolkit_candidates(wanted: str) -> list[Path]:
    for variable in ("HOROVOD_CUDA_HOME", "CUDA_HOME"):
        if named := os.environ.get(variable):
            return [Path(named).absolute()]
    nvcc = shutil.which("nvcc")
    on_path = [Path(nvcc).resolve().parent.parent] if nvcc else []
    return [*on_path, _SYSTEM_PREFIX / f"local/cuda-{wanted}", _SYSTEM_PREFIX / "local/cuda"]


def _toolkit_version(home: Path) -> tuple[int, ...]:
    # The headers tell a real toolkit from a folder that only holds a wrapper around nvcc.
    if not any(home.glob("include/cuda_runtime.h")) and not any(
        home.glob("targets/*/include/cuda_runtime.h")
    ):
        return ()
    banner = output_of([str(home / "bin/nvcc"), "--version"]) or ""
    return major_minor(banner.partition("release")[2])


def _find_nccl(torch: Torch, toolkit: Path) -> tuple[Path, Path]:
    # PyTorch's own copy comes first: once torch is imported, that is the one in the process.
    named = os.environ.get("HOROVOD_NCCL_HOME")
    bundled = torch.site_packages / "nvidia/nccl"
    for home in [bundled, *([Path(named).absolute()] if named else []), toolkit, _SYSTEM_PREFIX]:
        libraries = [*home.glob(f"lib*/{NCCL_LIBRARY}"), *home.glob(f"lib/*-gnu/{NCCL_LIBRARY}")]
        if libraries and (home / "include/nccl.h").exists():
            return home / "include", libraries[0].parent
    raise InputError(
        "Building Horovod for CUDA needs NCCL. Install it (apt-get install libnccl-dev), or set "
        "HOROVOD_NCCL_HOME to the folder that holds its include/ and lib/."
    )
