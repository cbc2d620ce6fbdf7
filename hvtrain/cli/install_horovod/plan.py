"""Decide which Horovod to build, and name it so that only a fitting build is reused."""

import hashlib
import os
import platform
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass, field

from hvtrain.cli.install_horovod.cuda import Cuda, find_cuda
from hvtrain.cli.install_horovod.machine import Torch, find_mpi, find_torch, major_minor
from hvtrain.cli.install_horovod.patches import Patch, patches_for

RELEASE = "0.28.1"
_FIRST_TORCH_ON_CXX20 = (2, 14)
# Horovod's own settings for which processors and GPUs to compile for.
_TARGET_VARIABLES = ("HOROVOD_BUILD_ARCH_FLAGS", "HOROVOD_BUILD_CUDA_CC_LIST")


@dataclass(frozen=True)
class Plan:
    torch: Torch
    mpi: str | None
    cuda: Cuda | None
    targets: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        features = [*self.controllers, *(["NCCL"] if self.cuda else [])]
        return f"Horovod {RELEASE} ({', '.join(features)}) for torch {self.torch.version}"

    @property
    def controllers(self) -> list[str]:
        return ["MPI", "Gloo"] if self.mpi else ["Gloo"]

    @property
    def patches(self) -> list[Patch]:
        cxx_standard = 20 if major_minor(self.torch.version) >= _FIRST_TORCH_ON_CXX20 else 17
        return patches_for(cxx_standard, cuda=self.cuda is not None)

    @property
    def label(self) -> str:
        """Differs between any two builds that can't stand in for each other."""
        python = (sysconfig.get_config_var("SOABI"), platform.libc_ver())
        torch = (self.torch.version, self.torch.commit)
        toolkit = self.cuda.version if self.cuda else None
        facts = (python, torch, self.mpi, toolkit, sorted(self.targets.items()), self.patches)
        digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:10]
        release = ".".join(map(str, major_minor(self.torch.version)))
        features = [*self.controllers, *(["nccl"] if self.cuda else [])]
        # The letter keeps pip from reading an all-digit digest as a number and dropping zeros.
        return ".".join([f"torch{release}", *features, f"h{digest}"]).lower()

    @property
    def version(self) -> str:
        """What pip reports once this build is installed."""
        return f"{RELEASE}+{self.label}"

    def build_environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        # A stray Horovod setting would make a build that its label does not describe.
        environment = {k: v for k, v in inherited.items() if not k.startswith("HOROVOD_")}
        environment |= self.targets
        environment |= {
            "HOROVOD_LOCAL_VERSION": self.label,
            "HOROVOD_WITH_PYTORCH": "1",
            "HOROVOD_WITHOUT_TENSORFLOW": "1",
            "HOROVOD_WITHOUT_MXNET": "1",
            "HOROVOD_WITH_GLOO": "1",
            "HOROVOD_WITH_MPI" if self.mpi else "HOROVOD_WITHOUT_MPI": "1",
        }
        if self.cuda is None:
            return environment | {"HOROVOD_WITHOUT_NVTX": "1"}
        return environment | {
            "HOROVOD_GPU_OPERATIONS": "NCCL",
            "HOROVOD_NCCL_LINK": "SHARED",
            "HOROVOD_NCCL_INCLUDE": str(self.cuda.nccl_include),
            "HOROVOD_NCCL_LIB": str(self.cuda.nccl_lib),
            # Horovod, PyTorch and the choice of GPU targets each find nvcc in their own way.
            "HOROVOD_CUDA_HOME": str(self.cuda.home),
            "CUDA_HOME": str(self.cuda.home),
            "PATH": f"{self.cuda.home / 'bin'}{os.pathsep}{inherited.get('PATH', os.defpath)}",
        }


def plan_for_this_machine() -> Plan:
    torch = find_torch()
    targets = {name: os.environ[name] for name in _TARGET_VARIABLES if name in os.environ}
    return Plan(torch, find_mpi(), find_cuda(torch), targets)
