"""The command: reuse what fits, build what doesn't, then prove the result."""

import hashlib
import importlib.metadata
import sys
from pathlib import Path
from typing import Annotated

import typer

from hvtrain.cli.install_horovod.machine import find_cmake, require_compiler, require_pip
from hvtrain.cli.install_horovod.plan import Plan, plan_for_this_machine
from hvtrain.cli.install_horovod.proof import prove_allreduce
from hvtrain.cli.install_horovod.steps import PIP, Steps
from hvtrain.cli.install_horovod.wheel import build_wheel, cache_folder, cached_wheel

# Horovod's setup.py wants its requirements before the build, not only after it. setuptools
# builds the wheel, and from Python 3.12 on also supplies the distutils that horovodrun imports.
_REQUIREMENTS = ["cffi>=1.4", "cloudpickle", "packaging", "psutil", "pyyaml", "setuptools>=70.1"]
_GLOO_ALONE = (
    "MPI is missing or switched off, so Horovod uses Gloo alone. For `horovodrun --mpi`, install "
    "Open MPI (apt-get install libopenmpi-dev openmpi-bin) and run this again."
)


def install_horovod(
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="Compile again, even if a matching build exists.")
    ] = False,
) -> None:
    """Build Horovod for the installed PyTorch, install it and prove it with an allreduce."""
    plan = plan_for_this_machine()
    if plan.mpi is None:
        print(_GLOO_ALONE)
    installed = not rebuild and _is_installed(plan)
    receipt = _receipt(plan)
    if installed and receipt.exists():
        print(f"{plan} is already installed.")
        return

    print(f"Installing {plan}.", flush=True)
    with Steps(cache_folder(plan) / "install.log") as steps:
        receipt.unlink(missing_ok=True)
        if not installed:
            _install(plan, steps, rebuild)
        for controller in plan.controllers:
            prove_allreduce(controller, steps)
    receipt.write_text(f"{sys.prefix}\n")
    print(f"{plan} is ready.")


def _install(plan: Plan, steps: Steps, rebuild: bool) -> None:
    require_pip()
    wheel = None if rebuild else cached_wheel(plan)
    if wheel is None:
        # Before any download, so that a missing tool is reported at once.
        require_compiler()
        find_cmake()
    mpi4py = ["mpi4py>=4"] if plan.mpi else []
    steps.run("Installing requirements", [*PIP, "install", *_REQUIREMENTS, *mpi4py])
    wheel = wheel or build_wheel(plan, steps)
    steps.run("Installing the wheel", [*PIP, "install", "--force-reinstall", "--no-deps", wheel])


def _is_installed(plan: Plan) -> bool:
    has_mpi4py_if_needed = plan.mpi is None or _installed_version("mpi4py") is not None
    return has_mpi4py_if_needed and _installed_version("horovod") == plan.version


def _installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _receipt(plan: Plan) -> Path:
    """Exists once this environment has passed the proof, so a failed one is never a no-op."""
    return cache_folder(plan) / f"proved-{hashlib.sha256(sys.prefix.encode()).hexdigest()[:12]}"
