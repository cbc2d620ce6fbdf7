"""Edits that only make Horovod quicker to build and to launch.

A build without them serves as well, so they are no part of a build's label.
"""

from hvtrain.cli.install_horovod.patches import Patch
from hvtrain.cli.install_horovod.plan import Plan

_JOIN_HOROVODS_SOURCES = """
set_target_properties(pytorch PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${SOURCES} PROPERTIES UNITY_GROUP common)
set_source_files_properties(${PYTORCH_SOURCES} PROPERTIES UNITY_GROUP extension)
# This one is slow to compile, so it is left for another core.
set_source_files_properties("${PROJECT_SOURCE_DIR}/horovod/common/optim/gaussian_process.cc"
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
"""
_JOIN_GLOOS_SOURCES = """
set_target_properties(gloo PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 20)
# One of its private names is also a public one.
set_source_files_properties(allreduce.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
"""
_ALL_TORCH_HEADERS = "#include <torch/extension.h>\n#include <torch/torch.h>"


def shortcuts_for(plan: Plan) -> list[Patch]:
    return [*_fewer_headers(), *_fewer_imports_of_torch(plan)]


def _fewer_headers() -> list[Patch]:
    """Most of the compiler's time goes to headers, which joined sources read only once."""
    return [
        _append(
            "horovod/torch/CMakeLists.txt", 'OUTPUT_NAME "mpi_lib_v2")', _JOIN_HOROVODS_SOURCES
        ),
        _append(
            "third_party/gloo/gloo/CMakeLists.txt",
            "add_library(gloo ${GLOO_STATIC_OR_SHARED} ${GLOO_SRCS})",
            _JOIN_GLOOS_SOURCES,
        ),
        # The extension uses tensors and their Python binding, and none of PyTorch's C++ modules.
        Patch("horovod/torch/adapter_v2.h", _ALL_TORCH_HEADERS, "#include <torch/types.h>"),
        Patch(
            "horovod/torch/mpi_ops_v2.cc",
            _ALL_TORCH_HEADERS,
            "#include <torch/csrc/utils/pybind.h>\n#include <torch/types.h>",
        ),
    ]


def _fewer_imports_of_torch(plan: Plan) -> list[Patch]:
    """Horovod starts a Python and imports torch for each of these facts, which the plan knows."""
    has_mpi = plan.mpi is not None
    has_cuda = plan.cuda is not None
    return [
        _answer("import torch; print(torch.__version__)", plan.torch.version),
        _answer(_question_about("cuda", "CUDA_HOME"), has_cuda),
        _answer(_question_about("hip", "ROCM_HOME"), False),
        # horovodrun asks before every job.
        _append(
            "horovod/runner/launch.py",
            "# keep logic in sync with is_gloo_used(...)\n",
            f"    mpi_built = lambda verbose: {has_mpi}\n    gloo_built = lambda verbose: True\n",
        ),
    ]


def _append(file: str, place: str, text: str) -> Patch:
    return Patch(file, place, place + text)


def _answer(question: str, answer: str | bool) -> Patch:
    return Patch("cmake/Modules/FindPytorch.cmake", question, f"print({answer!r})")


def _question_about(platform: str, home: str) -> str:
    return (
        f"import torch; from torch.utils.cpp_extension import {home}; print(True if "
        f"((torch.version.{platform} is not None) and ({home} is not None)) else False)"
    )
