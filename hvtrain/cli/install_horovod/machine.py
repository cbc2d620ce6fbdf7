"""What this machine offers a build: PyTorch, MPI, a compiler and CMake."""

import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from hvtrain.errors import InputError

_OLDEST_CMAKE = (3, 18)  # the first that knows CUDA's C++17
_PROBE_SECONDS = 60


@dataclass(frozen=True)
class Torch:
    version: str
    commit: str  # tells apart source builds that share a version
    cuda: str | None
    site_packages: Path


def find_torch() -> Torch:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise InputError("Horovod is built against PyTorch, which is missing: pip install torch")
    package = Path(spec.origin).parent
    # Importing torch takes seconds; this one file says all that is needed.
    facts = runpy.run_path(str(package / "version.py"))
    if facts.get("hip"):
        raise InputError("Horovod can't be built for a ROCm PyTorch here; launch with torchrun.")
    return Torch(facts["__version__"], facts["git_version"], facts["cuda"], package.parent)


def find_mpi() -> str | None:
    """The name and version of an MPI that can both compile and launch, if there is one."""
    if os.environ.get("HOROVOD_WITHOUT_MPI") == "1":
        return None
    # Debian ships the compiler wrapper and the headers in different packages.
    if output_of(["mpicc", "-E", "-x", "c", "-"], stdin="#include <mpi.h>\n") is None:
        return None
    banner = output_of(["mpirun", "--version"])
    return " ".join(banner.splitlines()[:2]).strip() if banner else None


def require_pip() -> None:
    if importlib.util.find_spec("pip") is None:
        raise InputError(f"This environment has no pip. Run: {sys.executable} -m ensurepip")


def require_compiler() -> None:
    remedy = "Install it with: apt-get install build-essential (or dnf install gcc-c++ make)"
    if output_of([*(os.environ.get("CXX") or "c++").split(), "--version"]) is None:
        raise InputError(f"Building Horovod needs a C++ compiler. {remedy}")
    if shutil.which("make") is None:
        raise InputError(f"Building Horovod needs make. {remedy}")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        raise InputError(f"Building Horovod needs Python's headers: apt-get install {package}")


def find_cmake() -> str:
    # pip puts its CMake beside Python, which is not on PATH unless the environment is active.
    for cmake in (str(Path(sys.executable).with_name("cmake")), "cmake"):
        banner = output_of([cmake, "--version"])
        if banner and major_minor(banner) >= _OLDEST_CMAKE:
            return cmake
    raise InputError(
        f"Building Horovod needs CMake {_OLDEST_CMAKE[0]}.{_OLDEST_CMAKE[1]} or newer. "
        f"Install it with: {sys.executable} -m pip install --upgrade cmake"
    )


def major_minor(text: str) -> tuple[int, ...]:
    """The first version number in `text`; empty, and so older than any, if it has none."""
    match = re.search(r"(\d+)\.(\d+)", text)
    return tuple(map(int, match.groups())) if match else ()


def output_of(command: list[str], stdin: str = "") -> str | None:
    """What a tool prints, or None if it is missing or fails."""
    try:
        return subprocess.run(
            command, input=stdin, capture_output=True, text=True, check=True, timeout=_PROBE_SECONDS
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return None
