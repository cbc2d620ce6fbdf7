"""Starts the stand-in, and lets tests watch it and break it.

build.py links this file into .venv/cuda as `cuda_standin`, and has torch call `start` on import.
"""

import ctypes
import enum
import os
import re
import traceback
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch

_LIBRARIES = Path(torch.__file__).parent / "lib"
IS_IN_USE = (_LIBRARIES / "libstandin.so").exists()
_PASSES_CALLS_ON = re.compile("/torch/|/hvtrain/pipeline/unmodified/")


class NcclFault(enum.IntEnum):
    """In the order of `Fault` in nccl.cpp."""

    NONE = 0
    LINK_FAILS_IN_FLIGHT = 1  # the next call is launched, and never ends
    LINK_HAS_FAILED = 2  # the next call returns the error
    CANNOT_CONNECT = 3  # at this end only, so the other end waits
    GARBLES_SENDS = 4


def start():
    ctypes.CDLL(str(_LIBRARIES / "libstandin_operators.so")).standin_wrap_operators()
    # These kernels have no CPU twin.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Horovod then fills its fusion buffer with copies, and not with a kernel of its own.
    os.environ["HOROVOD_BATCH_D2D_MEMCOPIES"] = "0"


def _runtime():
    return ctypes.CDLL(str(_LIBRARIES / "libstandin.so"))


def hang():
    """Queue a kernel that never ends, on the current stream."""
    _runtime().standin_hang(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream))


def set_nccl_fault(fault):
    _runtime().standin_set_nccl_fault(int(fault))


def take_nccl_calls():
    """This process's since it last asked, each with its bytes, or a communicator's ranks."""
    take = _runtime().standin_take_nccl_journal
    take.restype = ctypes.c_char_p
    return [(call, int(number)) for call, number in map(str.split, take().decode().splitlines())]


@contextmanager
def counting_reads():
    """Counts the host's waits for a whole stream or card, by the file that asked."""
    reads = Counter()

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p)
    def listen(waited_for):
        callers = [frame.filename for frame in traceback.extract_stack()[:-1]]
        askers = [name for name in callers if not _PASSES_CALLS_ON.search(name)]
        if waited_for != b"event":
            reads[askers[-1] if askers else "a library's thread"] += 1

    _runtime().standin_on_host_wait(listen)
    try:
        yield reads
    finally:
        _runtime().standin_on_host_wait(None)
