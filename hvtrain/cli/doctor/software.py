"""The versions in this environment, and which `apex` it has."""

import importlib.metadata
import platform

import torch

from hvtrain.amp.fused import INSTALL_APEX, fused_class, which_apex
from hvtrain.cli.doctor.findings import Finding, well
from hvtrain.cli.install_horovod.machine import major_minor
from hvtrain.errors import InputError

_OLDEST_TORCH = "2.11"


def versions() -> dict[str, str]:
    return {
        "hvtrain": _installed("hvtrain"),
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "CUDA": torch.version.cuda or "absent",
        # Builds for other processors differ after the plus sign, and work together.
        "Horovod": _installed("horovod").partition("+")[0],
        "mpi4py": _installed("mpi4py"),
    }


def judge_versions(found: dict[str, str]) -> Finding:
    listing = ", ".join(f"{name} {version}" for name, version in found.items())
    if major_minor(found["torch"]) < major_minor(_OLDEST_TORCH):
        return Finding("versions", "error", listing, f"Install torch {_OLDEST_TORCH} or newer.")
    return well("versions", listing)


def judge_apex() -> Finding:
    found = which_apex()
    if found == "absent":
        return well("apex", "not installed; hvtrain.amp does not need it")
    if found == "unrelated":
        message = "the installed `apex` is not NVIDIA's; the one on PyPI is a web toolkit"
        remedy = f"Run `pip uninstall apex`. If you want NVIDIA's fused kernels: {INSTALL_APEX}"
        return Finding("apex", "warning", message, remedy)
    try:
        fused_class("FusedAdam")
    except InputError as error:
        return Finding("apex", "warning", "NVIDIA's, but without its fused kernels", str(error))
    return well("apex", "NVIDIA's, with its fused kernels")


def _installed(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "absent"
