"""Whether Horovod fits this PyTorch. It loads in a child process, because a misfit can crash."""

import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from hvtrain.cli.doctor.findings import Finding, well

_REBUILD = "Run `hvtrain install-horovod --rebuild`, or launch with torchrun."
_FEATURES = {"mpi": "MPI", "gloo": "Gloo", "cuda": "CUDA", "nccl": "NCCL"}
_MARK = "built with:"
_PROBE = f"""
import torch, horovod.torch as hvd
if not hasattr(hvd, "init"):
    raise SystemExit("its PyTorch extension is missing, or does not load")
print({_MARK!r}, *[name for name in {list(_FEATURES)} if getattr(hvd, name + "_built")()])
"""


@dataclass(frozen=True)
class Build:
    torch: str | None  # the version that it was compiled against
    features: tuple[str, ...]
    failure: str | None = None


def probe_horovod() -> Build | None:
    spec = find_spec("horovod")
    if spec is None or spec.origin is None:
        return None
    try:
        torch = json.loads(Path(spec.origin).with_name("metadata.json").read_bytes())["pytorch"]
    except (OSError, ValueError, LookupError):
        torch = None
    # -P, or a folder named horovod in the working directory would be the one that is probed.
    command = [sys.executable, "-P", "-c", _PROBE]
    ended = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if ended.returncode == 0 and _MARK in ended.stdout:
        names = ended.stdout.rpartition(_MARK)[2].split()
        return Build(torch, tuple(_FEATURES[name] for name in names if name in _FEATURES))
    if ended.returncode < 0:
        return Build(torch, (), f"it crashes with signal {-ended.returncode}")
    last_words = ended.stderr.strip().rpartition("\n")[2][:300]
    return Build(torch, (), last_words or f"it exits with code {ended.returncode}")


def judge_horovod(
    build: Build | None, torch: str, *, gpus: int, is_needed: bool, has_mpi4py: bool
) -> Iterator[Finding]:
    if build is None:
        remedy = "Run `hvtrain install-horovod`. A lone process and torchrun need none."
        yield Finding("horovod", "error" if is_needed else "warning", "not installed", remedy)
        return
    is_misfit = build.torch not in (None, torch)
    misfit = f"built for torch {build.torch}, but torch is {torch}"
    if build.failure:
        message = f"does not load: {build.failure}"
        if is_misfit:
            message += f"; it was {misfit}"
        yield Finding("horovod", "error", message, _REBUILD)
    elif is_misfit:
        yield Finding("horovod", "error", misfit, _REBUILD)
    else:
        yield well("horovod", f"loads with torch {torch}; has {', '.join(build.features)}")
        yield from _judge_features(build.features, gpus, has_mpi4py)


def _judge_features(features: tuple[str, ...], gpus: int, has_mpi4py: bool) -> Iterator[Finding]:
    if gpus and "CUDA" not in features:
        message = "built without CUDA, so it cannot reduce gradients on a GPU"
        yield Finding("horovod", "error", message, f"Install the CUDA toolkit. {_REBUILD}")
    elif gpus and "NCCL" not in features:
        message = "built without NCCL, so gradients go through host memory"
        yield Finding("horovod", "warning", message, _REBUILD)
    if "MPI" in features and not has_mpi4py:
        message = "mpi4py is missing, which one rank per stage needs under MPI"
        yield Finding("horovod", "warning", message, "Run `hvtrain install-horovod`.")
