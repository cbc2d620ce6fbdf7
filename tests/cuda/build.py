"""Make .venv/cuda: PyTorch's CUDA build and a Horovod for it, over the stand-in.

Run it with .venv's Python, whose other packages the new environment shares. It repeats only the
steps whose sources have changed.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

TORCH = "2.14.1"
CUDA_MAJOR = 13  # which that release was built with

SOURCES = Path(__file__).resolve().parent
ENVIRONMENT = Path(sys.prefix) / "cuda"
PYTHON = ENVIRONMENT / "bin/python"
PACKAGES = Path(sysconfig.get_path("purelib", vars={"base": ENVIRONMENT}))
LIBRARIES = PACKAGES / "torch/lib"
RUNTIME = LIBRARIES / "libstandin.so"
OPERATORS = LIBRARIES / "libstandin_operators.so"

COMPILE = ["g++", "-std=c++20", "-fPIC", "-shared"]
START_UP = "\n__import__('cuda_standin').start()\n"
NVIDIA_SYMBOL = re.compile(r" U ((?:cu[a-zA-Z]|__cuda|nccl|nv[a-zA-Z])\w*)(?:@(\S+))?")
NVIDIA_LIBRARY = re.compile(r"\(NEEDED\).*\[(lib(?:cu|nccl|nv).*)\]")
NCCL_INVALID_USAGE = 5


def find_toolkit():
    """Exits with what to install, if anything is missing."""
    for tool in ("g++", "nm", "readelf"):
        if shutil.which(tool) is None:
            sys.exit(f"The CUDA stand-in needs {tool}. On Debian: apt-get install build-essential")
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda")
    header = toolkit / "include/cuda_runtime_api.h"
    remedy = (
        f"Install NVIDIA's CUDA {CUDA_MAJOR} toolkit, which needs no card or driver (from NVIDIA's "
        f"repository: apt-get install cuda-minimal-build-{CUDA_MAJOR}-0), or set CUDA_HOME to it."
    )
    for needed in (header, toolkit / "bin/nvcc"):
        if not needed.exists():
            sys.exit(f"The CUDA stand-in needs {needed}. {remedy}")
    if not re.search(rf"#define CUDART_VERSION +{CUDA_MAJOR}\d\d\d\b", header.read_text()):
        sys.exit(f"{toolkit} is not CUDA {CUDA_MAJOR}, which torch {TORCH} needs. {remedy}")
    return toolkit


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, text=True, **options).stdout


def install_torch():
    marker = ENVIRONMENT / f"has-torch-{TORCH}"
    if marker.exists():
        return
    print(f"Installing torch {TORCH} for CUDA, without NVIDIA's libraries", flush=True)
    venv.create(ENVIRONMENT, clear=True, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--no-input", "--python", PYTHON]
    run(*pip, "install", "--quiet", "--no-deps", f"torch=={TORCH}")
    shared = sysconfig.get_path("purelib")
    (PACKAGES / "shared.pth").write_text(f"import site; site.addsitedir({shared!r})\n")
    with (PACKAGES / "torch/__init__.py").open("a") as start_up:
        start_up.write(START_UP)
    marker.touch()


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(target)


def is_stale(built, sources):
    newest = max(path.stat().st_mtime for path in (Path(__file__), *sources))
    return not built.exists() or built.stat().st_mtime < newest


def build_runtime(toolkit):
    """One library under the names of all NVIDIA's, with every symbol that torch asks of them."""
    sources = [SOURCES / name for name in ("cards.cpp", "runtime.cpp", "nccl.cpp")]
    if not is_stale(RUNTIME, [*sources, *SOURCES.glob("*.h")]):
        return
    print("Compiling the stand-in's runtime", flush=True)
    users = [path for path in LIBRARIES.glob("lib*.so") if not path.resolve().match("libstandin*")]
    symbols = NVIDIA_SYMBOL.findall(run("nm", "-D", "-u", *users, stdout=subprocess.PIPE))
    needed = NVIDIA_LIBRARY.findall(run("readelf", "-d", *users, stdout=subprocess.PIPE))
    with tempfile.TemporaryDirectory() as scratch:
        defaults = Path(scratch, "defaults.cpp")
        defaults.write_text("".join(map(default_body, {name for name, _ in symbols})))
        versions = Path(scratch, "versions")
        versions.write_text("".join({f"{version} {{}};\n" for _, version in symbols if version}))
        linking = [f"-Wl,--version-script={versions}", "-Wl,-soname,libcuda.so.1"]
        run(*COMPILE, "-O2", f"-I{toolkit}/include", *sources, defaults, *linking, "-o", RUNTIME)
    for name in {"libcuda.so", "libcuda.so.1", *needed}:
        link(LIBRARIES / name, RUNTIME)
    # Where `hvtrain install-horovod` looks for the NCCL that comes with torch.
    link(PACKAGES / "nvidia/nccl/lib/libnccl.so.2", RUNTIME)
    link(PACKAGES / "nvidia/nccl/include/nccl.h", SOURCES / "nccl.h")


def default_body(symbol):
    """An empty kernel gets its values later, but an empty collective would pass for a real one."""
    status = NCCL_INVALID_USAGE if symbol.startswith("nccl") else 0
    return f'extern "C" __attribute__((weak)) long {symbol}() {{ return {status}; }}\n'


def build_operators(toolkit):
    source = SOURCES / "operators.cpp"
    if not is_stale(OPERATORS, [source, SOURCES / "cards.h"]):
        return
    print("Compiling the stand-in's operators", flush=True)
    headers = [f"-I{toolkit}/include", f"-I{PACKAGES}/torch/include"]
    linking = [f"-L{LIBRARIES}", "-ltorch_cpu", "-lc10", "-lc10_cuda", "-Wl,-rpath,$ORIGIN"]
    run(*COMPILE, "-O1", *headers, source, *linking, RUNTIME, "-o", OPERATORS)


def install_horovod(toolkit):
    """By the users' own command, which ends with an allreduce on two of the stand-in's cards."""
    settings = {
        "CUDA_HOME": str(toolkit),
        "CMAKE_TOOLCHAIN_FILE": str(SOURCES / "horovod.cmake"),
        "HOROVOD_BUILD_CUDA_CC_LIST": "90",
        "XDG_CACHE_HOME": str(ENVIRONMENT / "cache"),  # no real environment may take this wheel
        "PATH": f"{Path(sys.prefix, 'bin')}{os.pathsep}{os.environ['PATH']}",  # for pip's CMake
    }
    run(PYTHON, "-m", "hvtrain", "install-horovod", env=os.environ | settings)


def main():
    toolkit = find_toolkit()
    install_torch()
    link(PACKAGES / "cuda_standin.py", SOURCES / "standin.py")
    build_runtime(toolkit)
    build_operators(toolkit)
    install_horovod(toolkit)


if __name__ == "__main__":
    main()
