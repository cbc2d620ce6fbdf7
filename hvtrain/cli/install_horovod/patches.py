"""The edits that let Horovod 0.28.1 build and run with today's PyTorch, compilers and CMake."""

from dataclasses import dataclass
from pathlib import Path

from hvtrain.cli.install_horovod.cuda import NCCL_LIBRARY
from hvtrain.errors import InputError

_ROOT_CMAKE = "CMakeLists.txt"
_TORCH_CMAKE = "horovod/torch/CMakeLists.txt"


@dataclass(frozen=True)
class Patch:
    file: str
    old: str
    new: str

    def apply(self, source: Path) -> None:
        path = source / self.file
        text = path.read_text(encoding="utf-8") if path.exists() else ""
        if (count := text.count(self.old)) != 1:
            raise InputError(
                f"A patch does not apply: Horovod's {self.file} holds {self.old!r} {count} times, "
                "not once. This is a bug in hvtrain; torchrun needs no Horovod."
            )
        path.write_text(text.replace(self.old, self.new), encoding="utf-8")


def _include(file: str, header: str, before: str) -> Patch:
    return Patch(file, f"#include <{before}>", f"#include <{header}>\n#include <{before}>")


# These only get the source past newer compilers. They change nothing in what is built, so unlike
# the other patches they are no part of a build's label.
COMPILER_FIXES = [
    # From GCC 13 on, standard headers bring in fewer of each other.
    _include("third_party/gloo/gloo/types.h", "cstdint", before="iostream"),
    _include("horovod/common/common.h", "stdexcept", before="string"),
    _include("horovod/common/group_table.h", "cstdint", before="mutex"),
    _include("horovod/common/group_table.h", "string", before="unordered_map"),
    # GCC 14 rejects an assignment to these members, though nothing ever calls it.
    Patch(
        "third_party/flatbuffers/include/flatbuffers/stl_emulation.h",
        "pointer const data_;\n  const size_type count_;",
        "pointer data_;\n  size_type count_;",
    ),
]

_ALWAYS = [
    # CMake 4 refuses projects that ask for the policies of a version before 3.5.
    Patch("third_party/gloo/CMakeLists.txt", "VERSION 2.8.12 FATAL", "VERSION 3.5 FATAL"),
    # Python 3.12 has no distutils.
    Patch(
        _TORCH_CMAKE,
        "from distutils.sysconfig import get_python_inc; print(get_python_inc())",
        "import sysconfig; print(sysconfig.get_path('include'))",
    ),
    # Debug information only slows the build and swells the wheel.
    Patch(
        _ROOT_CMAKE,
        '"-O2" "-O3" CMAKE_CXX_FLAGS_RELWITHDEBINFO',
        '"-O2 -g" "-O3" CMAKE_CXX_FLAGS_RELWITHDEBINFO',
    ),
    # A cached wheel serves other environments, so it looks for libraries beside itself first.
    Patch(
        _TORCH_CMAKE,
        'PROPERTIES PREFIX ""',
        'PROPERTIES PREFIX "" BUILD_RPATH "$ORIGIN/../../torch/lib;$ORIGIN/../../nvidia/nccl/lib"',
    ),
    # Under Gloo, a process set ignores the chosen interface and listens wherever the host's name
    # resolves: on Debian that is loopback, which no other host can reach.
    Patch(
        "horovod/common/gloo/gloo_context.cc",
        "assert(global_context.IsEnabled());",
        "assert(global_context.IsEnabled());\n  gloo_iface_ = global_context.gloo_iface_;",
    ),
]

_FOR_CUDA = [
    # CUDA 13 has dropped C++11.
    Patch(
        "horovod/common/ops/cuda/CMakeLists.txt",
        "set(CMAKE_CUDA_STANDARD 11)",
        "set(CMAKE_CUDA_STANDARD 17)",
    ),
    # PyTorch's NCCL package has no plain libnccl.so.
    Patch(
        "cmake/Modules/FindNCCL.cmake",
        'set(NCCL_LIBNAME "nccl")',
        f'set(NCCL_LIBNAME "{NCCL_LIBRARY}")',
    ),
]

_FOR_CPU = [
    # An nvcc that happens to be installed, and may not work, has no part in a CPU build.
    Patch(_ROOT_CMAKE, "check_language(CUDA)\nif(NOT CMAKE_CUDA_COMPILER)", "if(FALSE)"),
]


def patches_for(cxx_standard: int, cuda: bool) -> list[Patch]:
    # Both files: with only the extension's changed, the bundled Gloo fails to link.
    standard = [
        Patch(file, "set(CMAKE_CXX_STANDARD 14)", f"set(CMAKE_CXX_STANDARD {cxx_standard})")
        for file in (_ROOT_CMAKE, _TORCH_CMAKE)
    ]
    return [*standard, *_ALWAYS, *(_FOR_CUDA if cuda else _FOR_CPU)]
