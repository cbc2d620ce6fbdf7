"""Turn Horovod's source release into a wheel, and keep it in the user's cache."""

import os
import shutil
import tarfile
import tempfile
from pathlib import Path

from hvtrain.cli.install_horovod.machine import find_cmake
from hvtrain.cli.install_horovod.patches import COMPILER_FIXES
from hvtrain.cli.install_horovod.plan import RELEASE, Plan
from hvtrain.cli.install_horovod.shortcuts import shortcuts_for
from hvtrain.cli.install_horovod.steps import PIP, Steps

_SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
_MOST_COMPILERS = 8  # each can take over a gigabyte on PyTorch's headers
_AS_IT_IS = ["--no-deps", "--no-build-isolation"]  # the build must see the installed torch


def cache_folder(plan: Plan) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache.absolute() / "hvtrain" / "horovod" / plan.label


def cached_wheel(plan: Plan) -> Path | None:
    return next(cache_folder(plan).glob("horovod-*.whl"), None)


def build_wheel(plan: Plan, steps: Steps) -> Path:
    environment = plan.build_environment(os.environ) | {
        "HOROVOD_CMAKE": find_cmake(),
        "CMAKE_GENERATOR": "Unix Makefiles",  # the one that reports percentages
        "MAKEFLAGS": f"-j{min(_usable_cores(), _MOST_COMPILERS)}",
    }
    with tempfile.TemporaryDirectory(prefix="hvtrain-horovod-") as name:
        scratch = Path(name)
        source = fetch_source(scratch, steps)
        for patch in [*COMPILER_FIXES, *plan.patches, *shortcuts_for(plan)]:
            patch.apply(source)
        command = [*PIP, "wheel", "--verbose", *_AS_IT_IS, "--wheel-dir", name, str(source)]
        steps.run("Compiling Horovod (a few minutes, once)", command, environment)
        return store(next(scratch.glob("horovod-*.whl")), cache_folder(plan))


def fetch_source(scratch: Path, steps: Steps) -> Path:
    # pip honours the user's index and proxy, and checks the hash before it runs any of the code.
    pinned = scratch / "requirements.txt"
    pinned.write_text(f"horovod=={RELEASE} --hash=sha256:{_SOURCE_SHA256}\n")
    steps.run(
        "Downloading the source and checking its hash",
        [*PIP, "download", *_AS_IT_IS, "--require-hashes", "-r", pinned, "--dest", scratch],
        {k: v for k, v in os.environ.items() if not k.startswith("HOROVOD_")},
    )
    with tarfile.open(scratch / f"horovod-{RELEASE}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        archive.extractall(scratch)
    return scratch / f"horovod-{RELEASE}"


def store(wheel: Path, folder: Path) -> Path:
    """The wheel appears whole or not at all, whatever interrupts or races the copy."""
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        return Path(shutil.copy(wheel, staging)).replace(folder / wheel.name)


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
